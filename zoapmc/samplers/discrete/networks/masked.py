"""The masked kernel with a random order, and the paper's generic network."""

import torch
from torch import Tensor, nn

from zoapmc.numerics.categorical import Network, compute_log_prob, count_channels, draw_labels, encode_one_hot


class Masked(Network):
    """An MLP that predicts the masked sites from the others. A path is the step that reveals each site.

    While `training`, a step reveals a number of sites drawn from the range `reveal`; otherwise one.
    """

    def __init__(self, sites: int, categories: int, width: int, depth: int, reveal: tuple[int, int]) -> None:
        super().__init__(sites, categories)
        self.reveal = reveal
        widths = [sites * categories] + [width] * (depth - 1)
        self.hidden = nn.Sequential(*(m for size in widths for m in (nn.Linear(size, width), nn.ELU())))
        self.output = nn.Linear(width, count_channels(categories) * sites)

    def _compute_logits(self, x: Tensor, visible: Tensor) -> Tensor:
        """Return logits of (n, views, channels, sites), for masks `visible` of (n, views, sites)."""
        inputs = encode_one_hot(x, self.categories)[:, None] * visible[:, :, None]
        logits: Tensor = self.output(self.hidden(inputs.flatten(2)))
        return logits.view(*visible.shape[:2], -1, self.sites)

    def draw_path(self, x: Tensor, rng: torch.Generator) -> Tensor:
        min_count, max_count = self.reveal if self.training else (1, 1)
        blocks = torch.randint(min_count, max_count + 1, (self.sites,), generator=rng, device=x.device)
        ranks = torch.rand(x.shape, generator=rng, device=x.device).argsort(1)
        return torch.searchsorted(blocks.cumsum(0), ranks, right=True)

    def compute_log_ratio(self, x: Tensor, path: Tensor) -> Tensor:
        steps = torch.arange(int(path.max()) + 1, device=x.device)
        logits = self._compute_logits(x, path[:, None] < steps[:, None])
        return compute_log_prob(logits.take_along_dim(path[:, None, None], 1)[:, 0], x).sum(1)

    @torch.no_grad()
    def generate(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        x = torch.zeros(count, self.sites, dtype=torch.uint8, device=rng.device)
        path = self.draw_path(x, rng)
        total = torch.zeros(count, device=x.device)
        for step in range(int(path.max()) + 1):
            logits = self._compute_logits(x, path[:, None] < step)[:, 0]
            x = draw_labels(logits, rng).where(path == step, x)
            total += (compute_log_prob(logits, x) * (path == step)).sum(1)
        return x, total

    def compute_cross_entropy(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """Return the denoising loss of masked diffusion, averaged over eight masking rates."""
        rate = torch.rand(len(x), 8, 1, generator=rng, device=x.device).clamp_min(1e-5)
        hidden = torch.rand(len(x), 8, self.sites, generator=rng, device=x.device) < rate
        log_probs = compute_log_prob(
            self._compute_logits(x, ~hidden).transpose(1, 2), x[:, None].expand_as(hidden)
        )
        return -(log_probs * hidden / rate).sum(2).mean(1)
