"""The likelihood of data of which some are inequalities: an upper limit, a lower limit, or a range."""

import torch
from torch import Tensor

from zoapmc.problem.noise import IndependentNoise


class InequalityGaussian(IndependentNoise):
    """Gaussian noise, except that an output strictly between `lower` and `upper` has no misfit.

    An entry whose limits are equal is an ordinary observation. Outside its limits, an output's residual is
    taken from its datum, as in PESTPP-IES, so the misfit is continuous if the datum is the limit.
    """

    def __init__(self, data: Tensor, std: Tensor, lower: Tensor, upper: Tensor) -> None:
        super().__init__(data, std)
        self.lower, self.upper = lower, upper

    @property
    def is_least_squares(self) -> bool:
        return True

    def _compute_margin(self, outputs: Tensor) -> Tensor:
        """Return the distance from each output to its nearest limit, or 0 if it is outside its limits."""
        return (outputs - self.lower).minimum(self.upper - outputs).clamp(min=0)

    def compute_residual(self, outputs: Tensor) -> Tensor:
        return self.standardize(outputs).masked_fill(self._compute_margin(outputs) > 0, 0)

    def compute_whitener(self, output: Tensor) -> Tensor:
        """Return 1/`std` outside the limits. Inside, only a change as large as the margin has an effect."""
        return (self.std.square() + self._compute_margin(output).square()).rsqrt()

    def count_data_entries(self, outputs: Tensor) -> Tensor:
        """Return the number of entries outside their limits, so that satisfied ones do not dilute χ²."""
        return (self._compute_margin(outputs) == 0).sum(-1).clamp(min=1)

    def add_noise(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        return torch.normal(outputs, self.std.expand_as(outputs), generator=rng)
