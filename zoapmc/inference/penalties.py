"""Penalties that keep Markov chains where a regression model is supported by its training data."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoapmc.inference.method import SamplingRequest
from zoapmc.models.dataset import Dataset
from zoapmc.models.normalization import Normalization
from zoapmc.prior.joint import JointPrior

Penalty = Callable[[Tensor], Tensor]
NEIGHBOR_COUNT = 64
"""The newest queries whose distances to their nearest neighbours give the spacing."""
MIN_SPACING = 0.2
FREE_DISTANCE = 1.2
"""In spacings, the distance from the nearest query up to which there is no penalty."""


def compute_penalized_misfit(request: SamplingRequest, x: Tensor) -> Tensor:
    misfit = request.surrogate.compute_misfit(x)
    return misfit + request.penalty(x) if request.penalty else misfit


def build_trust_region_penalty(prior: JointPrior, modes: Tensor, radius: float) -> Penalty:
    """Return a Gaussian penalty of `radius` prior standard deviations about the nearest of the `modes`."""
    return lambda x: ((x - modes[:, None]) @ prior.whitener).square().sum(2).amin(0) / (2 * radius**2)


def build_extrapolation_penalty(normalization: Normalization, dataset: Dataset) -> Penalty:
    """Return a penalty away from the well-fitting queries, where a model may have spurious minima."""
    known = normalization.to_inputs(dataset.points[normalization.select_well_fitting(dataset)]).float()
    distances = torch.cdist(known[-NEIGHBOR_COUNT:], known).topk(2, largest=False).values[:, 1]
    spacing = max(float(distances.quantile(0.9)), MIN_SPACING)

    def compute_penalty(x: Tensor) -> Tensor:
        inputs = normalization.to_inputs(x)
        with torch.no_grad():
            nearest = known[
                torch.addmm(known.square().sum(1), inputs.float(), known.T, alpha=-2).min(1).indices
            ]
        excess = ((inputs - nearest).square().sum(1) + 1e-12).sqrt() / spacing - FREE_DISTANCE
        return 4 * excess.clamp(min=0).square()

    return compute_penalty
