"""The likelihood interface: a known function of the simulator's output vector."""

from abc import ABC, abstractmethod

from torch import Tensor


class Likelihood(ABC):
    """Outputs are real (n, m) batches: the observed entries in row-major order, complex ones as pairs.

    Near an output `a`, the misfit is taken as ½|r + W(output − a)|² plus a constant, with r the
    residual and W the whitener at `a`. So Wᵀr is the misfit's gradient and WᵀW its curvature.
    """

    is_quadratic: bool = False
    """Whether that quadratic model is exact, with the same W everywhere."""

    @property
    def is_least_squares(self) -> bool:
        """Whether the misfit is ½|r|² with a known noise level, as an ensemble smoother assumes."""
        return self.is_quadratic

    @abstractmethod
    def compute_residual(self, outputs: Tensor) -> Tensor:
        """Return the whitened residual, of shape (n, m′): about standard normal if `outputs` fit the data."""

    @abstractmethod
    def compute_whitener(self, output: Tensor) -> Tensor:
        """Return W at one `output` of shape (m,): its diagonal (m,), or a matrix (m′, m)."""

    def compute_misfit(self, outputs: Tensor) -> Tensor:
        """Return −log p(data | output) up to a constant, of shape (n,)."""
        return 0.5 * self.compute_residual(outputs).square().sum(1)

    def compute_misfit_difference(self, outputs: Tensor, base: Tensor) -> Tensor:
        """Return misfit(`outputs`) − misfit(`base`), avoiding cancellation. `base` has shape (1, m)."""
        return self.compute_misfit(outputs.double()) - self.compute_misfit(base.double())

    def compute_standardized_residuals(self, outputs: Tensor) -> Tensor:
        """Return the residuals of `outputs` in noise standard deviations, for χ² and for figures."""
        return self.compute_residual(outputs)

    def compute_chi2(self, outputs: Tensor) -> Tensor:
        """Return the reduced χ², of shape (n,): near 1 for a fit to the noise level."""
        return self.compute_standardized_residuals(outputs).square().mean(1)
