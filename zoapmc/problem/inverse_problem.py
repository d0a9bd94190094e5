"""An inverse problem without its simulator: all that designs, models and sampling methods can see."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from zoapmc.numerics.linalg import draw_normal
from zoapmc.prior.joint import JointPrior
from zoapmc.prior.settings import ANALYTIC_SETTINGS, SamplingSettings
from zoapmc.problem.likelihood import Likelihood
from zoapmc.problem.measurement import Measurement
from zoapmc.problem.noise import ScalarMisfit
from zoapmc.problem.unknown import Unknown


@dataclass(frozen=True, eq=False)
class InverseProblem:
    unknown: Unknown
    optional_prior: JointPrior | None
    """None for a `target`, whose prior is flat."""
    measurement: Measurement
    device: torch.device
    max_memory_bytes: float = math.inf
    """The cap on a stored Jacobian or its decomposition."""
    align_samples: Callable[[np.ndarray], np.ndarray] = lambda samples: samples
    """Removes a known symmetry of the simulator from physical samples. It makes no query."""

    @property
    def prior(self) -> JointPrior:
        assert self.optional_prior
        return self.optional_prior

    @property
    def sampling_settings(self) -> SamplingSettings:
        return self.optional_prior.sampling_settings if self.optional_prior else ANALYTIC_SETTINGS

    @property
    def has_prior_density(self) -> bool:
        return not self.optional_prior or self.prior.has_density

    @property
    def likelihood(self) -> Likelihood:
        return self.measurement.fitted.likelihood

    @property
    def data(self) -> Tensor:
        """The fitted entries of the measurement, of shape (m,)."""
        return self.measurement.fitted.data

    @property
    def input_size(self) -> int:
        return self.unknown.size

    @property
    def output_size(self) -> int:
        return len(self.data)

    @property
    def has_residuals(self) -> bool:
        """False if the simulator returns only a misfit or a log-density."""
        return not isinstance(self.likelihood, ScalarMisfit)

    @property
    def negligible_model_error(self) -> float:
        """The mean squared error of a linear model, in noise units, that the samples do not show."""
        return self.max_model_error / 6

    @property
    def max_model_error(self) -> float:
        """The mean squared error, in noise units, up to which a model passes validation."""
        return self.sampling_settings.max_model_error or 0.6 / self.output_size

    def compute_chi2(self, output: Tensor) -> float:
        return float(self.likelihood.compute_chi2(output[None]))

    def compute_inverse_noise_std(self, output: Tensor) -> Tensor:
        """Return diagonal weights that scale the noise of each entry to about 1, near `output`."""
        whitener = self.likelihood.compute_whitener(output)
        weights = whitener if whitener.ndim == 1 else whitener.norm(dim=0)
        return weights.clamp(min=1e-12 * float(weights.max()))

    def project_to_bounds(self, x: Tensor) -> Tensor:
        """Clip or reflect `x` at the bounds, by the prior's boundary rule."""
        return self.unknown.clip(x) if self.sampling_settings.clips_at_bounds else self.unknown.reflect(x)

    def project_to_interior(self, point: Tensor, margin: float, in_training_range: bool = False) -> Tensor:
        """Return the nearest point from which every element can move by `margin` in both directions."""
        for lower, upper in self.get_intervals(in_training_range):
            point = point.clamp(lower + margin, upper - margin)
        return point

    def compute_max_step(self, in_training_range: bool) -> float:
        """Return the largest `margin` for `project_to_interior`, at most one prior standard deviation."""
        widths = (float((upper - lower).min()) for lower, upper in self.get_intervals(in_training_range))
        return min([1.0, *(0.45 * width for width in widths)])

    def get_intervals(self, in_training_range: bool) -> list[tuple[Tensor, Tensor]]:
        """Return the latent's bounds and optionally the prior's training range, where they exist."""
        training_range = self.unknown.training_range if in_training_range else None
        return list(filter(None, (training_range, self.unknown.bounds)))

    def draw_spectral_coefficients(self, count: int, rng: torch.Generator, power: float = 0.5) -> Tensor:
        """Draw Gaussian coefficients in the prior's basis, with standard deviations of variance**power."""
        variance = self.prior.spectrum.variance
        return draw_normal(variance.expand(count, -1), rng) * variance**power
