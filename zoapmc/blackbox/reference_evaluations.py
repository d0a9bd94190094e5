"""Stored reference evaluations, which test whether a simulator still returns the same outputs."""

from pathlib import Path

import torch
from torch import Tensor

from zoapmc.blackbox.simulator import Batch
from zoapmc.formats.state import load_state, renamed_from, save_state, stored
from zoapmc.problem.measurement import view_as_real_rows

REFERENCE_EVALUATIONS_FILE = "witnesses.safetensors"
MAX_REFERENCE_COUNT = 2
INITIAL_QUERY_COUNT = 100
"""Every batch is a candidate up to this many queries, and then one each time the query count doubles."""


@renamed_from("Witness", position="query_index", distance="latent_norm")
@stored
class ReferenceEvaluation:
    """The inputs, query index and output of one past query."""

    inputs: dict[str, Tensor]
    query_index: int
    output: Tensor
    """Flattened and real."""
    latent_norm: float
    """The L1 norm of the query's latent vector."""


class ReferenceEvaluationStore:
    """Stores at `path` the evaluations whose latent vectors have the largest L1 norms.

    The prior mean, or a probe of one element, would be insensitive to most edits of the simulator.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path, self._next_check_index = path, 0
        self.evaluations: list[ReferenceEvaluation] = load_state(path, device) if path.exists() else []

    def record_batch(self, latent: Tensor, batch: Batch, outputs: Tensor, failed: Tensor) -> None:
        end = batch.start_index + len(batch)
        if end < self._next_check_index or bool(failed.all()):
            return
        self._next_check_index = 2 * end if end > INITIAL_QUERY_COUNT else 0
        latent_norm, row = latent.detach().abs().sum(1).masked_fill(failed, -1).max(0)
        if (
            len(self.evaluations) < MAX_REFERENCE_COUNT
            or float(latent_norm) > self.evaluations[-1].latent_norm
        ):
            rows = slice(int(row), int(row) + 1)
            inputs = {name: part[rows].detach().clone() for name, part in batch.inputs.items()}
            output = view_as_real_rows(outputs[rows].detach())[0].clone()
            candidate = ReferenceEvaluation(
                inputs, batch.start_index + rows.start, output, float(latent_norm)
            )
            self.evaluations = sorted(
                [*self.evaluations, candidate], key=lambda reference: -reference.latent_norm
            )[:MAX_REFERENCE_COUNT]
            save_state(self.evaluations, self._path)
