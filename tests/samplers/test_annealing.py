"""The noise schedule of all diffusions: the effect of its spacing on the samples' standard deviation."""

from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch

from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.prior.settings import ANALYTIC_SETTINGS, NETWORK_SETTINGS, SamplingSettings

STDS = torch.tensor([0.02, 0.1, 0.5], dtype=torch.float64)


@dataclass
class IndependentPrior:
    """Independent normal elements, whose denoiser overestimates low noise levels by `sigma_factor`."""

    sampling_settings: SamplingSettings
    sigma_factor: float = 1.0
    mean = 0 * STDS
    sigma_min, sigma_max = 0.004, 80.0
    spectrum = SimpleNamespace(variance=STDS.square())

    def denoise(self, z, sigma):
        level = sigma * self.sigma_factor if sigma < 0.1 else sigma
        return (z / (1 + (level / STDS).square())).to(z.dtype)


def compute_relative_std(prior, level_count):
    anneal = AnnealingSchedule(prior, 20_000, level_count, torch.Generator().manual_seed(0))
    sigmas = anneal.compute_sigmas()
    z, momentum = sigmas[0] * anneal.draw_noise(3), anneal.draw_noise(3)
    for sigma, next_sigma in pairwise(sigmas):
        z, momentum = anneal.advance_level(z, momentum, anneal.denoise(z, sigma), sigma, next_sigma)
    return (anneal.take_terminal_step(z, sigmas[-1]).std(0) / STDS).numpy()


def test_fifty_levels_give_a_gaussian_its_std():
    np.testing.assert_allclose(compute_relative_std(IndependentPrior(ANALYTIC_SETTINGS), 50), 1, atol=0.02)


def test_a_network_with_inconsistent_levels_keeps_its_std_at_four_times_the_steps():
    network = IndependentPrior(NETWORK_SETTINGS, sigma_factor=1.3)
    np.testing.assert_allclose(
        compute_relative_std(network, 400), compute_relative_std(network, 100), rtol=0.025
    )
