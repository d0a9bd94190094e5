"""The base class of the built-in targets: reference samples, and scores against them."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.known_target import KnownTarget
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import JobError
from zoapmc.spec import Shape

from .metrics import compute_mmd, compute_sinkhorn

MAX_COMPARED_SAMPLES = 16_384


class Target(KnownTarget):
    shape: Shape

    def __init__(self, context: SimulatorContext, shape: Shape, categories: int) -> None:
        if context.categories != categories:
            raise JobError(f"This target needs unknown.categories: {categories}")
        self.shape, self.categories, self.device, self.seed = shape, categories, context.device, context.seed
        self._references: dict[int, Tensor] = {}

    @abstractmethod
    def draw(self, count: int, rng: torch.Generator) -> Tensor: ...

    @abstractmethod
    def to_points(self, x: Tensor) -> Tensor:
        """Return the states `x` as float vectors, whose squared distance is the transport cost."""

    @abstractmethod
    def compute_specific_scores(self, x: Tensor, reference: Tensor) -> dict[str, float]: ...

    def get_reference_samples(self, count: int) -> Tensor:
        count = min(count, MAX_COMPARED_SAMPLES)
        if count not in self._references:
            self._references[count] = self.draw(
                count, torch.Generator(self.device).manual_seed(self.seed + 1)
            )
        return self._references[count]

    def compute_metrics(self, samples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        if len(samples) < 2:
            return {}
        x = torch.from_numpy(samples[:MAX_COMPARED_SAMPLES]).flatten(1).to(self.device, torch.uint8)
        reference = self.get_reference_samples(len(x))
        pair = self.to_points(x), self.to_points(reference)
        return {
            "sinkhorn": compute_sinkhorn(*pair),
            "mmd": compute_mmd(*pair),
        } | self.compute_specific_scores(x, reference)
