"""Interrupting a computation that makes no query, such as diffusion sampling, at a deadline."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from zoapmc.blackbox.counted_simulator import TimeLimitExceeded
from zoapmc.prior.joint import JointPrior


class InterruptiblePrior(JointPrior):
    """A prior whose `denoise` raises `TimeLimitExceeded` after `deadline`, a value of `time.monotonic`."""

    deadline = math.inf

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        if time.monotonic() > self.deadline:
            raise TimeLimitExceeded
        return super().denoise(x, sigma)


@contextmanager
def limit_prior_time(prior: JointPrior | None, deadline: float) -> Iterator[None]:
    """Make evaluations of `prior` raise `TimeLimitExceeded` after `deadline`, inside the context only."""
    if not isinstance(prior, InterruptiblePrior):
        yield
        return
    prior.deadline = deadline
    try:
        yield
    finally:
        prior.deadline = math.inf
