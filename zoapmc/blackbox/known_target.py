"""The base class of built-in targets that have a reference sampler."""

from abc import abstractmethod

from torch import Tensor

from zoapmc.blackbox.simulator import Batch, BatchResult, Simulator
from zoapmc.problem.unknown import DEFAULT_PART_NAME


class KnownTarget(Simulator):
    """A built-in log-density over categories, with independent reference samples for scoring a sampler."""

    coupling: float | None = None
    """For a periodic 2-D lattice with no external field: the term in log R for each pair of equal neighbours.
    """
    bits_per_number: int = 1
    """The number of consecutive sites that form one Gray-coded number."""

    @abstractmethod
    def compute_log_density(self, x: Tensor) -> Tensor:
        """Return log R, of shape (n,) in float64, for integer states `x` of shape (n, sites)."""

    def evaluate(self, batch: Batch) -> BatchResult:
        return BatchResult(self.compute_log_density(batch.inputs[DEFAULT_PART_NAME].flatten(1)))

    @abstractmethod
    def get_reference_samples(self, count: int) -> Tensor:
        """Return reference samples of shape (count, sites) in uint8. Every call returns the same."""
