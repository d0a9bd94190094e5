"""Operators that copy or combine a few entries of their input."""

from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.numerics.linalg import sum_by_index
from zoapmc.operators.linear_operator import LinearOperator


@stored
class GatherOperator(LinearOperator):
    """Output i is input `indices[i]`. An index may repeat."""

    indices: Tensor
    input_size: int

    name = "selection"

    def apply(self, inputs: Tensor) -> Tensor:
        return inputs.index_select(1, self.indices)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        return sum_by_index(self.indices, outputs, self.input_size)


@stored
class WeightedSumOperator(LinearOperator):
    """Output i is Σⱼ weights[i, j]·input[indices[i, j]]."""

    indices: Tensor
    weights: Tensor
    input_size: int

    name = "sparse"

    def apply(self, inputs: Tensor) -> Tensor:
        return (inputs[:, self.indices] * self.weights.to(inputs.dtype)).sum(2)

    def apply_adjoint(self, outputs: Tensor) -> Tensor:
        terms = outputs[..., None] * self.weights.to(outputs.dtype)
        return sum_by_index(self.indices.flatten(), terms.flatten(1), self.input_size)
