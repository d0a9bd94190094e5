"""A fixed linear operator as a stage."""

from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Stage
from zoapmc.operators.linear_operator import LinearOperator


@stored
class LinearStage(Stage):
    operator: LinearOperator

    @property
    def name(self) -> str:
        return self.operator.name

    def apply(self, inputs: Tensor) -> Tensor:
        return self.operator(inputs)

    def linearize(self, inputs: Tensor) -> tuple[Tensor, LinearOperator]:
        return self.apply(inputs), self.operator
