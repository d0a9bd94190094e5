"""The interface of a network over categorical states, and the functions that networks share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional


class Network(nn.Module, ABC):
    """A learned Markov chain from noise to a state x, and a fixed noising chain in the other direction.

    States are uint8, of (n, sites). A *path* is the rest of a trajectory, with a leading axis of n. A
    trajectory's log weight is log R(x) − `log_ratio(x, path)`, and its weight has mean Z.
    """

    def __init__(self, sites: int, categories: int) -> None:
        super().__init__()
        self.sites, self.categories = sites, categories

    @abstractmethod
    def generate(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return `count` states from the learned chain, and their trajectories' `compute_log_ratio`."""

    @abstractmethod
    def compute_log_ratio(self, x: Tensor, path: Tensor) -> Tensor:
        """log P(path, x) under the learned chain − log P(path | x) under the fixed one, of (n,)."""

    def draw_path(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """Draw a path to each state. It is empty for a network with a fixed order."""
        return x[:, :0]

    def score_paths(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """Return `compute_log_ratio` along newly drawn paths."""
        return self.compute_log_ratio(x, self.draw_path(x, rng))

    def compute_cross_entropy(self, x: Tensor, rng: torch.Generator) -> Tensor:
        """Return an unbiased estimate of an upper bound on −log q(x), of (n,)."""
        return -self.score_paths(x, rng)


def initialize_weights(network: nn.Module, rng: torch.Generator) -> None:
    """Draw the weights from `rng` alone. Layers named `output…` start at zero: the uniform distribution."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear):
            bound = 0.0 if name.rpartition(".")[2].startswith("output") else layer.in_features**-0.5
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator=rng)


def count_channels(categories: int) -> int:
    """Return the channels per site, in inputs and in logits. Two categories need only one."""
    return 1 if categories == 2 else categories


def encode_one_hot(x: Tensor, categories: int) -> Tensor:
    """Encode labels of (a, …) as floats of (a, categories, …). An out-of-range label gives zeros."""
    labels = torch.arange(categories, device=x.device).to(x.dtype)
    return (x[:, None] == labels.view(-1, *[1] * (x.ndim - 1))).float()


def encode_labels(x: Tensor, categories: int) -> Tensor:
    """Encode labels of (a, …) as network inputs of (a, channels, …)."""
    return (
        2 * x[:, None].float() - 1 if categories == 2 else 2 * encode_one_hot(x, categories) - 2 / categories
    )


def compute_log_prob(logits: Tensor, x: Tensor) -> Tensor:
    """Return the log probabilities of labels of (a, …) under `logits` of (a, channels, …)."""
    if logits.shape[1] == 1:
        return functional.logsigmoid(logits * encode_labels(x, 2))[:, 0]
    return logits.log_softmax(1).gather(1, x[:, None].long())[:, 0]


def draw_labels(logits: Tensor, rng: torch.Generator) -> Tensor:
    """Draw labels of (a, …) from `logits` of (a, channels, …)."""
    quantile = torch.rand(logits[:, :1].shape, generator=rng, device=logits.device)
    cdf = (-logits).sigmoid() if logits.shape[1] == 1 else logits.softmax(1)[:, :-1].cumsum(1)
    return (quantile >= cdf).sum(1).to(torch.uint8)
