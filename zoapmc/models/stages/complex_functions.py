"""Functions of complex values, which rows hold as neighbouring (real, imaginary) pairs."""

import math

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stage import Stage

LOGARITHM_OFFSET = 1e-12
"""Keeps the logarithm of zero finite."""


@stored
class ModulusStage(Stage):
    """√(background + |z|²), or its square. An input with one entry for each output is real."""

    background: Tensor
    is_squared: bool

    @property
    def name(self) -> str:
        return "squared modulus" if self.is_squared else "modulus"

    def apply(self, inputs: Tensor) -> Tensor:
        intensities = self.background.to(inputs.dtype)
        for component in inputs.unflatten(1, (len(self.background), -1)).unbind(2):
            intensities = intensities + component.square()
        return intensities if self.is_squared else intensities.sqrt()


@stored
class LogarithmStage(Stage):
    """Returns (log magnitude, phase) pairs."""

    name = "logarithm"

    def apply(self, inputs: Tensor) -> Tensor:
        values = torch.complex(inputs[:, ::2] + LOGARITHM_OFFSET, inputs[:, 1::2])
        return torch.view_as_real(values.log()).flatten(1)


@stored
class PhaseWrapStage(Stage):
    """Returns each pair's log magnitude minus its phase, which is first wrapped to [−π, π)."""

    name = "phase wrap"

    def apply(self, inputs: Tensor) -> Tensor:
        return inputs[:, ::2] - (inputs[:, 1::2] + math.pi) % (2 * math.pi) + math.pi
