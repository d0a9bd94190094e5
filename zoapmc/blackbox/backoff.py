"""Exponential back-off for the retries of failed queries."""

from zoapmc.blackbox.journal import MIN_OUTAGE_FAILURES

MAX_DELAY_SECONDS = 600.0
BUDGET_REFILL_FRACTION = 0.05
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
"""Its multiples modulo 1 are a low-discrepancy sequence: evenly spaced for any number of terms."""


class Backoff:
    """Retry delays that double from `initial_delay`, with a limit on the total idle time.

    Each delay is multiplied by a jitter factor in [1, 2), so that queries that failed together are not
    retried together. Idle time is charged to `delay_budget_seconds`, so that a simulator that fails routinely
    is not waited for each time. The budget starts as the maximum total delay of one query's `retries`. It is
    refilled by `BUDGET_REFILL_FRACTION` of the busy time, and in full when an outage begins.
    """

    def __init__(self, initial_delay: float, retries: int) -> None:
        self._delays = [
            min(initial_delay * 2.0**retry, max(initial_delay, MAX_DELAY_SECONDS)) for retry in range(retries)
        ]
        self.consecutive_failure_count = 0
        """The number of queries that have failed since the last successful run."""
        self.delay_budget_seconds = self._max_budget_seconds = 2 * sum(self._delays)
        self._jitter = 0.0

    @property
    def is_outage(self) -> bool:
        return self.consecutive_failure_count >= MIN_OUTAGE_FAILURES

    def compute_delay(self, failure_count: int) -> float:
        """Return the seconds to wait before retrying a query that has failed `failure_count` times."""
        self._jitter = (self._jitter + GOLDEN_RATIO_CONJUGATE) % 1
        return self._delays[failure_count - 1] * (1 + self._jitter)

    def record_success(self) -> None:
        self.consecutive_failure_count = 0

    def record_failed_query(self) -> None:
        self.consecutive_failure_count += 1
        if self.consecutive_failure_count == MIN_OUTAGE_FAILURES:
            self.delay_budget_seconds = self._max_budget_seconds

    def record_elapsed_time(self, seconds: float, is_idle: bool) -> None:
        change = -seconds if is_idle else BUDGET_REFILL_FRACTION * seconds
        self.delay_budget_seconds = min(
            max(self.delay_budget_seconds + change, 0.0), self._max_budget_seconds
        )
