"""A part with integer values: `integer: true`."""

import math

import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.prior import Prior
from zoapmc.problem.unknown import TRANSFORMS, Part, PartSpec

INTEGER_TOLERANCE = 1e-6
"""A limit within this distance of an integer, as after a transform, includes that integer."""


class IntegerPart(Part):
    """A part with a continuous latent: each integer has the prior mass of the interval that rounds to it.

    Bounds, and a uniform prior's endpoints, move to 0.5 beyond the outermost integers within them, so that
    those have their full mass.
    """

    def __init__(self, name: str, spec: PartSpec, prior: Prior, device: torch.device) -> None:
        forward, inverse = TRANSFORMS[spec.transform]
        low, high = spec.bounds or (-math.inf, math.inf)
        bounds = _round_inward(prior.mean.new_tensor([max(low, 1) if spec.transform else low, high]))
        self._limits = torch.stack([bound.expand_as(prior.mean) for bound in bounds])
        self._scale, self._shift = torch.ones_like(prior.mean), torch.zeros_like(prior.mean)
        if spec.prior and spec.prior.uses_unknown_bounds:
            endpoints = prior.decode(torch.stack([prior.mean - math.inf, prior.mean + math.inf]))
            first, last = _round_inward(inverse(endpoints))
            first = first.clamp(min=1) if spec.transform else first
            self._scale = (forward(last + 0.5) - forward(first - 0.5)) / (endpoints[1] - endpoints[0])
            self._shift = forward(first - 0.5) - self._scale * endpoints[0]
            self._limits = torch.stack([first.clamp(min=bounds[0]), last.clamp(max=bounds[1])])
        if bool((self._limits[0] > self._limits[1]).any()):
            raise JobError(f"The prior and the bounds of '{name}' allow no integer")
        widened = (float(bounds[0]) - 0.5, float(bounds[1]) + 0.5)
        super().__init__(name, spec.model_copy(update={"bounds": widened}), prior, device)

    def _encode(self, value: Tensor) -> Tensor:
        return super()._encode((value - self._shift) / self._scale)

    def _decode(self, latent: Tensor) -> Tensor:
        return super()._decode(latent) * self._scale.to(latent.dtype) + self._shift.to(latent.dtype)

    def _round_to_limits(self, value: Tensor) -> Tensor:
        return value.round().clamp(*self._limits.to(value.dtype))

    def _compute_feature(self, latent: Tensor) -> Tensor:
        """Return the rounded value that the simulator receives, with a straight-through gradient."""
        (forward, inverse), unrounded = TRANSFORMS[self.spec.transform], self._decode(latent)
        return unrounded + (forward(self._round_to_limits(inverse(unrounded))) - unrounded).detach()

    def to_physical(self, latent: Tensor) -> Tensor:
        return self._round_to_limits(super().to_physical(latent)).long()


def _round_inward(limits: Tensor) -> Tensor:
    """Return the smallest and the largest integer within `limits`."""
    return torch.stack([(limits[0] - INTEGER_TOLERANCE).ceil(), (limits[1] + INTEGER_TOLERANCE).floor()])
