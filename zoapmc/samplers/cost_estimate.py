"""The estimated cost of a run, which `zoapmc check` reports."""

from dataclasses import dataclass, field

BYTES_PER_VALUE = 48
"""Per element of each sample: a sampler holds about six copies, in double precision."""


@dataclass(frozen=True)
class CostEstimate:
    queries: int
    prior_evaluations: int
    memory: int
    """Bytes, in addition to the process's current memory."""
    findings: dict[str, str] = field(default_factory=dict)
    """Properties of the simulator that the estimate's queries measured."""
    max_queries: int = 0
    """The query count for a hard problem, if the difficulty cannot be determined in advance."""
    compute_seconds: float = 0.0
    """The sampler's own time, excluding prior evaluations and queries."""
