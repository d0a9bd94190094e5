"""States that have been queried, and first-in-first-out buffers of them."""

from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import renamed_from, stored

BUFFER_CAPACITY = 12_800


@renamed_from("Visited")
@stored
class EvaluatedStates:
    x: Tensor
    """Of (n, sites), in uint8."""
    log_r: Tensor
    """Untempered, in float64: −inf where the density is zero, and NaN where the query failed."""
    log_q: Tensor
    """The network's log ratio when it drew the state, in float64. Zero for states from elsewhere."""
    log_base: Tensor
    """The log density at β = 0: zero, or that of a prior which can be sampled."""

    @classmethod
    def from_log_r(cls, x: Tensor, log_r: Tensor) -> Self:
        return cls(x, log_r, torch.zeros_like(log_r), torch.zeros_like(log_r))

    @property
    def _columns(self) -> tuple[Tensor, ...]:
        return self.x, self.log_r, self.log_q, self.log_base

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "EvaluatedStates":
        return EvaluatedStates(*(column[rows] for column in self._columns))

    def __add__(self, other: "EvaluatedStates") -> "EvaluatedStates":
        return EvaluatedStates(*map(torch.cat, zip(self._columns, other._columns, strict=True)))

    def where(self, condition: Tensor, other: "EvaluatedStates") -> "EvaluatedStates":
        pairs = zip(self._columns, other._columns, strict=True)
        return EvaluatedStates(
            *(old.where(condition.view(-1, *[1] * (old.ndim - 1)), new) for old, new in pairs)
        )

    @property
    def feasible(self) -> "EvaluatedStates":
        return self[self.log_r.isfinite()]

    def compute_tempered_log_r(self, beta: float) -> Tensor:
        return beta * self.log_r + (1 - beta) * self.log_base

    def compute_log_weights(self, beta: float = 1.0) -> Tensor:
        """Return the log importance weights for the target at `beta`. A failed query has zero weight."""
        return (self.compute_tempered_log_r(beta) - self.log_q).where(self.log_r.isfinite(), -torch.inf)

    def tile_rows(self, count: int) -> "EvaluatedStates":
        return self[torch.arange(count, device=self.x.device) % len(self)]

    def append_bounded(self, new: "EvaluatedStates") -> "EvaluatedStates":
        return (self + new)[-BUFFER_CAPACITY:]

    def draw(self, count: int, rng: torch.Generator) -> "EvaluatedStates":
        """Draw `count` states uniformly, with replacement. An empty buffer gives none."""
        return (
            self[torch.randint(len(self), (count,), generator=rng, device=rng.device)] if len(self) else self
        )

    def resample(self, count: int, beta: float, rng: torch.Generator) -> Tensor:
        """Return `count` indices by systematic resampling at `beta`, in random order."""
        cdf = self.compute_log_weights(beta).softmax(0).cpu().cumsum(0).to(rng.device)
        offset = torch.rand((), generator=rng, device=rng.device, dtype=torch.float64)
        quantiles = (torch.randperm(count, generator=rng, device=rng.device) + offset) / count
        return torch.searchsorted(cdf / cdf[-1], quantiles, right=True)
