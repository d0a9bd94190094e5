"""The selection of a model by its error on held-out queries, and the estimate of that error."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.dataset import Dataset
from zoapmc.models.families import FAMILIES, SLOW_FAMILIES, FitContext
from zoapmc.models.model import Model

CHEAPER_SKIP_RATIO = 6.0
COSTLIER_SKIP_RATIO = 100.0
"""A family that is cheaper, or costlier, than the best one is skipped until the dataset has doubled, if its
squared error is this many times larger."""
FAST_IMPROVEMENT = 4.0
"""A factor by which the squared error falls in one round."""
CORRELATED_FRACTION = 0.7
"""The fraction of a regression's error that is taken to have the patterns of the held-out errors."""


@stored
class Candidate:
    model: Model
    skip_until: int = 0
    """The size of the dataset at which the family is fitted again."""


def select_model(
    context: FitContext,
    held_out: Dataset,
    candidates: dict[str, Candidate],
    tolerance: float,
    previous_error: float,
) -> tuple[Model | None, dict[str, Candidate]]:
    """Return the model with the least error on `held_out`, and the updated `candidates`.

    No costlier family is fitted once the squared errors of a query sum to less than `tolerance`. No slow
    family is fitted while another improves quickly on `previous_error`, the last round's mean square. With no
    held-out query, the cheapest family that applies is returned.
    """
    count, scores, models = len(context.dataset.points), dict[str, float](), dict[str, Model]()
    is_improving = False
    for name, fit in FAMILIES.items():
        previous = candidates.get(name)
        if scores and (min(scores.values()) < tolerance or (previous and count < previous.skip_until)):
            continue
        if name in SLOW_FAMILIES and is_improving:
            continue
        if model := fit(context, previous.model if previous else None):
            errors = compute_errors(model, held_out, context.inverse_noise_std)
            score = errors.norm(dim=1).mean().square().nan_to_num(math.inf) if len(errors) else 0.0
            scores[name], models[name] = float(score), model
            is_improving |= FAST_IMPROVEMENT * scores[name] < previous_error * errors.shape[1]
    if not scores:
        return None, candidates
    best, ratio, updated = min(scores, key=scores.__getitem__), CHEAPER_SKIP_RATIO, dict(candidates)
    for name, score in scores.items():
        updated[name] = Candidate(models[name], 2 * count * (score > ratio * scores[best]))
        ratio = COSTLIER_SKIP_RATIO if name == best else ratio
    return models[best], updated


def compute_errors(model: Model, queries: Dataset, inverse_noise_std: Tensor) -> Tensor:
    """Return the model's error at each query, in noise units or as a compressed misfit."""
    if not len(queries.points):
        return queries.outputs
    predicted = model.predict(queries.points)
    if model.normalization:
        return model.normalization.to_targets(predicted) - model.normalization.to_targets(queries.outputs)
    return (predicted - queries.outputs) * inverse_noise_std


def estimate_error(model: Model, queries: Dataset, inverse_noise_std: Tensor, noise_variance: float) -> Model:
    """Return `model` with its error on `queries`, apart from the simulator's `noise_variance`."""
    normalization = model.normalization
    if not len(queries.points) or (normalization and normalization.knee):
        return model
    errors = compute_errors(model, queries, inverse_noise_std)
    if not normalization:  # a chain has few queries of many similar outputs, so their variances are pooled
        squares = (errors.square().nan_to_num(1e30, 1e30).mean(0) - noise_variance).clamp(min=0)
        return replace(model, error_variance=(squares + squares.mean()) / 2 / inverse_noise_std.square())
    variance, factor = _factorize_errors(errors)
    if normalization.basis is not None:  # the error of one component is correlated across the outputs
        factor = normalization.expand(torch.cat([factor, variance.sqrt().diag()[variance > 0]]))
        variance = torch.zeros_like(normalization.scale)
    scale = normalization.scale
    return replace(model, error_variance=variance / scale.square(), error_factor=factor / scale)


def _factorize_errors(errors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the independent variance and the correlated factor of winsorised errors, less the noise."""
    norms = errors.norm(dim=1, keepdim=True).clamp(min=1e-300)
    errors = errors * (norms.quantile(0.8) / norms).clamp(max=1)
    variance = ((1 - CORRELATED_FRACTION) * errors.square().mean(0)).clamp(min=1)
    rows = errors * variance.rsqrt() * math.sqrt(CORRELATED_FRACTION / len(errors))
    _, values, axes = torch.linalg.svd(rows, full_matrices=False)
    return variance - 1, ((values.square() - 1).clamp(min=0).sqrt()[:, None] * axes)[
        values > 1
    ] * variance.sqrt()
