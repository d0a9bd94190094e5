"""The points at which a round validates its model. They also train the next one."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import Posterior
from zoapmc.inference.methods.monte_carlo import QUERY_EVENNESS
from zoapmc.inference.populations import Populations, draw_from_populations, select_significant
from zoapmc.models.model import Model

TAIL_FACTOR = 6.0
"""How many times further out than the samples a linear model is tested."""
MAX_NEIGHBOR_COUNT = 2000


class ValidationPoints(NamedTuple):
    exploratory: Tensor
    """Points beyond the posterior, which only train the next model."""
    outliers: Tensor
    """Samples that were selected as atypical, and so give no unbiased statistic."""
    samples: Tensor


def propose_validation_points(
    surrogate: SurrogateLikelihood,
    posterior: Posterior,
    queried: Tensor,
    count: int,
    explores: bool,
    rng: torch.Generator,
) -> ValidationPoints:
    """Return `count` points in all. `queried` are the points of the dataset."""
    model, populations, empty = surrogate.model, posterior.populations, posterior.samples[:0]
    if model.affine_stage and not surrogate.problem.sampling_settings.max_model_error:
        return ValidationPoints(
            empty, empty, select_tail_points(surrogate, posterior.samples, math.ceil(count / 2))[:count]
        )
    if not (model.normalization and populations):
        return ValidationPoints(empty, empty, posterior.samples[:count])
    exploratory = select_maximin_points(model, populations, queried, explores * count // 4, rng)
    outliers = select_outliers(model, select_significant(populations), count // 10)
    samples = draw_from_populations(
        populations, count - len(exploratory) - len(outliers), rng, QUERY_EVENNESS
    )
    return ValidationPoints(exploratory, outliers, samples)


def select_tail_points(surrogate: SurrogateLikelihood, samples: Tensor, pair_count: int) -> Tensor:
    """Return pairs of points about the samples' mean, far out along the directions that the data constrain.

    They reveal a nonlinearity, such as a sensor's limit, beyond which the posterior may continue.
    """
    center = samples.mean(0)
    offsets = samples[:pair_count] - center
    if svd := surrogate.svd:
        constrained = svd.from_coordinates(svd.to_coordinates(offsets) / (1 + (2 / svd.values) ** 4))
        offsets = offsets + (TAIL_FACTOR - 1) * constrained
    return surrogate.problem.project_to_bounds(torch.cat([center + offsets, center - offsets]))


def select_maximin_points(
    model: Model, populations: Populations, queried: Tensor, count: int, rng: torch.Generator
) -> Tensor:
    """Return points just beyond the chains of every mode, each as far as possible from all other queries.

    They test where the model says that the posterior ends, and modes to which it gives little weight.
    """
    normalization = model.normalization
    assert normalization
    factor = 1 + 2 / math.sqrt(queried.shape[1])
    inflated = tuple(replace(each, x=torch.lerp(each.x.mean(0), each.x, factor)) for each in populations)
    pool = normalization.unknown.reflect(draw_from_populations(inflated, 4 * count + 1, rng, evenness=1.0))
    inputs, rows = normalization.to_inputs(pool), []
    distances = torch.cdist(inputs, normalization.to_inputs(queried[-MAX_NEIGHBOR_COUNT:])).amin(1)
    for _ in range(count):
        rows.append(int(distances.argmax()))
        distances = distances.minimum((inputs - inputs[rows[-1]]).norm(dim=1))
    return pool[rows]


def select_outliers(model: Model, populations: Populations, count: int) -> Tensor:
    """Return the chains farthest from the others of their mode in any one input of a nonlinear stage.

    A spurious mode of the model may hold too few chains for a random batch to meet one.
    """
    scores = []
    for population in populations:
        values = model.compute_nonlinear_inputs(population.x)
        deviations = (values - values.median(0).values).abs()
        scores.append((deviations / deviations.quantile(0.9, dim=0).clamp(min=1e-300)).amax(1))
    rows = torch.cat(scores).argsort(descending=True, stable=True)[:count]
    return torch.cat([population.x for population in populations])[rows]
