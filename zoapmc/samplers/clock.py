"""Planning a run of many queries so that it ends within `max_time`."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from zoapmc.blackbox.counted_simulator import CountedSimulator

PLANNED_TIME_FRACTION = 0.9
"""The fraction of `max_time` by which sampling should end."""


@dataclass(frozen=True)
class Clock:
    simulator: CountedSimulator
    max_time: float | None

    def measure_query_time(self, query: Callable[[int], object], max_batch_size: int) -> None:
        """Time growing batches of up to `max_batch_size` rows, while they are cheap.

        Until a query has been timed, `simulator.remaining_queries` ignores the deadline.
        """
        if not self.max_time:
            return
        size = int(
            min(self.simulator.backend.workers, max_batch_size, self.simulator.remaining_queries / 20 + 1)
        )
        while True:
            query(size)
            size *= 4
            if size > min(max_batch_size, self.simulator.remaining_queries / 20):
                return

    @property
    def progress(self) -> float:
        """The fraction of the planned time that has elapsed."""
        if not self.max_time or self.simulator.deadline == math.inf:
            return 0.0
        return (1 - (self.simulator.deadline - time.monotonic()) / self.max_time) / PLANNED_TIME_FRACTION

    @property
    def remaining_queries(self) -> float:
        """The queries left at the run's overall rate, which includes the prior's and the sampler's time."""
        if (progress := self.progress) <= 0:
            return self.simulator.remaining_queries
        return min(self.simulator.remaining_queries, max(0.0, self.simulator.queries * (1 / progress - 1)))


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the time of the second call of `function`. The first one warms up."""
    for _ in range(2):
        start = time.monotonic()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.monotonic() - start
