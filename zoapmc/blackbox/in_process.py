"""A Python function called in this process. Its outputs are journalled if they are costly to recompute."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.evaluation_log import EvaluationLog
from zoapmc.blackbox.function import OutOfMemory, UserFunction, Values, to_numpy
from zoapmc.blackbox.journal import JournalKey, RunResult, compute_keys
from zoapmc.blackbox.output_validation import append_input_summary, check_finite_output, check_output_layout
from zoapmc.blackbox.runner import Failure
from zoapmc.blackbox.seeds import preserve_generator_states
from zoapmc.blackbox.simulator import Batch, BatchResult, Simulator, SimulatorContext

MIN_EXPENSIVE_QUERY_SECONDS = 0.005
"""A query that takes this long is always journalled. Faster ones are charged to a budget of bytes."""
MAX_BUDGET_BYTES = 16e6
REFILL_BYTES_PER_SECOND = 2e6
"""Per second spent in the function. Above this rate, recomputing outputs is as cheap as storing them."""
RECORD_OVERHEAD_BYTES = 500
"""Charged for each record, to account for the time that writing it takes."""


class JournalWriteBudget:
    """A token bucket that limits the bytes journalled for fast queries."""

    def __init__(self) -> None:
        self._remaining_bytes = MAX_BUDGET_BYTES

    def try_acquire(self, row_count: int, byte_count: int, seconds: float) -> bool:
        """Return True if `count_rows` outputs, of `byte_count` bytes in total, should be journalled.

        `seconds` is the time that computing them took, which refills the budget.
        """
        self._remaining_bytes = min(
            MAX_BUDGET_BYTES, self._remaining_bytes + REFILL_BYTES_PER_SECOND * seconds
        )
        if (cost := byte_count + row_count * RECORD_OVERHEAD_BYTES) > self._remaining_bytes:
            return seconds >= row_count * MIN_EXPENSIVE_QUERY_SECONDS
        self._remaining_bytes -= cost
        return True


class PythonSimulator(Simulator):
    """Calls `function` in this process. After a batched call fails, all rows are passed one at a time."""

    is_function = True

    def __init__(self, function: UserFunction, tensors: bool, context: SimulatorContext) -> None:
        self.function, self.batched, self.is_differentiable = function, function.batched, tensors
        self.write_budget = JournalWriteBudget()
        self.max_rows = 1 << 62
        """Halved whenever a call does not fit in the GPU's memory."""
        with ExitStack() as stack:
            stack.enter_context(preserve_generator_states())
            _ = function.function
            if context.work_directory:
                self.evaluation_log = stack.enter_context(closing(EvaluationLog(context.work_directory)))
            self._exit_stack = stack.pop_all()

    def evaluate(self, batch: Batch) -> BatchResult:
        evaluator, count = _BatchEvaluator(self, batch), len(batch)
        if not self.batched or batch.has_retried:
            return evaluator.evaluate_individually(count)
        output = evaluator.evaluate_batched(0, count)
        if not isinstance(output, Failure):
            return BatchResult(_to_tensors([output])[0], replayed_count=evaluator.replayed_count)
        retries = (
            0
            if count == 1
            else min(count, count if batch.max_total_retries is None else batch.max_total_retries)
        )
        return evaluator.evaluate_individually(retries, output)

    def close(self) -> None:
        self._exit_stack.close()


