"""Fits an increasing link function to outputs along rays.

`rays` has the shape (n, points, m) and holds outputs at evenly spaced inputs. If the simulator is a link
after a linear operator, the link's inverse makes each ray linear.
"""

import numpy as np
import torch
from scipy.interpolate import BSpline
from scipy.optimize import minimize_scalar
from torch import Tensor

from zoapmc.models.stages.linear_spline import MonotoneSplineStage
from zoapmc.models.stages.pointwise import InvertibleStage
from zoapmc.models.stages.power import MIN_MAGNITUDE, PowerStage

EXPONENTS = np.arange(-12, 17) / 4
KNOT_COUNT = 64
PIECES_PER_KNOT = 64
MAX_FITTED_OUTPUTS = 3000
REWEIGHTING_COUNT = 4


def compute_link_error(link: InvertibleStage, rays: Tensor, weights: Tensor) -> float:
    """Return the weighted RMS error with which the ends of `rays` predict their other points."""
    fractions = torch.linspace(0, 1, rays.shape[1], dtype=rays.dtype, device=rays.device)[1:-1, None]
    inner = torch.lerp(link.invert(rays[:, :1]), link.invert(rays[:, -1:]), fractions)
    return float(
        ((link.apply(inner) - rays[:, 1:-1]) * weights).square().mean().sqrt().nan_to_num(1e150, 1e150)
    )


def fit_power_link(rays: Tensor, weights: Tensor) -> PowerStage:
    """Prefer an exponent in EXPONENTS, unless another halves the squared error."""
    scale = max(float(rays.abs().max()), MIN_MAGNITUDE)

    def compute_loss(exponent: float) -> float:
        return compute_link_error(PowerStage(float(exponent), scale), rays, weights) ** 2

    coarse = min(EXPONENTS, key=compute_loss)
    fine = minimize_scalar(compute_loss, bounds=(coarse - 0.25, coarse + 0.25), options={"xatol": 1e-9}).x
    return PowerStage(float(fine if compute_loss(fine) < compute_loss(coarse) / 2 else coarse), scale)


def fit_spline_link(rays: Tensor, weights: Tensor) -> MonotoneSplineStage | None:
    """Return a monotone link fitted to the outputs along `rays`, or None if the fit fails.

    The inverse is the cubic spline that minimises the second differences for given first differences.
    """
    kept = slice(None, None, 1 + len(weights) // MAX_FITTED_OUTPUTS)
    triples = rays[..., kept].unfold(1, 3, 1).reshape(-1, 3).cpu().numpy()
    output_weights = weights[kept].repeat(len(rays) * (rays.shape[1] - 2)).cpu().numpy()
    knots = np.quantile(np.unique(triples), np.linspace(0, 1, KNOT_COUNT))
    knots[[0, -1]] = float(rays.min()), float(rays.max())
    knots = knots[np.diff(knots, prepend=-np.inf) > 1e-6 * np.ptp(knots)]
    if len(knots) < KNOT_COUNT / 4:
        return None
    padded, triples = np.pad(knots, 3, "edge"), triples.clip(knots[0], knots[-1])
    first, middle, last = (BSpline.design_matrix(column, padded, 3) for column in triples.T)
    curvatures, rises, row_weights = first - 2 * middle + last, triples[:, 2] - triples[:, 0], output_weights
    for _ in range(REWEIGHTING_COUNT):  # so that errors are measured in the outputs' units
        weighted = curvatures.multiply(row_weights[:, None])
        gram = (weighted.T @ weighted).toarray()[1:, 1:]
        gram[np.diag_indices_from(gram)] *= 1 + 1e-13
        rhs = ((last - first).T @ (row_weights**2 * rises))[1:]
        coefficients = np.append(0, np.linalg.lstsq(gram, rhs, rcond=1e-15)[0])
        spline = BSpline(padded, coefficients / max(np.ptp(coefficients), MIN_MAGNITUDE), 3)
        derivatives = abs(spline(triples[:, 1], 1))
        row_weights = output_weights / np.maximum(derivatives, 0.02 * np.median(derivatives) + MIN_MAGNITUDE)
    positions = np.linspace(0, len(knots) - 1, PIECES_PER_KNOT * len(knots))
    outputs = np.interp(positions, np.arange(len(knots)), knots)
    inputs = np.maximum.accumulate(spline(outputs)) + 1e-12 * positions
    return MonotoneSplineStage(rays.new_tensor(inputs), rays.new_tensor(outputs))
