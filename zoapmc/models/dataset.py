"""The queries that a run has paid for."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.problem.inverse_problem import InverseProblem


@stored
class Linearization:
    """A point, its output, and the dense Jacobian there, of shape (d, m)."""

    point: Tensor
    output: Tensor
    jacobian: Tensor


@stored
class Dataset:
    """Latent points and their true outputs, oldest first. A failed query is a row of NaN."""

    points: Tensor
    outputs: Tensor
    linearizations: tuple[Linearization, ...] = ()
    """Dense Jacobians that were measured at points other than modes."""
    mode_linearizations: tuple[Linearization, ...] = ()
    modes: Tensor | None = None
    """The posterior's modes, where a search has found them."""

    @classmethod
    def create_empty(cls, problem: InverseProblem) -> Self:
        return cls(
            problem.data.new_empty(0, problem.input_size), problem.data.new_empty(0, problem.output_size)
        )

    @property
    def has_succeeded(self) -> Tensor:
        return ~self.outputs[:, 0].isnan()

    def append(self, points: Tensor, outputs: Tensor) -> Self:
        return replace(
            self,
            points=torch.cat([self.points, points.double()]),
            outputs=torch.cat([self.outputs, outputs.double()]),
        )

    def select_rows(self, rows: Tensor | slice | list[int]) -> Self:
        return replace(self, points=self.points[rows], outputs=self.outputs[rows])

    def drop_failures(self) -> Self:
        return self.select_rows(self.has_succeeded)
