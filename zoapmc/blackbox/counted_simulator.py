"""The counted simulator: maps latent rows to output vectors, and charges every query to the budget."""

import math
import sys
import time
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.blackbox.journal import MIN_OUTAGE_FAILURES
from zoapmc.blackbox.precision import disable_tf32
from zoapmc.blackbox.reference_evaluations import ReferenceEvaluation, ReferenceEvaluationStore
from zoapmc.blackbox.reproducibility import check_replayed_outputs, reproduces_output
from zoapmc.blackbox.simulator import Batch, Simulator
from zoapmc.errors import JobError, RunError, ZoapmcError
from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.problem.measurement import Measurement
from zoapmc.problem.noise import ScalarMisfit
from zoapmc.problem.unknown import Unknown

MAX_INITIAL_FAILURES = 6
"""A run stops when this many queries fail before any succeeds."""
MAX_CONSECUTIVE_FAILURES = 200
"""A run stops when this many consecutive queries fail."""
MIN_QUERY_COUNT = 30
"""The number of queries that a run may make regardless of its deadline, so that it has a result."""
DEADLINE_CHECK_COUNT = 32
"""A batch takes about the remaining time divided by this, in case the simulator slows down."""
MAX_QUERY_TIME_FRACTION = 0.8
"""The fraction of the time before a deadline that queries may take. The rest is for sampling."""


@renamed_from("Tally", failed="failed_count", asked="requested_row_count", timed="timing")
@stored
class QueryCounters:
    """The query counters that a checkpoint stores."""

    queries: int = 0
    """Runs of the simulator, failures and retries included."""
    failed_count: int = 0
    requested_row_count: int = 0
    """The number of rows requested, excluding retries."""
    has_retried: bool = False
    timing: tuple[int, int, float] = (0, 0, 0.0)
    """The batch count, query count and seconds from which the time per query is estimated."""


class TimeLimitExceeded(Exception):
    """Aborts the sampler's step, which must not catch it. The run loop keeps the previous state."""


