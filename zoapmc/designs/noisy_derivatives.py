"""Derivatives of a simulator with noise of its own: multiplexed probes, and hard thresholding."""

from torch import Tensor

from zoapmc.designs.finite_differences import FiniteDifferences
from zoapmc.numerics.basis import HartleyBasis
from zoapmc.numerics.linalg import draw_normal
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import QueryDesign

MIN_THRESHOLDED_NOISE = 0.05
"""The simulator's noise, relative to the measurement's, from which derivatives are thresholded."""
THRESHOLD = 5.0
"""In standard deviations of a derivative's noise."""


def estimate_denoised_derivatives(differences: FiniteDifferences, directions: Tensor) -> QueryDesign[Tensor]:
    """Return the derivatives along `directions`, with the simulator's noise thresholded.

    A multiplexed probe that fails loses its own component, and leaves the others intact.
    """
    mixing = _build_mixing_matrix(differences, directions)
    probes = directions if mixing is None else mixing @ directions
    derivatives = yield from differences.estimate_derivatives(probes)
    derivatives = derivatives if mixing is None else mixing.T @ derivatives.nan_to_num(0)
    return _threshold_noise(derivatives, probes, differences.properties)


def _build_mixing_matrix(differences: FiniteDifferences, directions: Tensor) -> Tensor | None:
    """Return an orthogonal matrix, if multiplexed probes rise further above a linear simulator's noise.

    A probe's peak is limited, so one that moves n elements at once carries √n times the signal.
    """
    if not differences.properties.is_noisy_linear:
        return None
    signs = draw_normal(directions[:, 0], differences.context.rng).sign()
    mixing = HartleyBasis((len(directions),)).analyze(signs.diag())
    peak, mixed_peak = (rows.abs().amax(1).square().mean() for rows in (directions, mixing @ directions))
    return mixing if mixed_peak < peak / 2 else None


def _threshold_noise(derivatives: Tensor, probes: Tensor, properties: SimulatorProperties) -> Tensor:
    """Set entries below `THRESHOLD` to zero, if they look like noise and the others dominate."""
    if properties.relative_noise_std < MIN_THRESHOLDED_NOISE:
        return derivatives
    noise_std = probes.abs().amax(1, keepdim=True) * properties.derivative_noise_std
    squares = (derivatives * properties.inverse_noise_std / noise_std).square()
    is_small = squares < THRESHOLD**2
    small_energy = float(squares[is_small].sum())
    if small_energy > 4 * int(is_small.sum()) or 4 * small_energy > float(squares.nansum()):
        return derivatives
    return derivatives.masked_fill(is_small, 0)
