"""The architecture of a sampler's network, and the stored form of a trained one."""

from dataclasses import field
from typing import Literal

import torch
from torch import Tensor

from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.autoregressive import Autoregressive
from zoapmc.numerics.categorical import Network
from zoapmc.samplers.discrete.networks.lattice import Lattice
from zoapmc.samplers.discrete.networks.masked import Masked
from zoapmc.samplers.discrete.networks.uniform import Uniform

Kind = Literal["autoregressive", "lattice", "masked", "uniform"]


@stored
class NetworkDesign:
    kind: Kind
    shape: tuple[int, ...]
    categories: int
    width: int
    depth: int = 3
    reveal: tuple[int, int] = (1, 1)
    steps: int = 20
    stickiness: float = 2.0
    bits: int = 1

    def build(self, device: torch.device) -> Network:
        sites = torch.Size(self.shape).numel()
        match self.kind:
            case "autoregressive":
                return Autoregressive(sites, self.categories, self.width, self.bits).to(device)
            case "lattice":
                return Lattice(self.shape, self.categories, self.width).to(device)
            case "masked":
                return Masked(sites, self.categories, self.width, self.depth, self.reveal).to(device)
            case "uniform":
                return Uniform(sites, self.categories, self.width, self.steps, self.stickiness).to(device)


@renamed_from("TrainedSampler", figures="check_values")
@stored
class TrainedSampler:
    """A result's model. `weights` are in the order of the network's parameters."""

    design: NetworkDesign
    weights: list[Tensor]
    metrics: dict[str, float]
    """As measured when it was trained."""
    warnings: list[str]
    target: dict[str, str]
    """The fingerprint of the job's keys that define R."""
    check_values: dict[str, float] = field(default_factory=dict)
