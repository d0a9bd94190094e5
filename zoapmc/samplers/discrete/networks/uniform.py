"""The uniform kernel: at each step a site keeps its label, or takes another at random."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from zoapmc.numerics.categorical import Network, compute_log_prob, count_channels, draw_labels, encode_labels


class Chain(nn.Module):
    """A Markov chain whose sites move independently at each step. A trajectory is of (steps + 1, n, sites).

    Untrained, it is the reference chain, in which a site's label is e^stickiness times as likely to stay
    as to become any one other. A residual MLP adds to those logits.
    """

    def __init__(self, sites: int, categories: int, width: int, steps: int, stickiness: float) -> None:
        super().__init__()
        self.categories, self.steps, self.stickiness = categories, steps, stickiness
        self.state = nn.Linear(sites * count_channels(categories), width)
        self.time = nn.Linear(steps, width, bias=False)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.output = nn.Linear(width, sites * count_channels(categories))

    def _compute_logits(self, x: Tensor, steps: slice | None) -> Tensor:
        """Map (steps, n, sites) to (steps·n, channels, sites). `steps` of None gives the reference chain."""
        inputs = encode_labels(x.flatten(0, 1), self.categories)
        logits = inputs * self.stickiness / min(inputs.shape[1], 2)
        if steps is None:
            return logits
        hidden = self.state(inputs.view(*x.shape[:2], -1)) + self.time.weight.T[steps, None]
        for block in self.blocks:
            hidden = hidden + block(functional.silu(hidden))
        learned: Tensor = self.output(functional.silu(hidden))
        return logits + learned.view_as(logits)

    @torch.no_grad()
    def run(self, start: Tensor, rng: torch.Generator, learned: bool = True) -> Tensor:
        states = [start]
        for step in range(self.steps):
            states.append(
                draw_labels(
                    self._compute_logits(states[-1][None], slice(step, step + 1) if learned else None), rng
                )
            )
        return torch.stack(states)

    def log_prob(self, trajectory: Tensor, learned: bool = True) -> Tensor:
        """Return the log probability of each trajectory given its first state, of (n,)."""
        logits = self._compute_logits(trajectory[:-1], slice(None) if learned else None)
        return compute_log_prob(logits, trajectory[1:].flatten(0, 1)).view_as(trajectory[1:]).sum((0, 2))


class Uniform(Network):
    """A learned chain from uniform noise, against the reference chain. A path is the earlier states."""

    def __init__(self, sites: int, categories: int, width: int, steps: int, stickiness: float) -> None:
        super().__init__(sites, categories)
        self.chain = Chain(sites, categories, width, steps, stickiness)

    def draw_path(self, x: Tensor, rng: torch.Generator) -> Tensor:
        return self.chain.run(x, rng, learned=False)[1:].flip(0).transpose(0, 1)

    def compute_log_ratio(self, x: Tensor, path: Tensor) -> Tensor:
        trajectory = torch.cat([path.transpose(0, 1), x[None]])
        backward_log_prob = self.chain.log_prob(trajectory.flip(0), learned=False)
        return self.chain.log_prob(trajectory) - backward_log_prob - self.sites * math.log(self.categories)

    @torch.no_grad()
    def generate(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        start = torch.randint(self.categories, (count, self.sites), generator=rng, device=rng.device)
        trajectory = self.chain.run(start.to(torch.uint8), rng)
        return trajectory[-1], self.compute_log_ratio(trajectory[-1], trajectory[:-1].transpose(0, 1))
