"""The linear stage of a chain."""

from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Stage
from zoapmc.operators.linear_operator import LinearOperator


@stored
class AffineStage(Stage):
    """x ↦ output + operator·(x − point). `point` and `output` are vectors, or have one row for each chain."""

    operator: LinearOperator
    point: Tensor
    output: Tensor

    @property
    def name(self) -> str:
        return self.operator.name

    def apply(self, inputs: Tensor) -> Tensor:
        return self.output.to(inputs.dtype) + self.operator(inputs - self.point.to(inputs.dtype))

    def linearize(self, inputs: Tensor) -> tuple[Tensor, LinearOperator]:
        return self.apply(inputs), self.operator
