"""Errors that are correlated between observations: `measurement.covariance`.

Outputs and data alike are multiplied by the inverse of the covariance's Cholesky factor. Their errors are
then independent and standard normal, so no sampler needs to know of the correlation.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, detect_format

SYMMETRY_TOLERANCE = 1e-4
"""The asymmetry allowed in a correlation matrix, which may have been saved with few digits."""
MIN_CONDITIONAL_STD_FRACTION = 1e-6
"""The minimum ratio of an error's conditional std to its marginal std. A smaller one is rounding error."""


@dataclass(frozen=True)
class CorrelatedErrors:
    """Whitening and sampling of correlated errors, for rows of shape (n, m).

    Real and imaginary parts each have the covariance, and are independent.
    """

    cholesky_factor: Tensor
    """The lower Cholesky factor."""

    def whiten(self, rows: Tensor) -> Tensor:
        if rows.is_complex():
            return torch.complex(self.whiten(rows.real), self.whiten(rows.imag))
        solved: Tensor = torch.linalg.solve_triangular(
            self.cholesky_factor.T, rows.double(), upper=True, left=False
        )
        return solved.to(rows.dtype).contiguous()

    def draw(self, is_complex: bool, rng: torch.Generator) -> Tensor:
        white_noise = torch.randn(
            2,
            len(self.cholesky_factor),
            generator=rng,
            dtype=self.cholesky_factor.dtype,
            device=self.cholesky_factor.device,
        )
        real, imaginary = white_noise @ self.cholesky_factor.T
        return torch.complex(real, imaginary) if is_complex else real


@dataclass(frozen=True)
class Covariance:
    matrix: np.ndarray
    """The covariance of the observed entries."""
    observed: np.ndarray
    """The flat mask of the observed entries."""

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of every entry, with NaN for unobserved ones."""
        std = np.full(len(self.observed), np.nan)
        std[self.observed] = np.sqrt(self.matrix.diagonal())
        return std

    def select_errors(self, selection_mask: np.ndarray, device: torch.device) -> CorrelatedErrors:
        """Return the errors of the entries in `selection_mask`; raise `JobError` unless positive definite."""
        is_selected = selection_mask[self.observed]
        matrix = torch.as_tensor(self.matrix[np.ix_(is_selected, is_selected)], device=device)
        cholesky_factor, failed_order = torch.linalg.cholesky_ex(matrix)
        conditional_std_fraction = cholesky_factor.diagonal() / matrix.diagonal().sqrt()
        if failed_order or conditional_std_fraction.min() < MIN_CONDITIONAL_STD_FRACTION:
            entry = np.flatnonzero(selection_mask)[
                int(failed_order - 1 if failed_order else conditional_std_fraction.argmin())
            ]
            raise JobError(
                f"measurement.covariance is not positive definite: the entries before entry {entry + 1} "
                "leave it no error variance. Save it with more digits, or add a variance to its diagonal."
            )
        return CorrelatedErrors(cholesky_factor)


def read_covariance(source: ArrayFile, observed: np.ndarray) -> Covariance:
    """Read and validate the covariance in `source`.

    The file has a row and a column for each entry of the flat measurement, or for each `observed` one.
    """
    is_table = detect_format(source) in ("text", "excel")
    matrix = (source.model_copy(update={"skip_blanks": True}) if is_table else source).read()
    size, observed_count = len(observed), int(observed.sum())
    if np.iscomplexobj(matrix):
        raise JobError("measurement.covariance should be real: it is that of each real component")
    if np.atleast_2d(matrix).shape not in ((size, size), (observed_count, observed_count)):
        alternative = f", or {observed_count} × {observed_count} for those observed" * (observed_count < size)
        raise JobError(
            f"measurement.covariance has the shape {matrix.shape}, but should be {size} × {size} for the "
            f"measurement's entries{alternative}"
        )
    matrix = np.atleast_2d(matrix).astype(np.float64)
    matrix = matrix if len(matrix) == observed_count else matrix[np.ix_(observed, observed)]
    entries, variances = 1 + np.flatnonzero(observed), matrix.diagonal()
    if (is_invalid := ~np.isfinite(matrix).all(1) | ~(variances > 0)).any():
        raise JobError(
            "measurement.covariance should be finite and have a positive diagonal, unlike its row for "
            f"entry {entries[is_invalid.argmax()]}"
        )
    asymmetry = np.abs(matrix - matrix.T) / np.sqrt(variances) / np.sqrt(variances)[:, None]
    if asymmetry.max() > SYMMETRY_TOLERANCE:
        first, second = entries[list(divmod(int(asymmetry.argmax()), observed_count))]
        raise JobError(f"measurement.covariance is not symmetric: see the entries {first} and {second}")
    return Covariance((matrix + matrix.T) / 2, observed)
