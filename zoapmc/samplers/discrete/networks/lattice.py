"""The masked kernel on a periodic 2-D lattice whose labels are interchangeable."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zoapmc.numerics.categorical import Network, compute_log_prob, draw_labels, encode_one_hot

RADIUS = 3.2
"""Sites within this distance are individual inputs."""
POOLING_LENGTHS = (1.5, 4.0, 1e6)
"""The others are pooled, with weights that fall by e over these distances."""


class Lattice(Network):
    """Reveals sites row by row, with one small MLP that is centred on the site and shared by all labels.

    Sharing makes the distribution exactly symmetric in the labels, so it cannot favour one ordered phase.
    """

    neighbor_indices: Tensor
    windows: Tensor
    context: Tensor

    def __init__(self, shape: tuple[int, ...], categories: int, width: int) -> None:
        rows, columns = shape
        super().__init__(rows * columns, categories)
        sides, site = torch.tensor(shape), torch.arange(self.sites)
        coordinates = torch.stack([site // columns, site % columns], 1)

        offsets = torch.cartesian_prod(*[torch.arange(-int(RADIUS), int(RADIUS) + 1)] * 2)
        near = (coordinates[:, None] + offsets[offsets.float().norm(dim=1) <= RADIUS]) % sides
        near = near[..., 0] * columns + near[..., 1]
        visible = near < site[:, None]
        self.register_buffer("neighbor_indices", near.where(visible, self.sites), persistent=False)

        gaps = (coordinates[:, None] - coordinates).abs()
        distance = torch.minimum(gaps, sides - gaps).float().norm(dim=2)
        windows = torch.stack([(-distance / length).exp().tril(-1) for length in POOLING_LENGTHS], 1)
        totals = windows.sum(2)
        self.register_buffer("windows", windows / (totals[..., None] + 0.1), persistent=False)
        self.register_buffer("context", torch.cat([visible, (1 + totals).rsqrt()], 1), persistent=False)

        features = self.context.shape[1]
        self.labels = nn.Linear(features, width, bias=False)
        self.position = nn.Linear(features, width)
        self.hidden = nn.Linear(width, width)
        self.output = nn.Linear(width, 1, bias=False)
        self.output_direct = nn.Linear(features, 1, bias=False)

    def _compute_logits(self, spins: Tensor, sites: slice) -> Tensor:
        """Return logits of (sites, categories, n), from `spins` of (all sites + 1, categories, n).

        The last row of `spins` is zero.
        """
        flat = spins.flatten(1)
        features = torch.cat(
            [flat[self.neighbor_indices[sites]], self.windows[sites] @ flat[:-1]], 1
        ).mT.contiguous()
        hidden = functional.silu(self.labels(features) + self.position(self.context[sites])[:, None])
        logits: Tensor = self.output(functional.silu(self.hidden(hidden))) + self.output_direct(features)
        return logits.view(-1, *spins.shape[1:])

    def _encode_spins(self, labels: Tensor) -> Tensor:
        return 2 * encode_one_hot(labels, self.categories) - 1

    def compute_log_ratio(self, x: Tensor, path: Tensor) -> Tensor:
        spins = functional.pad(self._encode_spins(x.T), (0, 0, 0, 0, 0, 1))
        return compute_log_prob(self._compute_logits(spins, slice(None)), x.T).sum(0)

    @torch.no_grad()
    def generate(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        spins = self.context.new_zeros(self.sites + 1, self.categories, count)
        labels, logits = [], []
        for site in range(self.sites):
            logits.append(self._compute_logits(spins, slice(site, site + 1)))
            labels.append(draw_labels(logits[-1], rng))
            spins[site] = self._encode_spins(labels[-1])[0]
        x = torch.cat(labels)
        return x.T.contiguous(), compute_log_prob(torch.cat(logits), x).sum(0)
