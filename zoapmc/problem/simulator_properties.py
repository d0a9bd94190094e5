"""What a few queries show about a simulator: linearity, determinism, precision and step sizes."""

import math
from dataclasses import replace
from typing import Self

from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.problem.likelihood import Likelihood

ACCURATE_DIFFERENCE_ERROR = 0.015
"""The relative error below which a finite difference needs no smaller step."""
NEGLIGIBLE_ERROR = 0.03
"""An error, in noise units, that does not change a posterior visibly."""


@stored
class SimulatorProperties:
    step_size: float
    """The largest change of any latent element in a finite difference."""
    difference_error: float
    """The relative error of a finite difference with `step_size`."""
    relative_noise_std: float
    """The simulator's noise or rounding error, over the measurement's noise."""
    inverse_noise_std: Tensor
    """Scales each output so that the measurement's noise is about 1."""
    is_linear: bool
    is_deterministic: bool
    in_training_range: bool = False
    """Whether probes must stay inside the prior's training range."""
    is_central: bool = False
    """Whether differences are central, at two queries each."""
    random_step_size: float | None = None
    """The step for random directions, if not `step_size`. They change any one output less."""
    finest_step_size: float | None = None
    """The step that gives the most accurate derivatives, if it is below `step_size`."""

    @property
    def basis_step_size(self) -> float:
        """The step along basis vectors."""
        return self.finest_step_size or self.step_size

    @property
    def derivative_noise_std(self) -> float:
        """The error that the simulator's noise gives a derivative along a direction whose peak is 1."""
        return self.relative_noise_std / self.step_size * math.sqrt(0.5 if self.is_central else 2)

    @property
    def nonlinearity(self) -> float:
        """From 0 to 1, the relative size of third derivatives across the prior, judged by the second ones."""
        return min(1.0, 2 * self.difference_error / self.step_size) ** 3

    @property
    def is_quantized(self) -> bool:
        """Whether the output changes in steps, so that a small response is lost."""
        is_imprecise = self.difference_error > ACCURATE_DIFFERENCE_ERROR
        return self.is_deterministic and (is_imprecise or self.relative_noise_std > NEGLIGIBLE_ERROR)

    @property
    def is_noisy_linear(self) -> bool:
        """Whether a linear simulator adds enough noise to show in its Jacobian."""
        return self.is_linear and not self.is_deterministic and self.relative_noise_std > NEGLIGIBLE_ERROR

    def compute_expected_chi2(self, likelihood: Likelihood) -> float:
        """Return the reduced χ² of a perfect fit. The simulator's noise adds to it if the noise is fixed."""
        return 1 + self.relative_noise_std**2 * likelihood.is_quadratic

    def rescale(self, inverse_noise_std: Tensor) -> Self:
        """Return the properties for another measurement through the same simulator."""
        ratio = float((inverse_noise_std / self.inverse_noise_std).nanmedian())
        return replace(
            self, inverse_noise_std=inverse_noise_std, relative_noise_std=self.relative_noise_std * ratio
        )

    def describe(self) -> dict[str, str]:
        """Return the lines that `zoapmc check` prints."""
        precision = f"its own error is {self.relative_noise_std:.2g} of the measurement's noise"
        if self.is_quantized:
            precision = (
                f"{precision}, and " * (self.relative_noise_std > 0) + "its output moves in steps. "
                "If it has a solver, tighten the tolerance; if it rounds, keep more digits"
            )
        step = f"{self.basis_step_size:.2g} of the prior's standard deviation"
        return {
            "repeatable": "yes" if self.is_deterministic else "no: it has noise of its own",
            "precision": precision,
            "linear": "yes" if self.is_linear else "no",
            "probe size": f"{step}, for a relative derivative error of {self.difference_error:.1g}",
        }