class CountedSimulator:
    """Counts the queries to `backend`. A failed row is NaN. Only `evaluate_with_grad` keeps gradients."""

    def __init__(
        self, backend: Simulator, unknown: Unknown, measurement: Measurement, max_queries: int | None
    ) -> None:
        self.backend, self.unknown, self.measurement = backend, unknown, measurement
        self.max_queries = max_queries
        self.reserved_queries = 0
        """The number of queries withheld from the sampler, to verify its samples."""
        self.deadline = math.inf
        """A value of `time.monotonic`."""
        self.cutoff_time = math.inf
        """After this `time.monotonic` value, a query raises `TimeLimitExceeded`."""
        self.min_queries_before_cutoff = 0
        """`cutoff_time` does not apply until the run has made this many queries."""
        self.reference_store: ReferenceEvaluationStore | None = None
        self.failure_message, self._is_malformed = "", False
        self._pending_failure_masks: list[Tensor] = []
        self._max_chunk_rows = sys.maxsize
        """Halved whenever a batch does not fit in the GPU's memory."""
        self.restore(QueryCounters())

    def restore(self, counters: QueryCounters) -> None:
        self.queries, self._failed_count, self._requested_row_count = (
            counters.queries,
            counters.failed_count,
            counters.requested_row_count,
        )
        self._timed_batches, self._timed_queries, self._timed_seconds = counters.timing
        self._has_retried, self._consecutive_failure_count = counters.has_retried, 0

    def reset_timing(self) -> None:
        self._timed_batches, self._timed_queries, self._timed_seconds = QueryCounters().timing

    @property
    def counters(self) -> QueryCounters:
        self._update_failure_counts()
        timed = self._timed_batches, self._timed_queries, self._timed_seconds
        return QueryCounters(
            self.queries, self._failed_count, self._requested_row_count, self._has_retried, timed
        )

    @property
    def next_query_index(self) -> int:
        """The index of the next row that is requested, which determines its seed."""
        return self._requested_row_count

    @property
    def has_succeeded(self) -> bool:
        """True if at least one query has succeeded."""
        return self._requested_row_count > self._consecutive_failure_count

    @property
    def is_in_outage(self) -> bool:
        """True if at least the last `MIN_OUTAGE_FAILURES` queries failed."""
        self._update_failure_counts()
        return self._consecutive_failure_count >= MIN_OUTAGE_FAILURES

    @property
    def seconds_per_query(self) -> float:
        return self._timed_seconds / max(self._timed_queries, 1)

    @property
    def mean_batch_size(self) -> float:
        return self._timed_queries / max(self._timed_batches, 1)

    @cached_property
    def rounded_seconds_per_query(self) -> float:
        """The seconds of one simulator run, for choosing between more queries and more computation.

        It is rounded to a power of ten and stored, so that neither the machine's load nor resuming is likely
        to change that choice.
        """
        seconds = self.seconds_per_query * min(self.backend.workers, self.mean_batch_size)
        rounded_seconds = 10.0 ** round(math.log10(seconds)) if seconds else math.inf
        return (
            self.backend.evaluation_log.get_or_store_query_seconds(rounded_seconds)
            if self.backend.evaluation_log
            else rounded_seconds
        )

    @property
    def remaining_queries(self) -> float:
        """The number of queries left to the sampler. A deadline is converted at `seconds_per_query`."""
        if self.deadline == math.inf or not self._timed_seconds:
            return self.remaining_budget
        queries_before_deadline = int(
            MAX_QUERY_TIME_FRACTION * (self.deadline - time.monotonic()) / self.seconds_per_query
        )
        return min(
            self.remaining_budget,
            max(0, queries_before_deadline - self.reserved_queries, MIN_QUERY_COUNT - self.queries),
        )

    @property
    def remaining_budget(self) -> float:
        return (
            math.inf
            if self.max_queries is None
            else max(0, self.max_queries - self.reserved_queries - self.queries)
        )

    def __call__(self, latent: Tensor) -> Tensor:
        """Return the fitted output entries, as real rows of shape (n, m), for `latent` of shape (n, d)."""
        return self._concatenate([entries for _, entries in self.evaluate_in_chunks(latent)])

    def evaluate_full_outputs(self, latent: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the full flattened outputs for `latent`, in chunks, and their fitted entries."""
        chunks = list(self.evaluate_in_chunks(latent))
        return [outputs for outputs, _ in chunks], self._concatenate([entries for _, entries in chunks])

    def _concatenate(self, fitted: list[Tensor]) -> Tensor:
        if len(fitted) == 1:
            return fitted[0]
        return torch.cat(fitted) if fitted else self.measurement.fitted.data.expand(0, -1)

    @torch.no_grad()
    def evaluate_in_chunks(self, latent: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the full flattened outputs and their fitted entries, for each chunk of rows of `latent`."""
        if len(latent) > self.remaining_budget:
            raise RunError(f"sampler.max_queries of {self.max_queries} is too few for this job")
        width = max(self.unknown.size, math.prod(self.measurement.shape))
        rows = max(compute_chunk_rows(width, latent.device), 8 * self.backend.workers)
        start = 0
        while start < len(latent):
            size = rows if self.has_succeeded else max(MAX_INITIAL_FAILURES, self.backend.workers)
            size = min(size, self._max_chunk_rows, self._compute_rows_before_cutoff())
            chunk = latent[start : start + size]
            try:
                outputs, entries = self._evaluate_batch(chunk, len(latent) - start - len(chunk))
            except torch.OutOfMemoryError:
                if len(chunk) == 1:
                    raise
                self._max_chunk_rows = len(chunk) // 2
                continue
            start += len(chunk)
            yield outputs, entries

    def evaluate_with_grad(self, latent: Tensor) -> Tensor:
        """Return the fitted entries for `latent` with the autograd graph, for `estimator: exact`.

        Each row costs one query.
        """
        self._compute_rows_before_cutoff()
        with torch.enable_grad():
            entries = self._evaluate_batch(latent, pending_row_count=0)[1]
        if not entries.requires_grad:
            raise JobError(
                "estimator: exact needs a simulator written in torch, whose output autograd can trace to "
                f"its input. {self.failure_message}".strip()
            )
        return entries

    def reproduces_output(self, reference: ReferenceEvaluation, with_forecasts: bool) -> bool:
        """Return True if the simulator reproduces the observed entries of `reference`, or all of them if
        `with_forecasts`. The budget is not charged.
        """
        observed, stored = self.measurement.observed, reference.output
        query = Batch(reference.inputs, reference.query_index, 0, observed, self.measurement.layout)
        entries = None if with_forecasts else observed
        if entries is not None:
            stored = stored.cpu().reshape(len(entries), -1)[entries].flatten()
        with disable_tf32():
            return reproduces_output(self.backend, query, stored, entries)

    def _compute_rows_before_cutoff(self) -> int:
        """Return the row count before the next check of `cutoff_time`, or raise `TimeLimitExceeded`."""
        if self.cutoff_time == math.inf or not self._timed_seconds:
            return sys.maxsize
        rows = int((self.cutoff_time - time.monotonic()) / self.seconds_per_query)
        if rows < 1 and self.queries >= self.min_queries_before_cutoff:
            raise TimeLimitExceeded
        workers = self.backend.workers
        round_count = max(1, min(4, rows // workers), rows // workers // DEADLINE_CHECK_COUNT)
        return max(round_count * workers, self.min_queries_before_cutoff - self.queries)

    def _evaluate_batch(self, latent: Tensor, pending_row_count: int) -> tuple[Tensor, Tensor]:
        """Evaluate `latent` as one batch, update the counters, and return the outputs and fitted entries.

        Retries may not use the budget of the `pending_row_count` rows that follow this batch.
        """
        count = len(latent)
        max_total_retries = (
            None
            if self.max_queries is None
            else max(0, int(self.remaining_budget) - count - pending_row_count)
        )
        observed, layout = self.measurement.observed, self.measurement.layout
        batch = Batch(
            self.unknown.to_physical(latent),
            self._requested_row_count,
            max_total_retries,
            observed,
            layout,
            self._has_retried,
        )
        start = time.monotonic()
        with disable_tf32():
            batch_result = self.backend.evaluate(batch)
        if batch_result.replayed_count < count:
            self._timed_seconds += time.monotonic() - start
            self._timed_queries += count - batch_result.replayed_count
            self._timed_batches += 1
        self._has_retried |= batch_result.retries > 0
        self._requested_row_count += count
        self.queries += count + batch_result.retries
        self._failed_count += batch_result.retries
        if batch_result.failure_message:
            self.failure_message, self._is_malformed = batch_result.failure_message, batch_result.is_malformed

        outputs = self._conform_outputs(batch_result.outputs, latent)
        entries = self.measurement.fitted.select_likelihood_inputs(outputs)
        likelihood = self.measurement.fitted.likelihood
        total = entries.detach().sum(1)
        # A density of zero is a valid output.
        if isinstance(likelihood, ScalarMisfit):
            failed = ~(likelihood.sign * total > -math.inf)
        else:
            failed = ~total.isfinite()
        self._pending_failure_masks.append(failed)
        if self.reference_store:
            if not self.reference_store.evaluations:  # as after an interruption of the first batch
                with disable_tf32():
                    check_replayed_outputs(self.backend, batch, batch_result)
            self.reference_store.record_batch(latent, batch, outputs, failed)
        # Reading the mask would synchronise with the GPU, so it is deferred.
        if failed.is_cuda:
            entries = entries.masked_fill(failed[:, None], math.nan)
            if len(self._pending_failure_masks) > 64 or self._requested_row_count <= MAX_INITIAL_FAILURES:
                self._update_failure_counts()
        elif self._update_failure_counts():
            entries = entries.masked_fill(failed[:, None], math.nan)
        return outputs, entries

    def _conform_outputs(self, outputs: Tensor | None, latent: Tensor) -> Tensor:
        """Check `outputs` against the measurement's layout, and return them flattened on the run's device."""
        expected = self.measurement
        real_dtype = latent.dtype if latent.is_floating_point() else torch.float64
        dtype = real_dtype.to_complex() if expected.is_complex else real_dtype
        if outputs is None:
            return latent.new_full((len(latent), math.prod(expected.shape)), math.nan, dtype=dtype)
        if mismatch := expected.layout.describe_mismatch(tuple(outputs.shape[1:]), outputs.is_complex()):
            raise JobError(mismatch)
        if (
            not latent.is_floating_point()
            or torch.finfo(real_dtype).bits >= 64
            or outputs.dtype != torch.float64
        ):
            outputs = outputs.to(dtype)
        return outputs.to(latent.device).reshape(len(latent), -1)

    def _update_failure_counts(self) -> int:
        """Add the pending failure masks to the counters, and return the number of new failures.

        Raises an error if too many consecutive queries have failed.
        """
        if not self._pending_failure_masks:
            return 0
        failed = torch.cat(self._pending_failure_masks).cpu().numpy()
        self._pending_failure_masks.clear()
        count = int(failed.sum())
        self._failed_count += count
        self._consecutive_failure_count = (
            self._consecutive_failure_count + count if count == len(failed) else int(failed[::-1].argmin())
        )
        if self._consecutive_failure_count >= (
            MAX_INITIAL_FAILURES
            if self._consecutive_failure_count == self._requested_row_count
            else MAX_CONSECUTIVE_FAILURES
        ):
            raise self.build_failure_error()
        return count

    def build_failure_error(self) -> ZoapmcError:
        """Return the error that reports the consecutive failed queries and the last failure's reason."""
        prefix = "All" if self._consecutive_failure_count == self._requested_row_count else "The last"
        reason = self.failure_message or "The simulator returned NaN or infinity for an observed entry."
        error_type = JobError if self._is_malformed and not self.has_succeeded else RunError
        return error_type(f"{prefix} {self._consecutive_failure_count} queries failed. {reason}")
