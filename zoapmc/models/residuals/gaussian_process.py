"""A Gaussian process with a rational quadratic kernel that all outputs share."""

from typing import Any, Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Residual
from zoapmc.models.training_data import TrainingData

MAX_POINT_COUNT = 1000
TUNING_POINT_COUNT = 400
TUNING_COMPONENT_COUNT = 24
"""The principal components of the outputs on which the hyperparameters are tuned."""
RELATIVE_NOISE = 0.003
"""A query is matched to this fraction of its distance from the data, so far ones do not distort the fit."""
RELATIVE_MISFIT_NOISE = 0.02


@stored
class GaussianProcessResidual(Residual):
    mean_coefficients: Tensor
    """Of shape (1 + d, m): the intercept and the slopes of the mean function."""
    points: Tensor
    """The training inputs, divided by the length scales."""
    weights: Tensor
    hyperparameters: Tensor
    """The logarithms of a length scale for each input, of the amplitude and of the noise."""

    @property
    def name(self) -> str:
        return "gaussian process"

    @classmethod
    def fit(
        cls, data: TrainingData, chain_outputs: Tensor, previous: Self | None, rng: torch.Generator
    ) -> Self | None:
        count, size = data.inputs.shape
        if not size + 4 <= count <= MAX_POINT_COUNT:
            return None
        inputs, mean_coefficients = data.inputs, _fit_mean_function(data)
        residuals = data.targets - chain_outputs - _apply_mean_function(mean_coefficients, inputs)
        noise = RELATIVE_NOISE * data.residual_norms
        if data.is_misfit:
            noise = (
                RELATIVE_MISFIT_NOISE * data.residual_norms * (data.residual_norms / (2 * size + 10)).square()
            )

        amplitude = residuals.square().mean().sqrt()[None] + 1e-6
        initial = torch.cat([inputs.new_full((size,), size**0.5), amplitude, amplitude / 100]).log()
        rows = torch.randperm(count, generator=rng, device=rng.device)[:TUNING_POINT_COUNT]
        hyperparameters = _tune_hyperparameters(
            previous.hyperparameters if previous else initial,
            inputs[rows],
            residuals[rows],
            noise[rows],
            10 if previous else 25,
        )
        factor, has_failed = torch.linalg.cholesky_ex(_build_gram(inputs, noise, hyperparameters))
        if has_failed:
            return None
        weights = torch.cholesky_solve(residuals, factor)
        return cls(mean_coefficients, inputs * (-hyperparameters[:-2]).exp(), weights, hyperparameters)

    def apply(self, inputs: Tensor) -> Tensor:
        scaled = inputs * (-self.hyperparameters[:-2]).exp()
        expansion: Tensor = _KernelExpansion.apply(scaled, self.points, self.weights)  # type: ignore[no-untyped-call]
        return expansion + _apply_mean_function(self.mean_coefficients, inputs)


def _fit_mean_function(data: TrainingData) -> Tensor:
    """Zero if the chain has a trend. Otherwise a misfit's maximum, or a weighted linear fit."""
    design = torch.nn.functional.pad(data.inputs, (1, 0), value=1.0)
    coefficients = design.new_zeros(design.shape[1], data.targets.shape[1])
    if data.is_misfit:
        coefficients[0] = data.targets.amax(0)
    if data.is_misfit or data.mode_linearizations:
        return coefficients
    squares = data.targets.square().mean(1, keepdim=True)
    weights = (squares + squares.quantile(0.3) + 1e-24).rsqrt()
    return torch.linalg.pinv(design * weights) @ (data.targets * weights)  # type: ignore[no-any-return]


def _apply_mean_function(coefficients: Tensor, inputs: Tensor) -> Tensor:
    return torch.addmm(coefficients[0], inputs, coefficients[1:])


def _compute_kernel_base(a: Tensor, b: Tensor) -> Tensor:
    """Return 1 + |a − b|²/8, whose power −4 is the kernel."""
    a, b = a - b[-1], b - b[-1]
    return torch.addmm(1 + a.square().sum(1, keepdim=True) / 8 + b.square().sum(1) / 8, a, b.T, alpha=-0.25)


class _KernelExpansion(torch.autograd.Function):
    """The kernel times the weights, with a third of the passes over memory that autograd would make."""

    @staticmethod
    def forward(context: Any, x: Tensor, points: Tensor, weights: Tensor) -> Tensor:
        inverse = _compute_kernel_base(x, points).reciprocal_()
        kernel = inverse.square().square_()
        context.save_for_backward(x, points, weights, inverse.mul_(kernel))
        return kernel @ weights

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, points, weights, derivatives = context.saved_tensors
        products = (gradient @ weights.T).mul_(derivatives)
        return products @ points - x * products.sum(1, keepdim=True), None, None


def _build_gram(points: Tensor, noise: Tensor, hyperparameters: Tensor) -> Tensor:
    """Return the covariance matrix in units of the squared amplitude."""
    points = points * (-hyperparameters[:-2]).exp()
    nugget = ((2 * hyperparameters[-1]).exp() + noise.square()) * (-2 * hyperparameters[-2]).exp() + 1e-11
    return _compute_kernel_base(points, points).clamp(min=1).reciprocal().square().square() + nugget.diag()


def _tune_hyperparameters(
    initial: Tensor, points: Tensor, residuals: Tensor, noise: Tensor, step_count: int
) -> Tensor:
    """Maximise the marginal likelihood by Rprop (Riedmiller and Braun 1993), which is scale invariant."""
    left, values, _ = torch.linalg.svd(residuals, full_matrices=False)
    components = (left * values)[:, :TUNING_COMPONENT_COUNT] / residuals.shape[1] ** 0.5
    parameters, steps, previous = initial.clone(), torch.full_like(initial, 0.3), torch.zeros_like(initial)
    for _ in range(step_count):
        with torch.enable_grad():
            gram = _build_gram(points, noise, parameters.requires_grad_()) * (2 * parameters[-2]).exp()
        factor, has_failed = torch.linalg.cholesky_ex(gram.detach())
        if has_failed:
            return initial
        solution = torch.cholesky_solve(components, factor)
        gradient = torch.autograd.grad(
            gram, parameters, torch.cholesky_inverse(factor) - solution @ solution.T
        )[0]
        steps = (steps * torch.where(gradient * previous < 0, 0.5, 1.2)).clamp(max=0.7)
        parameters, previous = parameters.detach() - steps * gradient.sign(), gradient
        parameters[:-2].clamp_(-4, 5)
        parameters[-2:].clamp_(min=-25)
    return parameters
