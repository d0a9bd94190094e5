"""The masked kernel with a fixed order, so that one pass of a masked MLP scores a whole trajectory."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zoapmc.numerics.categorical import Network, compute_log_prob, count_channels, draw_labels, encode_labels


class CausalLinear(nn.Linear):
    """A layer whose outputs depend only on inputs of no higher level. Both sets of levels are sorted."""

    mask: Tensor

    def __init__(self, inputs: Tensor, outputs: Tensor, sites: int) -> None:
        super().__init__(len(inputs), len(outputs))
        self.register_buffer("mask", (inputs <= outputs[:, None]).float(), persistent=False)
        levels = torch.arange(sites + 1)
        self.first_input = torch.searchsorted(inputs, levels).tolist()
        self.first_output = torch.searchsorted(outputs, levels).tolist()

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight * self.mask, self.bias)

    def get_output_slice(self, level: int) -> slice:
        return slice(*self.first_output[level : level + 2])

    def forward_level(self, level: int, columns: Tensor) -> Tensor:
        """Return the outputs of one `level`, from inputs of (features, n)."""
        rows, input_count = self.get_output_slice(level), self.first_input[level + 1]
        return torch.addmm(self.bias[rows, None], self.weight[rows, :input_count], columns[:input_count])


class Autoregressive(Network):
    """Two hidden layers, and a direct path for pairwise couplings (MADE; Germain et al. 2015).

    A unit's level is the number of revealed sites that it depends on. Drawing computes each unit once.
    Where each run of `bits` sites is a Gray-coded number, the network sees plain binary digits, in which
    the number is linear, and reveals the coarsest digit of every number first.
    """

    def __init__(self, sites: int, categories: int, width: int, bits: int = 1) -> None:
        super().__init__(sites, categories)
        self.bits = bits
        logits = torch.arange(sites).repeat_interleave(count_channels(categories))
        skew = 1 if bits == 1 else 2  # coarse digits decide the most, so they get the most units
        hidden = 1 + torch.arange(width) ** skew * (sites - 1) // width**skew
        self.first = CausalLinear(logits + 1, hidden, sites)
        self.second = CausalLinear(hidden, hidden, sites)
        self.output = CausalLinear(hidden, logits, sites)
        self.output_direct = CausalLinear(logits + 1, logits, sites)

    def compute_log_ratio(self, x: Tensor, path: Tensor) -> Tensor:
        labels = (x if self.bits == 1 else x.view(len(x), -1, self.bits).cumsum(2).mT % 2).flatten()
        inputs = encode_labels(labels, self.categories).view(len(x), -1)
        hidden = functional.silu(self.first(inputs))
        logits = self.output(hidden + functional.silu(self.second(hidden))) + self.output_direct(inputs)
        return compute_log_prob(logits.view(len(labels), -1), labels).view(len(x), -1).sum(1)

    @torch.no_grad()
    def generate(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        inputs = self.first.weight.new_empty(self.first.in_features, count)
        first, second = inputs.new_empty(2, self.first.out_features, count)
        labels, logits = [], []
        for level in range(self.sites):
            units = self.first.get_output_slice(level)
            first[units] = functional.silu(self.first.forward_level(level, inputs))
            second[units] = first[units] + functional.silu(self.second.forward_level(level, first))
            logits.append(
                self.output.forward_level(level, second) + self.output_direct.forward_level(level, inputs)
            )
            labels.append(draw_labels(logits[-1][None], rng))
            inputs[self.output.get_output_slice(level)] = encode_labels(labels[-1], self.categories)[0]
        x = torch.cat(labels)
        digits = x.view(self.bits, -1, count).permute(2, 1, 0)
        states = digits ^ functional.pad(digits[..., :-1], (1, 0))
        return states.flatten(1).contiguous(), compute_log_prob(torch.stack(logits), x).sum(0)
