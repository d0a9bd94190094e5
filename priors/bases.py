"""Orthonormal bases for priors whose elements do not lie on a grid."""

import torch
from torch import Tensor

from zoapmc.numerics.basis import Basis


class PermutedBasis(Basis):
    """`basis`, applied to the elements permuted by `order`."""

    def __init__(self, basis: Basis, order: Tensor) -> None:
        self.basis, self.order, self.inverse_order, self.size = basis, order, order.argsort(), basis.size

    def analyze(self, x: Tensor) -> Tensor:
        return self.basis.analyze(x[:, self.order])

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self.basis.synthesize(coefficients)[:, self.inverse_order]


class CompletedBasis(Basis):
    """The orthonormal `rows`, up to sign, followed by a basis of their orthogonal complement."""

    def __init__(self, rows: Tensor) -> None:
        self.reflections, self.size = torch.geqrf(rows.T), rows.shape[1]

    def analyze(self, x: Tensor) -> Tensor:
        return torch.ormqr(*self.reflections, x.double().T, transpose=True).T.to(x.dtype)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return torch.ormqr(*self.reflections, coefficients.double().T).T.to(coefficients.dtype)


class HaarBasis(Basis):
    """Haar wavelets for any `size`. The first `coarse_count` coefficients are the scaling coefficients."""

    def __init__(self, size: int, max_coarse_count: int, device: torch.device) -> None:
        self.size = size
        self.levels: list[tuple[Tensor, Tensor]] = []
        counts = torch.ones(size, dtype=torch.float64, device=device)
        while len(counts) > max_coarse_count:
            left, right, unpaired = _split_pairs(counts)
            self.levels.append(((left / (left + right)).sqrt(), (right / (left + right)).sqrt()))
            counts = torch.cat([left + right, unpaired])
        self.coarse_count = len(counts)

    def analyze(self, x: Tensor) -> Tensor:
        details = []
        for cos, sin in self.levels:
            left, right, unpaired = _split_pairs(x)
            details.append((cos * right - sin * left).to(x.dtype))
            x = torch.cat([(cos * left + sin * right).to(x.dtype), unpaired], 1)
        return torch.cat([x, *reversed(details)], 1)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        sizes = [self.coarse_count, *(len(cos) for cos, _ in reversed(self.levels))]
        x, *details = torch.split(coefficients, sizes, 1)
        for (cos, sin), detail in zip(reversed(self.levels), details, strict=True):
            sums, unpaired = x[:, : len(cos)], x[:, len(cos) :]
            pairs = torch.stack([cos * sums - sin * detail, sin * sums + cos * detail], 2)
            x = torch.cat([pairs.flatten(1).to(x.dtype), unpaired], 1)
        return x


def _split_pairs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the left and right entries of each pair along the last axis of `x`, and any unpaired entry."""
    even = x.shape[-1] // 2 * 2
    return x[..., :even:2], x[..., 1:even:2], x[..., even:]


class ComposedBasis(Basis):
    """The composition of two bases: `second` transforms the coefficients of `first`."""

    def __init__(self, first: Basis, second: Basis) -> None:
        self.first, self.second, self.size = first, second, first.size

    def analyze(self, x: Tensor) -> Tensor:
        return self.second.analyze(self.first.analyze(x))

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self.first.synthesize(self.second.synthesize(coefficients))
