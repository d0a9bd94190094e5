"""Closure quantities, which are invariant to station errors, and their likelihood."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.problem.likelihood import Likelihood
from zoapmc.problem.measurement import view_as_real_rows

from .visibilities import Visibilities, split_into_runs

PHASE_SIGNS = (1.0, 1.0, -1.0)
AMPLITUDE_SIGNS = (1.0, 1.0, -1.0, -1.0)
MAX_STATIONS = 24
RELATIVE_FLUX_STD = 0.02
"""The standard deviation of the total flux about `flux_jy`, as a fraction of it."""
AMPLITUDE_EPSILON = 1e-20
"""Added to a squared amplitude, so that a blank image has a finite misfit."""


@dataclass(frozen=True)
class Closures:
    """A non-redundant set of closure quantities, as row indices of a visibility table.

    The simulator outputs the visibilities and then the flux, as complex numbers, or, with `outputs_closures`,
    the closure phases as (cos, sin) pairs, the log closure amplitudes and the flux.
    """

    triangles: Tensor
    """V₁₂, V₂₃, V₁₃."""
    quadrangles: Tensor
    """The two baselines of the numerator, then the two of the denominator."""
    outputs_closures: bool

    @classmethod
    def select_independent(
        cls, table: Visibilities, outputs_closures: bool, device: torch.device
    ) -> "Closures":
        """Select a maximal independent set at each time of the averaged `table`, the least noisy first."""
        triangles, quadrangles = [], []
        for rows in split_into_runs(table.band, table.time):
            count, pairs = table[rows].index_stations()
            if count > MAX_STATIONS:
                raise JobError(f"{count} stations observe at once; the limit is {MAX_STATIONS}")
            row = np.full((count, count), -1)
            row[*pairs.T] = np.arange(len(rows))
            variance = (table.sigma[rows] / np.abs(table.value[rows])) ** 2
            a, b, c = np.array(list(combinations(range(count), 3)), int).reshape(-1, 3).T
            loops = np.stack([row[a, b], row[b, c], row[a, c]], 1)
            triangles.append(rows[_select_independent_loops(loops, PHASE_SIGNS, variance)])
            a, b, c, d = np.array(list(combinations(range(count), 4)), int).reshape(-1, 4).T
            sides = [row[a, b], row[c, d]], [row[a, c], row[b, d]], [row[a, d], row[b, c]]
            loops = np.concatenate(
                [np.stack(numerator + denominator, 1) for numerator, denominator in combinations(sides, 2)]
            )
            quadrangles.append(rows[_select_independent_loops(loops, AMPLITUDE_SIGNS, variance)])
        if not sum(map(len, triangles + quadrangles)):
            raise JobError("The data have no closure quantity: no three stations ever observe together")
        first, second = (torch.as_tensor(np.concatenate(x), device=device) for x in (triangles, quadrangles))
        return cls(first, second, outputs_closures)

    def compute_output(self, visibilities: Tensor) -> Tensor:
        """Return the simulator output for complex rows of `visibilities`, whose last column is the flux."""
        if not self.outputs_closures:
            return visibilities
        phases, amplitudes_and_flux = self._compute_quantities(visibilities)
        return torch.cat([torch.stack([phases.cos(), phases.sin()], 2).flatten(1), amplitudes_and_flux], 1)

    def extract_quantities(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the closure phases, and the log amplitudes followed by the flux, from real `outputs`."""
        if not self.outputs_closures:
            return self._compute_quantities(torch.complex(outputs[:, ::2], outputs[:, 1::2]))
        end = 2 * len(self.triangles)
        return torch.atan2(outputs[:, 1:end:2], outputs[:, :end:2]), outputs[:, end:]

    def _compute_quantities(self, values: Tensor) -> tuple[Tensor, Tensor]:
        angle, log_amplitude = (
            values.angle(),
            0.5 * (values.real**2 + values.imag**2 + AMPLITUDE_EPSILON).log(),
        )
        phases = angle[:, self.triangles] @ angle.new_tensor(PHASE_SIGNS)
        amplitudes = log_amplitude[:, self.quadrangles] @ log_amplitude.new_tensor(AMPLITUDE_SIGNS)
        return phases, torch.cat([amplitudes, values.real[:, -1:]], 1)


def _build_design_matrix(loops: np.ndarray, signs: tuple[float, ...], width: int) -> np.ndarray:
    """Return the matrix that sums the baselines' phases or log amplitudes around each of `loops`."""
    matrix = np.zeros((len(loops), width))
    np.put_along_axis(matrix, loops, np.array([signs]), 1)
    return matrix


