"""The likelihoods that a job can name: independent noise on each entry, or the misfit itself."""

from abc import abstractmethod

import torch
from torch import Tensor

from zoapmc.problem.likelihood import Likelihood

NOMINAL_RELATIVE_NOISE = 1e-6
"""An unknown noise level, over the data's standard deviation, that scales tolerances before any fit."""
MIN_RATE = 1e-30
"""A smaller expected count is treated as zero. Single precision can hold its inverse."""


class IndependentNoise(Likelihood):
    """Data with independent noise of scale `std`."""

    def __init__(self, data: Tensor, std: Tensor) -> None:
        self.data, self.std = data, std

    def standardize(self, outputs: Tensor) -> Tensor:
        return (outputs - self.data) / self.std

    def compute_elementwise_misfit(self, outputs: Tensor) -> Tensor:
        """Return the misfit of each entry."""
        return self.compute_residual(outputs).square() / 2

    def compute_misfit(self, outputs: Tensor) -> Tensor:
        return self.compute_elementwise_misfit(outputs).sum(1)

    def count_data_entries(self, outputs: Tensor) -> Tensor:
        """Return the number of data entries per row.

        An entry that is exactly zero in both `outputs` and the data is padding, as outside a mask.
        """
        return ((outputs != 0) | (self.data != 0)).sum(-1).clamp(min=1)

    def compute_chi2(self, outputs: Tensor) -> Tensor:
        return self.compute_standardized_residuals(outputs).square().sum(1) / self.count_data_entries(outputs)

    @abstractmethod
    def add_noise(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        """Return `outputs` with this noise applied."""


class Gaussian(IndependentNoise):
    is_quadratic = True

    def compute_residual(self, outputs: Tensor) -> Tensor:
        return self.standardize(outputs)

    def compute_whitener(self, output: Tensor) -> Tensor:
        return 1 / self.std

    def compute_misfit_difference(self, outputs: Tensor, base: Tensor) -> Tensor:
        step = (outputs - base).div_(self.std.to(outputs.dtype))
        midpoint = torch.add(self.compute_residual(base).to(step.dtype), step, alpha=0.5)
        return torch.linalg.vecdot(step, midpoint)  # type: ignore[no-any-return]

    def add_noise(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        return torch.normal(outputs, self.std.expand_as(outputs), generator=rng)


class MarginalizedGaussian(Gaussian):
    """Gaussian noise with one unknown std s, marginalized under the prior 1/s.

    `std` is the resolution of the data in double precision. It is added to s in quadrature, to keep the
    posterior proper when the data can be fitted exactly.
    """

    is_quadratic = False
    compute_misfit_difference = Likelihood.compute_misfit_difference

    def estimate_noise_std(self, outputs: Tensor) -> Tensor:
        """Return the noise std that best fits `outputs`, with a trailing axis that broadcasts to theirs."""
        return self._average((outputs - self.data).square() + self.std.square(), outputs).sqrt()

    def compute_residual(self, outputs: Tensor) -> Tensor:
        return (outputs - self.data) / self.estimate_noise_std(outputs)

    def compute_whitener(self, output: Tensor) -> Tensor:
        """The data themselves say nothing about s, so it then has a nominal value."""
        spread = self._average((self.data - self._average(self.data, self.data)).square(), self.data).sqrt()
        nominal_std = NOMINAL_RELATIVE_NOISE * spread * (output == self.data).all()
        return 1 / self.estimate_noise_std(output).maximum(nominal_std).expand_as(output)

    def compute_misfit(self, outputs: Tensor) -> Tensor:
        return self.count_data_entries(outputs) * self.estimate_noise_std(outputs).squeeze(1).log()

    def _average(self, values: Tensor, outputs: Tensor) -> Tensor:
        """Return the mean of `values` over the entries that share a noise level."""
        return (values.sum(-1) / self.count_data_entries(outputs)).unsqueeze(-1)


class GroupedMarginalizedGaussian(MarginalizedGaussian):
    """Gaussian noise with one unknown std per group. `std` is constant within a group."""

    def __init__(self, data: Tensor, std: Tensor, groups: Tensor) -> None:
        super().__init__(data, std)
        self.groups = groups.unique(return_inverse=True)[1]
        self._group_one_hot = torch.nn.functional.one_hot(self.groups).to(data.dtype)

    def compute_misfit(self, outputs: Tensor) -> Tensor:
        return (self._is_counted(outputs) * self.estimate_noise_std(outputs).log()).sum(1)

    def _is_counted(self, outputs: Tensor) -> Tensor:
        return ((outputs != 0) | (self.data != 0)).to(self.data.dtype)

    def _average(self, values: Tensor, outputs: Tensor) -> Tensor:
        counts = (self._is_counted(outputs) @ self._group_one_hot).clamp(min=1)
        return (values @ self._group_one_hot / counts)[..., self.groups]


class StudentT(IndependentNoise):
    """Heavy-tailed noise: the influence of an outlier decreases with its distance."""

    def __init__(self, data: Tensor, std: Tensor, degrees_of_freedom: float) -> None:
        super().__init__(data, std)
        self.degrees_of_freedom = degrees_of_freedom
        self.fisher_information = (degrees_of_freedom + 1) / (degrees_of_freedom + 3)

    def _compute_weight(self, t: Tensor) -> Tensor:
        return (self.degrees_of_freedom + 1) / (self.degrees_of_freedom + t.square())

    def compute_residual(self, outputs: Tensor) -> Tensor:
        t = self.standardize(outputs)
        return t * (self._compute_weight(t) / self.fisher_information).sqrt()

    def compute_whitener(self, output: Tensor) -> Tensor:
        return (self._compute_weight(self.standardize(output)) * self.fisher_information).sqrt() / self.std

    def compute_elementwise_misfit(self, outputs: Tensor) -> Tensor:
        return (
            (self.degrees_of_freedom + 1)
            / 2
            * (self.standardize(outputs).square() / self.degrees_of_freedom).log1p()
        )

    def compute_chi2(self, outputs: Tensor) -> Tensor:
        return super().compute_chi2(outputs) * self.fisher_information

    def add_noise(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        from scipy.stats import t

        uniform = torch.rand(outputs.shape, generator=rng, dtype=torch.float64, device=outputs.device)
        return outputs + self.std * torch.from_numpy(t.ppf(uniform.cpu(), self.degrees_of_freedom)).to(
            outputs.device
        )


class Poisson(IndependentNoise):
    """The output is the expected count. Below zero, the misfit is extended quadratically, to stay finite."""

    def __init__(self, data: Tensor) -> None:
        super().__init__(data, torch.ones_like(data))
        self.min_variance = (0.01 + 0.02 * data) * data.mean().clamp(1 / len(data), 1)
        """It limits the curvature that optimisers see, and does not change the misfit of a positive rate."""

    def compute_residual(self, outputs: Tensor) -> Tensor:
        return (outputs - self.data) * self.compute_whitener(outputs)

    def compute_whitener(self, output: Tensor) -> Tensor:
        return output.maximum(self.min_variance).rsqrt()

    def compute_elementwise_misfit(self, outputs: Tensor) -> Tensor:
        rate, negative = outputs.clamp(min=MIN_RATE), outputs.clamp(max=0)
        extension = negative * (negative - 2 * self.data) / (2 * self.min_variance)
        return rate - self.data - self.data * (rate / self.data.clamp(min=MIN_RATE)).log() + extension

    def add_noise(self, outputs: Tensor, rng: torch.Generator) -> Tensor:
        return torch.poisson(outputs.clamp(min=0), generator=rng)


class ScalarMisfit(Likelihood):
    """The output is one number: the misfit itself (`sign` 1), or a log-density (`sign` −1)."""

    def __init__(self, sign: int) -> None:
        self.sign = sign

    def compute_misfit(self, outputs: Tensor) -> Tensor:
        return self.sign * outputs[:, 0]

    def compute_residual(self, outputs: Tensor) -> Tensor:
        raise TypeError("a scalar misfit has no residual")

    def compute_whitener(self, output: Tensor) -> Tensor:
        raise TypeError("a scalar misfit has no curvature")
