"""The interfaces of a chain's stages and of its residual model. Implementations are `stored` classes."""

from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from zoapmc.models.training_data import TrainingData
from zoapmc.operators.autograd import RowwiseJacobian
from zoapmc.operators.linear_operator import LinearOperator


class Stage(ABC):
    """A function from rows to rows, in single or double precision, that autograd can differentiate twice."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def apply(self, inputs: Tensor) -> Tensor: ...

    def linearize(self, inputs: Tensor) -> tuple[Tensor, LinearOperator]:
        """Return the outputs, and a Jacobian whose products take one row for each row of `inputs`."""
        jacobian = RowwiseJacobian(self.apply, inputs)
        return jacobian.output.detach(), jacobian

    def get_parameters(self) -> tuple[Tensor, ...]:
        """Return the tensors that the joint fit of a chain refines. `apply` is differentiable in them."""
        return ()

    def replace_parameters(self, parameters: tuple[Tensor, ...]) -> Self:
        return self


class Residual(Stage):
    """A function of the chain's input that is added to the chain's output."""

    @classmethod
    @abstractmethod
    def fit(
        cls, data: TrainingData, chain_outputs: Tensor, previous: Self | None, rng: torch.Generator
    ) -> Self | None:
        """Fit `data.targets - chain_outputs`, starting from `previous`. None if the data are unsuitable."""

    def get_roughness_scale(self) -> Tensor | None:
        """Return each output's relative linearisation error, if the Jacobian is rough."""
        return None
