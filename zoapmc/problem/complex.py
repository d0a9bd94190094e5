"""A part of the unknown whose values are complex."""

import torch
from torch import Tensor

from zoapmc.problem.unknown import Part
from zoapmc.spec import Shape


class ComplexPart(Part):
    """A complex part. Its latent, prior and `shape` have a leading axis of two: real and imaginary."""

    @property
    def shape(self) -> Shape:
        return (2, *self.value_shape)

    @property
    def data_range(self) -> float | None:
        """The largest magnitude."""
        value_range = self.spec.range or (self.prior.value_range if self.prior else None)
        return max(map(abs, value_range)) if value_range else None

    def to_physical(self, latent: Tensor) -> Tensor:
        return torch.complex(*super().to_physical(latent).unbind(1))
