"""Evaluating a simulator at given physical values, in batches that saturate its workers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from zoapmc.blackbox.counted_simulator import MAX_INITIAL_FAILURES
from zoapmc.blackbox.reproducibility import check_replayed_outputs
from zoapmc.blackbox.simulator import Batch, Simulator
from zoapmc.errors import JobError, RunError
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.problem.measurement import Measurement
from zoapmc.problem.output_layout import OutputLayout
from zoapmc.result import Parts

Progress = Callable[[int, int], None]
"""Called with the number of completed runs and their total."""
MAX_RUNS_PER_WORKER = 16
"""In one batch."""


@dataclass
class BatchEvaluator:
    """Without a fitted `measurement`, a run fails only if it returns no finite value."""

    simulator: Simulator
    measurement: Measurement | None
    size: int | None
    device: torch.device
    retries: int = 0
    failure_message: str = ""
    has_succeeded: bool = False
    is_journal_checked: bool = False

    def evaluate_all(self, inputs: Parts, progress: Progress) -> np.ndarray:
        """Return the outputs for `inputs`, of shape (n, *shape), with NaN in the rows that failed."""
        count, element_count = (
            len(next(iter(inputs.values()))),
            sum(values[0].size for values in inputs.values()),
        )
        batches: list[tuple[int, np.ndarray]] = []
        done, workers = 0, self.simulator.workers
        while done < count:
            progress(done, count)
            max_batch_size = max(
                workers, min(MAX_RUNS_PER_WORKER * workers, compute_chunk_rows(element_count, self.device))
            )
            stop = min(count, done + (max_batch_size if done else max(MAX_INITIAL_FAILURES, workers)))
            if (
                outputs := self._evaluate_batch({name: v[done:stop] for name, v in inputs.items()}, done)
            ) is not None:
                batches.append((done, outputs))
            if not self.has_succeeded:
                raise RunError(
                    f"All {stop} runs failed. {self.failure_message or 'The simulator returned NaN.'}"
                )
            done, workers = stop, self.simulator.workers
        shape = self.measurement.shape if self.measurement else batches[0][1].shape[1:]
        values = np.full((count, *shape), np.nan, np.result_type(np.float64, *(a for _, a in batches)))
        for start_index, outputs in batches:
            if outputs[0].size != math.prod(shape):
                raise JobError(f"One output has the shape {shape}, and another {outputs.shape[1:]}")
            values[start_index : start_index + len(outputs)] = outputs.reshape(-1, *shape)
        return values

    def find_complete_rows(self, flat: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `flat` whose observed entries are all finite."""
        assert self.measurement
        observed = self.measurement.observed
        return np.asarray(np.isfinite(flat if observed is None else flat[:, observed]).all(1))

    def _evaluate_batch(self, inputs: Parts, start_index: int) -> np.ndarray | None:
        layout: OutputLayout | None = self.measurement.layout if self.measurement else None
        empty_mask = np.empty(0, int) if self.size is None else np.zeros(self.size, bool)
        observed = self.measurement.observed if self.measurement else empty_mask
        tensors = {name: torch.tensor(values, device=self.device) for name, values in inputs.items()}
        batch = Batch(tensors, start_index, None, observed, layout, self.retries > 0)
        batch_result = self.simulator.evaluate(batch)
        if not self.is_journal_checked:
            self.is_journal_checked = check_replayed_outputs(self.simulator, batch, batch_result)
        self.retries += batch_result.retries
        self.failure_message = batch_result.failure_message or self.failure_message
        if batch_result.outputs is None:
            return None
        outputs = batch_result.outputs.numpy(force=True)
        if self.size not in (None, outputs[0].size):
            raise JobError(
                f"The simulator returns {outputs[0].size:,} values, but the job's measurement has "
                f"{self.size:,}. A scenario needs no 'measurement'."
            )
        self.has_succeeded |= bool(np.isfinite(outputs).any())
        return outputs
