"""A linear operator that depends on a few parameters, such as a blur of unknown width."""

import torch
from torch import Tensor

from zoapmc.formats.state import stored, transient_field
from zoapmc.models.stage import Stage
from zoapmc.operators.linear_operator import LinearOperator
from zoapmc.problem.unknown import Unknown

PARAMETER_HALF_WIDTH = 3.5
"""The interpolation nodes span this many prior standard deviations in each direction."""


@stored
class ParametricLinearStage(Stage):
    """Affine in the latent's other elements, and a Lagrange polynomial in the parameters' features."""

    is_parameter: Tensor
    """For each element of the latent."""
    center: Tensor
    nodes: Tensor
    """Each parameter's interpolation nodes, as features, of shape (nodes, parameters)."""
    affine_maps: tuple[tuple[Tensor, LinearOperator], ...]
    """The output at `center` and the operator, for each combination of nodes."""
    unknown: Unknown = transient_field()

    name = "parametric linear"

    def apply(self, inputs: Tensor) -> Tensor:
        parameters = self.unknown.compute_features(inputs.double())[:, self.is_parameter]
        weights = _compute_lagrange_weights(self.nodes, parameters).to(inputs.dtype)
        steps = (inputs - self.center.to(inputs.dtype))[:, ~self.is_parameter]
        outputs = weights @ torch.stack([output for output, _ in self.affine_maps]).to(inputs.dtype)
        for weight, (_, operator) in zip(weights.T, self.affine_maps, strict=True):
            outputs = outputs + weight[:, None] * operator(steps)
        return outputs


def _compute_lagrange_weights(nodes: Tensor, parameters: Tensor) -> Tensor:
    """Return weights of shape (n, combinations), for `parameters` of shape (n, parameters)."""
    weights = parameters.new_ones(len(parameters), 1)
    is_diagonal = torch.eye(len(nodes), device=nodes.device).bool()
    for points, value in zip(nodes.T, parameters.clamp(nodes.amin(0), nodes.amax(0)).T, strict=True):
        ratios = (value[:, None, None] - points) / (points[:, None] - points).masked_fill(is_diagonal, 1)
        weights = (weights[:, :, None] * ratios.masked_fill(is_diagonal, 1).prod(2)[:, None]).flatten(1)
    return weights
