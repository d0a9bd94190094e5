"""A single-index model: each output is its own cubic spline of one projection of the unknowns.

One Jacobian gives the projections, and every query then gives a point of every spline. The knots are
quantiles of the queries, so a spline is finest where the posterior lies.
"""

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.dataset import Linearization
from zoapmc.models.stage import Stage
from zoapmc.models.stages.affine import AffineStage
from zoapmc.models.training_data import TrainingData
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.operators.matrix import DenseOperator

MAX_KNOT_COUNT = 24
POINTS_PER_KNOT = 4
MAX_POINT_COUNT = 600
ROUGHNESS_PENALTY = 1e-3
"""The weight of a spline's third derivative, which prevents ringing between sparse points."""


@stored
class HermiteSplineStage(Stage):
    """A cubic spline for each element, continued linearly. Autograd sees only its first derivative."""

    knots: Tensor
    """Of shape (m, knots)."""
    pieces: Tensor
    """Of shape (m, 5, knots + 1): the origin and the four coefficients of each piece."""

    @property
    def name(self) -> str:
        return "spline"

    def apply(self, inputs: Tensor) -> Tensor:
        inputs = inputs.T.contiguous()
        with torch.no_grad():
            piece = torch.searchsorted(self.knots, inputs)
            origin, a, b, c, d = (row.gather(1, piece) for row in self.pieces.unbind(1))
            t = inputs - origin
            inner = torch.addcmul(c, t, d)
            middle = torch.addcmul(b, t, inner)
            value, derivative = a.addcmul_(t, middle), middle.addcmul(t, inner.addcmul(t, d))
        return torch.addcmul(value, derivative, inputs - inputs.detach()).T


def fit_single_index(data: TrainingData) -> tuple[Stage, ...]:
    """Return the chain, which is empty unless a Jacobian has been measured for it."""
    if not data.linearizations or len(data.inputs) < 2 * POINTS_PER_KNOT:
        return ()
    matrix = torch.nn.functional.normalize(select_largest_gradients(data.linearizations), dim=0)
    rows = torch.linspace(
        0, len(data.inputs) - 1, min(len(data.inputs), MAX_POINT_COUNT), device="cpu"
    ).long()
    projections, targets = (data.inputs[rows] @ matrix).T, data.targets[rows].T
    knot_count = min(MAX_KNOT_COUNT, 1 + len(rows) // POINTS_PER_KNOT)
    size = 4 * compute_chunk_rows(2 * knot_count * len(rows), matrix.device)
    fits = [
        _fit_splines(t, y, knot_count)
        for t, y in zip(projections.split(size), targets.split(size), strict=True)
    ]
    linear = AffineStage(DenseOperator(matrix), torch.zeros_like(matrix[:, 0]), torch.zeros_like(matrix[0]))
    return linear, HermiteSplineStage(*map(torch.cat, zip(*fits, strict=True)))


def select_largest_gradients(linearizations: tuple[Linearization, ...]) -> Tensor:
    """Return a matrix of shape (d, m) with each output's largest gradient among `linearizations`."""
    jacobians = torch.stack([each.jacobian for each in linearizations])
    return jacobians.take_along_dim(jacobians.norm(dim=1).argmax(0)[None, None], 0)[0]


def _fit_splines(t: Tensor, y: Tensor, knot_count: int) -> tuple[Tensor, Tensor]:
    """Fit the value and the derivative at each knot by penalised least squares, for each row of points."""
    levels = torch.linspace(0, 1, knot_count, dtype=t.dtype, device=t.device)
    knots = (t.quantile(levels, dim=1).T + 1e-6 * levels).contiguous()
    widths = knots.diff()
    piece = (torch.searchsorted(knots, t.contiguous()) - 1).clamp(0, knot_count - 2)
    width = widths.gather(1, piece)
    s = (t - knots.gather(1, piece)) / width
    smoothstep = s * s * (3 - 2 * s)
    hermite = torch.stack([1 - smoothstep, width * s * (1 - s) ** 2, smoothstep, width * s * s * (s - 1)], 2)
    columns = torch.arange(4, device=t.device)
    weights = (1 + (y / 30).square()).rsqrt()[..., None]
    design = (
        t.new_zeros(*t.shape, 2 * knot_count).scatter_(2, 2 * piece[..., None] + columns, hermite) * weights
    )

    pieces, ones = torch.arange(knot_count - 1, device=t.device).expand_as(widths), torch.ones_like(widths)
    cubic = ROUGHNESS_PENALTY * torch.stack([2 * ones, widths, -2 * ones, widths], 2)
    penalty = t.new_zeros(*widths.shape, 2 * knot_count).scatter_(2, 2 * pieces[..., None] + columns, cubic)
    rows = torch.cat([design, penalty], 1)
    gram = rows.mT @ rows
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-10).add_(1e-30)
    solution = torch.linalg.solve(gram, design.mT @ (y[..., None] * weights))[..., 0]

    values, derivatives = solution[:, ::2], solution[:, 1::2]
    secants, left, right = values.diff() / widths, derivatives[:, :-1], derivatives[:, 1:]
    nonlinear = ((3 * secants - 2 * left - right) / widths, (left + right - 2 * secants) / widths.square())
    linear = [torch.cat([row[:, :1], row], 1) for row in (knots, values, derivatives)]
    return knots, torch.stack([*linear, *(torch.nn.functional.pad(row, (1, 1)) for row in nonlinear)], 1)
