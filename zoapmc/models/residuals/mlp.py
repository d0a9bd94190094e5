"""A multilayer perceptron with a skip connection, which continues training as queries arrive."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from zoapmc.formats.state import stored
from zoapmc.models.stage import Residual
from zoapmc.models.training_data import TrainingData
from zoapmc.numerics.soap import Soap

MAX_WIDTH = 256
BATCH_SIZE = 256
LEARNING_RATE = 1e-2
WEIGHT_DECAY_PER_INPUT = 1 / 128
"""With more inputs, more of the space between the queries is empty."""
MAX_WEIGHT_DECAY = 0.7
HUBER_SCALE = 0.03
"""In noise units. Smaller errors count by their squares."""
EPOCH_COUNT = 30
MIN_STEP_COUNT = 200
MAX_STEP_COUNT = 900
EMBEDDING_COUNT = 2
"""Each input first passes through this many learned curves of its own."""
SIGMOID_CENTERS = (-1.2, -0.6, 0.0, 0.6, 1.2)


@stored
class MlpResidual(Residual):
    center: Tensor
    scale: float
    layers: tuple[Tensor, ...]
    """The heights of the embedding's sigmoids, then three layers, each with its bias as the last row."""

    @property
    def name(self) -> str:
        return "network"

    @classmethod
    def fit(
        cls, data: TrainingData, chain_outputs: Tensor, previous: Self | None, rng: torch.Generator
    ) -> Self | None:
        count, size = data.inputs.shape
        if count < 64 + size:
            return None
        network = previous or cls._initialize(data, rng)
        step_count = min(max(MIN_STEP_COUNT, EPOCH_COUNT * count // BATCH_SIZE), MAX_STEP_COUNT)
        return network._train(data, chain_outputs, step_count * MAX_WIDTH // network.layers[1].shape[1], rng)

    def apply(self, inputs: Tensor) -> Tensor:
        return self.scale * _forward(self.layers, (inputs - self.center).float()).to(inputs.dtype)

    @classmethod
    def _initialize(cls, data: TrainingData, rng: torch.Generator) -> Self:
        (count, size), output_size, like = data.inputs.shape, data.targets.shape[1], data.inputs.float()
        width = min(MAX_WIDTH, 64 + 2 * size + output_size // 2)
        first, second = (
            like.new_empty(fan_in + 1, width).uniform_(-1, 1, generator=rng) / math.sqrt(fan_in)
            for fan_in in (EMBEDDING_COUNT * size, width)
        )
        heights = like.new_empty(EMBEDDING_COUNT * len(SIGMOID_CENTERS), size).normal_(0, 0.02, generator=rng)
        layers = (heights, first, second, like.new_zeros(width + EMBEDDING_COUNT * size + 1, output_size))
        gains = [mode.jacobian.square().sum(0).mean().sqrt() / 4 for mode in data.mode_linearizations]
        scale = 1 + float(gains[0] if gains else data.residual_norms.median())
        return cls(data.inputs[-count // 2 :].mean(0), scale, layers)

    def _train(
        self, data: TrainingData, chain_outputs: Tensor, step_count: int, rng: torch.Generator
    ) -> Self:
        """Minimise the mean norm of the errors, which a few outliers cannot dominate.

        A query is weighted by the better of its true and predicted fits: a spurious mode traps samples.
        """
        (count, size), scale = data.inputs.shape, self.scale
        decay = min(WEIGHT_DECAY_PER_INPUT * size, MAX_WEIGHT_DECAY)
        inputs, trend = (data.inputs - self.center).float(), (chain_outputs / scale).float()
        targets = ((data.targets - chain_outputs) / scale).float()
        typical_norm = float(data.residual_norms[-count // 8 :].median()) + 1e-9
        probabilities = (1 / (data.residual_norms + typical_norm)).float()
        layers = tuple(layer.clone().requires_grad_() for layer in self.layers)
        optimizers = [Soap(layer) for layer in layers]
        batches = torch.multinomial(probabilities, step_count * BATCH_SIZE, True, generator=rng).split(
            BATCH_SIZE
        )
        for step, rows in enumerate(batches):
            with torch.enable_grad():
                outputs = _forward(layers, inputs[rows])
                predicted_norms = scale * (outputs.detach() + trend[rows]).square().mean(1).sqrt()
                weights = (1 / (predicted_norms + typical_norm) / probabilities[rows]).clamp(min=1)
                losses = ((outputs - targets[rows]).square().mean(1) + (HUBER_SCALE / scale) ** 2).sqrt()
                gradients = torch.autograd.grad((weights * losses).mean(), layers)
            rate = LEARNING_RATE * min((step + 1) / 20, 1 - step / step_count)
            for layer, optimizer, gradient in zip(layers, optimizers, gradients, strict=True):
                layer.mul_(1 - decay * rate).sub_(optimizer.compute_direction(gradient), alpha=rate)
        return replace(self, layers=tuple(layer.detach() for layer in layers))


def _forward(layers: tuple[Tensor, ...], x: Tensor) -> Tensor:
    def apply_layer(rows: Tensor, layer: Tensor) -> Tensor:
        weights, bias = layer.split(len(layer) - 1)
        return torch.addmm(bias, rows, weights)

    heights, first, second, last = layers
    sigmoids = (1.5 * (x[:, None] - x.new_tensor(SIGMOID_CENTERS)[:, None])).tanh()
    x = torch.cat([2 * x + (sigmoids * (6 * rows)).sum(1) for rows in heights.split(len(SIGMOID_CENTERS))], 1)
    hidden = functional.silu(apply_layer(x, first))
    hidden = hidden + functional.silu(apply_layer(hidden, second))
    return apply_layer(torch.cat([hidden, x], 1), last)
