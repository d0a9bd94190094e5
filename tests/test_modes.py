"""The evidence of a mode, without the Gaussian's constant, against a closed form."""

import math

import pytest
import torch

from zoapmc.numerics.hmc import Hmc
from zoapmc.numerics.modes import estimate_log_evidence


@pytest.mark.parametrize("seed", range(3))
def test_evidence_of_a_curved_mode_is_correct_under_a_narrow_metric(seed):
    def energy(x):
        return x[:, 0].square() / 2 + ((x[:, 1] - 2 * x[:, 0].tanh()) / 0.05).square() / 2

    rng = torch.Generator().manual_seed(seed)
    along, across = torch.randn(2, 256, generator=rng).double()
    chains = torch.stack([along, 2 * along.tanh() + 0.05 * across], 1)
    _, log_evidence = estimate_log_evidence(
        energy, chains, Hmc(0.05 * torch.eye(2).double(), None, rng), 1024
    )
    assert log_evidence == pytest.approx(math.log(0.05), abs=0.25)
