"""The problem that a sampler sees: a simulator, a likelihood and a prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zoapmc.blackbox.counted_simulator import CountedSimulator
from zoapmc.prior.joint import JointPrior
from zoapmc.problem.likelihood import Likelihood
from zoapmc.problem.unknown import Unknown


@dataclass(frozen=True)
class Problem:
    """The inputs of a sampler. The ground truth is excluded, so that no sampler can read it."""

    unknown: Unknown
    prior: JointPrior | None
    device: torch.device
    optional_simulator: CountedSimulator | None
    """None when the prior alone is sampled."""
    reused_model: object | None = None
    fingerprint: Callable[[], dict[str, str]] = dict
    """Returns the job's fingerprint, to check that `reused_model` was made for the same problem."""

    @property
    def simulator(self) -> CountedSimulator:
        assert self.optional_simulator
        return self.optional_simulator

    @property
    def likelihood(self) -> Likelihood:
        return self.simulator.measurement.fitted.likelihood

    def compute_misfit(self, latent: Tensor) -> Tensor:
        """Return the negative log-likelihood or log-density of each row of `latent`, at one query per row.

        It is infinite where the query fails.
        """
        misfits = [
            self.likelihood.compute_misfit(entries.double())
            for _, entries in self.simulator.evaluate_in_chunks(latent)
        ]
        return torch.cat(misfits or [latent.new_empty(0).double()]).nan_to_num(math.inf, math.inf)


def list_changed_keys(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Return the sorted keys whose values differ between the fingerprints `old` and `new`."""
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