def _select_independent_loops(
    loops: np.ndarray, signs: tuple[float, ...], variance: np.ndarray
) -> np.ndarray:
    loops = loops[(loops >= 0).all(1)]
    if not len(loops):
        return loops
    # Noise far above a radian is equally uninformative, and a wider dynamic range would hide the rank.
    noise = np.sqrt(variance[loops].sum(1)).clip(1e-6, 1e2)
    r, order = scipy.linalg.qr(
        _build_design_matrix(loops, signs, len(variance)).T / noise, mode="r", pivoting=True
    )
    return loops[np.sort(order[: (abs(r.diagonal()) > 1e-5).sum()])]  # type: ignore[no-any-return]


def wrap_angle(angle: Tensor) -> Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class ClosureLikelihood(Likelihood):
    """Gaussian in the wrapped closure phases, the log closure amplitudes and the flux.

    Closures that share a baseline are correlated. With their full covariance, the choice of the
    non-redundant set makes no difference.
    """

    def __init__(self, closures: Closures, table: Visibilities, flux: float) -> None:
        self.closures = closures
        device = closures.triangles.device
        output = closures.compute_output(torch.as_tensor(np.append(table.value, flux), device=device)[None])
        self.data = output[0]
        self.phases, self.amplitudes_and_flux = closures.extract_quantities(view_as_real_rows(output))
        noise = np.append(table.sigma / np.abs(table.value), RELATIVE_FLUX_STD * flux)
        variance = torch.as_tensor(noise**2, device=device)
        phase = _build_design_matrix(closures.triangles.cpu().numpy(), PHASE_SIGNS, len(variance))
        amplitude = _build_design_matrix(closures.quadrangles.cpu().numpy(), AMPLITUDE_SIGNS, len(table))
        self.whitening_matrices: list[Tensor] = []
        self.whitened_designs: list[Tensor] = []
        self.std: list[Tensor] = []
        for matrix in (phase, scipy.linalg.block_diag(amplitude, 1)):
            design = torch.as_tensor(matrix, device=device)
            covariance = design * variance @ design.T
            identity = torch.eye(len(design), dtype=design.dtype, device=device)
            whitening = torch.linalg.solve_triangular(
                torch.linalg.cholesky(covariance), identity, upper=False
            )
            self.whitening_matrices.append(whitening)
            self.whitened_designs.append(whitening @ design)
            self.std.append(covariance.diagonal().sqrt())

    def compute_errors(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        phases, amplitudes_and_flux = self.closures.extract_quantities(outputs.double())
        return wrap_angle(phases - self.phases), amplitudes_and_flux - self.amplitudes_and_flux

    def compute_residual(self, outputs: Tensor) -> Tensor:
        return torch.cat(
            [e @ w.T for e, w in zip(self.compute_errors(outputs), self.whitening_matrices, strict=True)], 1
        )

    def compute_whitener(self, output: Tensor) -> Tensor:
        end = 2 * len(self.closures.triangles) if self.closures.outputs_closures else len(output)
        pairs = output[:end].double().reshape(-1, 2)
        amplitude_gradient = pairs / (pairs.square().sum(1, keepdim=True) + AMPLITUDE_EPSILON)
        phase_gradient = torch.stack([-amplitude_gradient[:, 1], amplitude_gradient[:, 0]], 1)
        if self.closures.outputs_closures:
            return torch.block_diag(  # type: ignore[no-any-return]
                (self.whitening_matrices[0][..., None] * phase_gradient).flatten(1),
                self.whitening_matrices[1],
            )
        amplitude_gradient[-1, 0], amplitude_gradient[-1, 1] = 1, 0  # The flux is used untransformed.
        phase, amplitudes_and_flux = self.whitened_designs
        return torch.cat(
            [phase[..., None] * phase_gradient, amplitudes_and_flux[..., None] * amplitude_gradient]
        ).flatten(1)

    def compute_scores(self, outputs: Tensor) -> dict[str, float]:
        """Return the conventional reduced χ² values, which ignore correlations, averaged over `outputs`."""
        phase, amplitudes_and_flux = self.compute_errors(outputs)
        terms = {
            "chi2_closure_phase": 2 * (1 - phase.cos()) / self.std[0] ** 2,
            "chi2_log_closure_amplitude": (amplitudes_and_flux / self.std[1])[:, :-1] ** 2,
        }
        return {name: float(values.nanmean()) for name, values in terms.items() if values.isfinite().any()}
