"""Likelihoods of quantized data: values rounded to a step, and binary values."""

import math

import torch
from torch import Tensor

from zoapmc.problem.noise import IndependentNoise

MIN_NOISE_STEP_FRACTION = 0.05
"""The minimum noise std before rounding, in steps. It smooths a bin's edges, and widens it by 1.5%."""
MIN_PROBABILITY = 1e-3
"""Within this distance of 0 or 1, a bit's misfit is extended quadratically, to stay finite."""
BIT_VARIANCE_OFFSET = 0.01
"""The variance that χ² adds to every bit, so that it is defined for outputs of exactly 0 or 1."""


class QuantizedGaussian(IndependentNoise):
    """The likelihood of an output plus Gaussian `noise`, which may be zero, rounded to `step`.

    `std` is the total error of noise and rounding.
    """

    def __init__(self, data: Tensor, noise: Tensor, step: float) -> None:
        self.noise, self.step = noise, step
        self.smoothing_std = noise.clamp(min=MIN_NOISE_STEP_FRACTION * step)
        super().__init__(data, (self.smoothing_std.square() + step**2 / 12).sqrt())

    def _compute_bin_edges(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the bin's near and far edges in units of `smoothing_std`, and the log mass between them.

        The bin is reflected into the lower tail, which preserves precision.
        """
        distance = (outputs - self.data).abs()
        near, far = (
            (self.step / 2 - distance) / self.smoothing_std,
            (-self.step / 2 - distance) / self.smoothing_std,
        )
        log_cdf_near, log_cdf_far = torch.special.log_ndtr(near), torch.special.log_ndtr(far)
        return near, far, log_cdf_near + (-(log_cdf_far - log_cdf_near).clamp(max=-1e-300).expm1()).log()

    def compute_elementwise_misfit(self, outputs: Tensor) -> Tensor:
        return self._compute_bin_edges(self.data)[2] - self._compute_bin_edges(outputs)[2]

    def _compute_gradient(self, outputs: Tensor) -> Tensor:
        near, far, log_mass = self._compute_bin_edges(outputs)
        # The density at the near edge over the mass below it, in a form that is stable far outside the bin.
        hazard: Tensor = math.sqrt(2 / math.pi) / torch.special.erfcx(-near.clamp(max=30) / math.sqrt(2))
        mass_fraction = (log_mass - torch.special.log_ndtr(near)).exp()
        difference = -(self.step / self.smoothing_std * (near + far) / 2).expm1()
        gradient: Tensor = hazard * difference / mass_fraction / self.smoothing_std
        return gradient.copysign(outputs - self.data)

    def compute_whitener(self, output: Tensor) -> Tensor:
        """Return W such that, outside the bin, a Newton step reaches its centre.

        Inside the bin, the curvature is that of `std`.
        """
        error = output - self.data
        secant = self._compute_gradient(output) / error.where(error != 0, 1)
        return secant.maximum(self.std**-2).sqrt()

    def compute_residual(self, outputs: Tensor) -> Tensor:
        return self._compute_gradient(outputs) / self.compute_whitener(outputs)

    def compute_standardized_residuals(self, outputs: Tensor) -> Tensor:
        return self.standardize(outputs)

    def add_noise(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        noisy = torch.normal(outputs, self.noise.expand_as(outputs), generator=rng)
        return (noisy / self.step).round() * self.step


class Bernoulli(IndependentNoise):
    """The output is the probability that the datum is 1."""

    def __init__(self, data: Tensor) -> None:
        super().__init__(data, torch.ones_like(data))

    def compute_residual(self, outputs: Tensor) -> Tensor:
        return (outputs - self.data) * self.compute_whitener(outputs)

    def compute_whitener(self, output: Tensor) -> Tensor:
        return _compute_variance(output, MIN_PROBABILITY).rsqrt()

    def compute_elementwise_misfit(self, outputs: Tensor) -> Tensor:
        error_probability = (1 - 2 * self.data) * (outputs - self.data)
        clamped = error_probability.clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        quadratic_extension = (error_probability.square() - clamped.square()) / (
            2 * MIN_PROBABILITY * (1 - MIN_PROBABILITY)
        )
        return quadratic_extension - (-clamped).log1p()

    def compute_chi2(self, outputs: Tensor) -> Tensor:
        """Return the squared error over its expectation. The rarest bit would dominate Pearson's χ²."""
        errors = (outputs - self.data).square() + BIT_VARIANCE_OFFSET
        return errors.sum(1) / (_compute_variance(outputs) + BIT_VARIANCE_OFFSET).sum(1)

    def compute_degrees_of_freedom(self, output: Tensor) -> float:
        """Return the degrees of freedom of a reduced χ² with the variance of `compute_chi2` at `output`."""
        variance = _compute_variance(output, MIN_PROBABILITY)
        squared_error_variance = (variance * (1 - 4 * variance)).clamp(min=MIN_PROBABILITY).sum()
        return float(2 * (variance + BIT_VARIANCE_OFFSET).sum().square() / squared_error_variance)

    def add_noise(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        return torch.bernoulli(outputs.clamp(0, 1), generator=rng)


def _compute_variance(probabilities: Tensor, margin: float = 0.0) -> Tensor:
    clamped = probabilities.clamp(margin, 1 - margin)
    return clamped * (1 - clamped)
