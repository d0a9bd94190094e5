"""A Hammerstein model: a polynomial of each unknown, then the Jacobian at the mode.

Logarithms of coefficients that the outputs follow nearly linearly are such a case. Every output of every
query constrains the same few polynomials, so one round is often enough.
"""

from itertools import accumulate

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Stage
from zoapmc.models.stages.local_linear import LocalLinearStage
from zoapmc.models.training_data import RECENT_COUNT, TrainingData

DEGREE = 4
SATURATION_WIDTH = 8.0
"""In posterior standard deviations from the mode, where the polynomial part levels off."""
MAX_POINT_COUNT = 600
REWEIGHTING_COUNT = 4


@stored
class PolynomialStage(Stage):
    """Each input plus a polynomial of tanh((input − center)/width)."""

    center: Tensor
    widths: Tensor
    coefficients: Tensor
    """Of shape (degree, d)."""

    @property
    def name(self) -> str:
        return "polynomial"

    def apply(self, inputs: Tensor) -> Tensor:
        return inputs + self.widths * (
            _compute_powers((inputs - self.center) / self.widths) * self.coefficients
        ).sum(1)


def fit_hammerstein(data: TrainingData) -> tuple[Stage, ...]:
    """Fit by iteratively reweighted least squares. The chain is empty unless there is exactly one mode."""
    if len(data.mode_linearizations) != 1 or len(data.inputs) < RECENT_COUNT:
        return ()
    [mode], linear = data.mode_linearizations, LocalLinearStage(data.mode_linearizations)
    inputs = data.inputs[-MAX_POINT_COUNT:]
    offsets, residuals = inputs - mode.point, data.targets[-MAX_POINT_COUNT:] - linear.apply(inputs)
    widths = SATURATION_WIDTH * offsets[-RECENT_COUNT:].square().mean(0).sqrt().clamp(min=1e-12)
    terms = _compute_powers(offsets / widths) * widths
    design, projections = terms.flatten(1), (terms * (residuals @ mode.jacobian.T)[:, None]).flatten(1)
    overlaps, errors = (mode.jacobian @ mode.jacobian.T).repeat(DEGREE, DEGREE), residuals
    for _ in range(REWEIGHTING_COUNT):
        squares = errors.square().mean(1)
        weights = 1 / (squares + squares[-RECENT_COUNT:].median() + 1e-8)
        gram = (design.T * weights) @ design * overlaps
        gram.diagonal().mul_(1 + 1e-10).add_(1)  # the coefficients have a standard normal prior
        coefficients = torch.linalg.solve(gram, weights @ projections).view(DEGREE, -1)
        errors = residuals - (terms * coefficients).sum(1) @ mode.jacobian
    return PolynomialStage(mode.point, widths, coefficients), linear


def _compute_powers(offsets: Tensor) -> Tensor:
    """Return the powers of tanh(offsets), of shape (n, degree, d)."""
    return torch.stack([*accumulate([offsets.tanh()] * DEGREE, torch.mul)], 1)