class _BatchEvaluator:
    """Makes the function calls for one batch. Outputs that autograd must trace bypass the journal."""

    def __init__(self, simulator: PythonSimulator, batch: Batch) -> None:
        self._simulator, self._batch, self._evaluation_log = simulator, batch, simulator.evaluation_log
        self._inputs = batch.inputs if simulator.is_differentiable else batch.arrays
        is_traced = any(values.requires_grad for values in batch.inputs.values())
        self._journal = (
            self._evaluation_log.journal
            if self._evaluation_log and batch.is_journaled and not is_traced
            else None
        )
        self._claims: list[tuple[JournalKey, list[RunResult]]] = []
        if self._journal and self._journal.has_records_from(batch.start_index):
            self._claims = self._journal.claim(batch.start_index, batch.arrays)
        self.replayed_count = 0

    def evaluate_individually(self, count: int, failure: Failure | None = None) -> BatchResult:
        """Evaluate the first `count` rows one at a time.

        If `failure`, from a batched call, is given, these calls count as retries.
        """
        retries, outputs_by_row = count if failure else 0, {}
        for row in range(count):
            output = self._replay_row(row)
            if output is None:
                output = self._call_function(slice(row, row + 1))
                output = output[0] if self._simulator.batched and not isinstance(output, Failure) else output
            if isinstance(output, Failure):
                failure = output
            else:
                outputs_by_row[row] = output
        failure = failure or Failure("")
        outputs = _stack_outputs(outputs_by_row, len(self._batch))
        return BatchResult(outputs, retries, failure.message, failure.is_malformed, self.replayed_count)

    def evaluate_batched(self, start: int, stop: int) -> Values | Failure:
        """Evaluate rows `start` to `stop` once each, in as few calls as the GPU's memory allows."""
        chunks = []
        while start < stop:
            if (run := self._replay_row(start)) is not None:
                # In a call that succeeded, a row may still have had no usable values.
                is_nan_row = isinstance(run, Failure) and run.has_invalid_values
                chunks.append(
                    self._make_nan_row() if is_nan_row else run if isinstance(run, Failure) else run[None]
                )
                start += 1
                continue
            rows = slice(start, min(stop, start + self._simulator.max_rows))
            output = self._call_function(rows)
            if isinstance(output, OutOfMemory) and rows.stop - start > 1:
                self._simulator.max_rows = (rows.stop - start) // 2
            else:
                chunks.append(output)
                start = rows.stop
        if failures := [chunk for chunk in chunks if isinstance(chunk, Failure)]:
            return failures[-1]
        return chunks[0] if len(chunks) == 1 else torch.cat(_to_tensors(chunks))

    def _make_nan_row(self) -> np.ndarray:
        layout = self._batch.layout
        assert layout
        return np.full((1, *layout.shape), np.nan, np.complex64 if layout.is_complex else np.float32)

    def _replay_row(self, row: int) -> RunResult | None:
        if not (self._claims and self._claims[row][1]):
            return None
        self.replayed_count += 1
        run = self._claims[row][1].pop(0)
        return run if isinstance(run, Failure) else run.copy()

    def _call_function(self, rows: slice) -> Values | Failure:
        simulator, batch, count = self._simulator, self._batch, rows.stop - rows.start
        if self._evaluation_log:
            self._evaluation_log.add_runs(count)
        start = time.perf_counter()
        output = simulator.function.call(self._inputs, rows, batch.start_index)
        seconds = time.perf_counter() - start
        if not isinstance(output, Failure):
            output = check_output_layout(output, simulator.batched, batch.layout)
        if isinstance(output, OutOfMemory) and count > 1:
            if self._evaluation_log:
                self._evaluation_log.add_runs(-count)
            return output
        if isinstance(output, Failure):
            output = append_input_summary(output, batch.arrays, rows)
        byte_count = 0 if isinstance(output, Failure) else output.nbytes
        if self._journal and simulator.write_budget.try_acquire(count, byte_count, seconds):
            self._journal.append(
                list(zip(self._get_journal_keys(rows), self._to_run_results(output, count), strict=True))
            )
        return output

    def _get_journal_keys(self, rows: slice) -> list[JournalKey]:
        if self._claims:
            return [key for key, _ in self._claims[rows]]
        selected_rows = {name: part[rows] for name, part in self._batch.arrays.items()}
        return compute_keys(self._batch.start_index + rows.start, selected_rows)

    def _to_run_results(self, output: Values | Failure, count: int) -> list[RunResult]:
        if isinstance(output, Failure):
            return [replace(output, is_shared=count > 1)] * count
        outputs = to_numpy(output) if self._simulator.batched else [to_numpy(output)]
        return [check_finite_output(np.asarray(row), self._batch.observed) for row in outputs]


def _to_tensors(outputs: list[Values]) -> list[Tensor]:
    """Return `outputs` as tensors on the function's device. Outputs from the journal are NumPy arrays."""
    device = next((output.device for output in outputs if isinstance(output, Tensor)), "cpu")
    return [torch.as_tensor(output, device=device) for output in outputs]


def _stack_outputs(outputs_by_row: dict[int, Values], count: int) -> Tensor | None:
    """Return a tensor of `count` rows, with NaN in those missing from `outputs_by_row`. None if all are."""
    outputs = list(outputs_by_row.values())
    if not outputs:
        return None
    if any(isinstance(output, Tensor) for output in outputs):
        stack = torch.stack(_to_tensors(outputs))
    else:
        stack = torch.from_numpy(np.array(outputs))
    if len(outputs) == count:
        return stack
    padded = stack.new_full((count, *stack.shape[1:]), torch.nan)
    padded[list(outputs_by_row)] = stack
    return padded
