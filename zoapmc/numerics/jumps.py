"""Markov chains on a density that is piecewise constant in a few elements, where HMC would stall.

Those elements take Metropolis jumps, and the others conditional Hamiltonian moves. A jump also shears the
other elements towards their new conditional mean. The shear preserves volume and the opposite jump inverts
it, so the proposal is symmetric however inaccurate the shear is.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zoapmc.numerics.hmc import TRAJECTORY_DURATION, Energy, Hmc, compute_value_and_grad
from zoapmc.numerics.linalg import draw_normal, draw_uniform

MAX_DISCRETE_ELEMENTS = 8
"""The most discrete elements that jumps can move in reasonable time."""
JUMPS_PER_MOVE = 2
"""For each move and each discrete element."""


@dataclass
class JumpingHmc(Hmc):
    is_discrete: Tensor = field(kw_only=True)
    quantize: Callable[[Tensor], Tensor] = field(kw_only=True)
    """Maps rows to the values that the energy depends on, which are constant within a step."""

    def move(
        self, energy: Energy, x: Tensor, move_count: int, duration: float = TRAJECTORY_DURATION
    ) -> Tensor:
        discrete, smooth = self.is_discrete.nonzero()[:, 0], (~self.is_discrete).nonzero()[:, 0]
        covariance_factor = torch.linalg.qr(self.covariance_factor[smooth].T).R.T
        if len(smooth):
            bounds = self.bounds and (self.bounds[0][smooth], self.bounds[1][smooth])
            kernel, fixed = Hmc(covariance_factor, bounds, self.rng, self.step_size), x
            moved = kernel.move(
                lambda y: energy(fixed.index_copy(1, smooth, y)), x[:, smooth], move_count, duration
            )
            x, covariance_factor, self.step_size = (
                x.index_copy(1, smooth, moved),
                kernel.covariance_factor,
                kernel.step_size,
            )
        x = self._jump(
            energy, x, covariance_factor @ covariance_factor.T, JUMPS_PER_MOVE * move_count * len(discrete)
        )
        self.covariance_factor = x.std(0).clamp(min=1e-9).diag()
        self.covariance_factor[smooth[:, None], smooth] = covariance_factor
        return x

    def _jump(self, energy: Energy, x: Tensor, covariance: Tensor, jump_count: int) -> Tensor:
        """Make `jump_count` jumps. The shear is the Newton step for a trial jump's change of gradient."""
        start, trial = x, x + self._draw_jumps(x)
        value, gradient = compute_value_and_grad(energy, x)
        gradient_change = (gradient - compute_value_and_grad(energy, trial)[1])[
            :, ~self.is_discrete
        ].nan_to_num(0, 0, 0)
        shear = x.new_zeros(int(self.is_discrete.sum()), x.shape[1])
        shear[:, ~self.is_discrete] = (
            torch.linalg.pinv(self._compute_level_change(x, trial)) @ gradient_change @ covariance
        )
        for _ in range(jump_count):
            proposal = x + self._draw_jumps(start)
            proposal = proposal + self._compute_level_change(x, proposal) @ shear
            new_value = energy(proposal).detach()
            is_accepted = draw_uniform(value, self.rng).log() < value - new_value
            if self.bounds:
                is_accepted &= (proposal == proposal.clamp(*self.bounds)).all(1)
            x, value = proposal.where(is_accepted[:, None], x), new_value.where(is_accepted, value)
        return x

    def _compute_level_change(self, before: Tensor, after: Tensor) -> Tensor:
        return (self.quantize(after) - self.quantize(before))[:, self.is_discrete]

    def _draw_jumps(self, chains: Tensor) -> Tensor:
        """Draw jumps of one element by up to ten times its std, or else differences of two chains."""
        chosen = (draw_uniform(chains, self.rng) * self.is_discrete).argmax(1, keepdim=True)
        sizes = chains.std(0) * draw_normal(chains, self.rng) * 10 ** draw_uniform(chains, self.rng)
        single = torch.zeros_like(chains).scatter(1, chosen, sizes.gather(1, chosen))
        first, second, kind = (draw_uniform(chains[:, 0], self.rng) for _ in range(3))
        difference = (chains[first.argsort()] - chains[second.argsort()]) * self.is_discrete
        return single.where(kind[:, None] < 0.7, difference)
