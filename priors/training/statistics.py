"""Statistics of the data and of the trained network, for the prior's metadata."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..denoiser import Denoiser
from ..metadata import BASES, BasisName, ChannelMixingBasis, PowerSpectrum
from .stacks import ResizedStack, TrainingData

VALIDATION_SIGMAS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
"""The noise levels of validation, in network units."""
STATISTICS_PIXEL_COUNT = 1 << 22


def compute_data_statistics(
    data: TrainingData, periodic: bool, rng: torch.Generator
) -> tuple[dict[str, Any], float]:
    """Return the metadata's statistics of the augmented fields, and their standard deviation."""
    batches: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    for view in data.views:
        count = math.ceil(STATISTICS_PIXEL_COUNT / (view.batch_size * view.height * view.width))
        batches[view.height, view.width] += [
            view.draw(rng) for _ in range(min(count, 2048 // view.batch_size))
        ]
    samples = {sides: torch.cat(drawn) for sides, drawn in batches.items()}
    pixels = torch.cat([x.movedim(1, 0).flatten(1) for x in samples.values()], 1).double()
    mean, covariance = pixels.mean(1), torch.atleast_2d(pixels.cov())
    mixtures = torch.linalg.eigh(covariance).eigenvectors.T.flip(0)
    basis: BasisName = "waves" if periodic or all(map(_is_nearly_periodic, samples.values())) else "cosines"
    spectra = []
    for sides, x in samples.items():
        coefficients = ChannelMixingBasis(mixtures, BASES[basis](sides)).analyze(
            (x - mean[:, None, None].float()).flatten(1)
        )
        spectra.append(
            PowerSpectrum.fit(coefficients.square().mean(0).reshape(x.shape[1:]).double().cpu(), basis)
        )
    statistics = {"basis": basis, "mean": mean.tolist(), "mixtures": mixtures.tolist(), "spectra": spectra}
    return statistics, float(covariance.diagonal().mean().sqrt())


def _is_nearly_periodic(x: Tensor) -> bool:
    """Return True if opposite edges of `x` differ little more than neighbouring pixels do."""
    jumps = [(x.select(axis, 0) - x.select(axis, -1)).square().mean() for axis in (2, 3)]
    return bool(sum(jumps) < 3 * sum(x.diff(dim=axis).square().mean() for axis in (2, 3)))


@torch.no_grad()
def compute_denoising_errors(
    denoiser: Denoiser, view: ResizedStack, sigmas: tuple[float, ...] = VALIDATION_SIGMAS
) -> Tensor:
    """Return the RMS denoising error on the held-out fields at each of `sigmas`, with a fixed noise seed."""
    clean, rng = view.get_validation_fields(4 * view.batch_size), torch.Generator(view.device).manual_seed(0)
    squares = torch.zeros(len(sigmas), device=view.device)
    for x in clean.split(view.batch_size):
        for index, sigma in enumerate(sigmas):
            noisy = x + sigma * torch.randn(x.shape, generator=rng, device=view.device)
            squares[index] += (denoiser(noisy, x.new_full((len(x),), sigma)) - x).square().sum()
    return (squares / clean.numel()).sqrt().cpu()


def find_min_bfloat16_sigma(denoiser: Denoiser, data: TrainingData) -> float | None:
    """Return the minimum sigma from which bfloat16 adds less than 1% to the error at every size, or None."""
    bfloat16_denoiser, min_sigma = denoiser.cast(torch.bfloat16), None
    for sigma in (3.0, 1.0, 0.5, 0.3, 0.2, 0.1, 0.07, 0.05, 0.03, 0.02, 0.01):
        if any(
            compute_denoising_errors(bfloat16_denoiser, view, (sigma,))
            > 1.01 * compute_denoising_errors(denoiser, view, (sigma,))
            for view in data.views
        ):
            break
        min_sigma = sigma
    return min_sigma
