"""A small convolutional network from padded images to images, cheap enough to differentiate at every step.

Wide linear filters of a few pointwise features, applied by FFT, precede a few 3×3 layers.
"""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from zoapmc.formats.state import stored
from zoapmc.numerics.soap import Soap

WIDTH = 16
DEPTH = 4
POINTWISE_FEATURE_COUNT = 6
FILTER_COUNT = 4
CROP_SIDE = 16
CROPS_PER_STEP = 6
LEARNING_RATE = 0.04
WARMUP_STEP_COUNT = 20
INITIAL_GAIN = 1.5
HUBER_SCALE = 0.1
"""In noise units. Crops with larger errors have less weight, so that a few cannot dominate."""


@stored
class ConvNet:
    """Images are of (n, rows, columns, channels). Their last channel is 1 in the padding, and 0 inside."""

    layers: tuple[Tensor, ...]
    """The filters, then affine maps with their biases as a last row."""

    @classmethod
    def initialize_layers(
        cls, inputs: int, outputs: int, radius: int, like: Tensor, rng: torch.Generator
    ) -> Self:
        def draw_affine(rows: int, columns: int, gain: float = 1.0) -> Tensor:
            return like.new_empty(rows + 1, columns).normal_(0, gain / math.sqrt(rows), generator=rng)

        offsets = torch.arange(-radius, radius + 1, device=like.device)
        squares = (offsets[:, None] ** 2 + offsets**2).reshape(-1, 1)
        filters = (-squares / (2 * (like.new_tensor(range(2, 2 + FILTER_COUNT)) * radius / 10) ** 2)).softmax(
            0
        )
        mixing = draw_affine(inputs + POINTWISE_FEATURE_COUNT, FILTER_COUNT, 0.3)
        mixing[: inputs - 1] += 1 / (inputs - 1)
        first = draw_affine(9 * (inputs + FILTER_COUNT), WIDTH)
        body = (draw_affine(9 * WIDTH, WIDTH, INITIAL_GAIN) for _ in range(DEPTH - 1))
        last = draw_affine(WIDTH + inputs + FILTER_COUNT, outputs, 0.0)
        return cls(
            (
                filters * len(filters) ** 0.5,
                draw_affine(inputs, POINTWISE_FEATURE_COUNT, 2.0),
                mixing,
                first,
                *body,
                last,
            )
        )

    @property
    def radius(self) -> int:
        return math.isqrt(len(self.layers[0])) // 2

    @property
    def margin(self) -> int:
        """The padding that the input needs on each side."""
        return self.radius + DEPTH

    def __call__(self, padded: Tensor, activation: Callable[[Tensor], Tensor] = functional.silu) -> Tensor:
        filters, pointwise, mixing, *body, last = self.layers
        mixed = _apply_pointwise(
            torch.cat([padded, activation(_apply_pointwise(padded, pointwise))], 3), mixing
        )
        hidden = features = torch.cat([_trim_margin(padded, self.radius), _apply_filters(mixed, filters)], 3)
        for layer in body:
            hidden = activation(_apply_convolution(hidden, layer))
        outputs = hidden @ last[:WIDTH] + _apply_pointwise(features, last[WIDTH:])
        return _trim_margin(outputs, DEPTH)

    def linearize(self, padded: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the outputs, and the Jacobian-vector product at `padded`."""
        derivatives = []

        def activate_and_record(values: Tensor) -> Tensor:
            gate = values.clamp(min=-16).sigmoid()  # denormal products are slow
            derivatives.append(torch.addcmul(gate, activations := values * gate, 1 - gate))
            return activations

        filters, *affine_layers = self.layers
        unbiased = type(self)(
            (filters, *(functional.pad(layer[:-1], (0, 0, 0, 1)) for layer in affine_layers))
        )

        def apply_jacobian(step: Tensor) -> Tensor:
            remaining = iter(derivatives)
            return unbiased(step, lambda values: values * next(remaining))

        return self(padded, activate_and_record), apply_jacobian

    def train_layers(
        self, padded: Tensor, targets: Tensor, weights: Tensor, step_count: int, rng: torch.Generator
    ) -> Self:
        """Train on random crops. The image `weights` scales errors to noise units, and is 0 without data."""
        network = type(self)(tuple(layer.clone().requires_grad_() for layer in self.layers))
        optimizers = [Soap(layer) for layer in network.layers]
        (count, rows, columns, _), device = targets.shape, targets.device
        side = min(CROP_SIDE, rows, columns)
        images, tops, lefts = (
            torch.randint(low, high, (step_count, CROPS_PER_STEP), generator=rng, device=device)
            for low, high in (
                (0, count),
                (-side // 4, rows - side * 3 // 4),
                (-side // 4, columns - side * 3 // 4),
            )
        )
        tops, lefts = tops.clamp(0, rows - side), lefts.clamp(0, columns - side)

        def extract_crops(source: Tensor, step: int, size: int) -> Tensor:
            windows = source.expand(count, -1, -1, -1).unfold(1, size, 1).unfold(2, size, 1)
            return windows[images[step], tops[step], lefts[step]].permute(0, 2, 3, 1).contiguous()

        for step in range(step_count):
            with torch.enable_grad():
                errors = network(extract_crops(padded, step, side + 2 * self.margin)) - extract_crops(
                    targets, step, side
                )
                squares = (errors * extract_crops(weights, step, side)).square().mean((1, 2, 3))
                gradients = torch.autograd.grad((squares + HUBER_SCALE**2).sqrt().mean(), network.layers)
            rate = LEARNING_RATE * min((step + 1) / WARMUP_STEP_COUNT, 1 - step / step_count)
            for layer, optimizer, gradient in zip(network.layers, optimizers, gradients, strict=True):
                layer.detach().sub_(optimizer.compute_direction(gradient), alpha=rate)
        return type(self)(tuple(layer.detach() for layer in network.layers))


def _trim_margin(images: Tensor, margin: int) -> Tensor:
    return images[:, margin:-margin, margin:-margin]


def _apply_pointwise(images: Tensor, layer: Tensor) -> Tensor:
    return functional.linear(images, layer[:-1].T, layer[-1])


def _apply_convolution(images: Tensor, layer: Tensor) -> Tensor:
    kernels = layer[:-1].T.contiguous().unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
    return functional.conv2d(images.permute(0, 3, 1, 2), kernels, layer[-1], padding=1).permute(0, 2, 3, 1)


def _apply_filters(images: Tensor, filters: Tensor) -> Tensor:
    """Return the valid part of each channel's convolution with its own filter."""
    side, size = math.isqrt(len(filters)), images.shape[1:3]
    response = torch.fft.rfft2(filters.T.reshape(-1, side, side) / side, size)
    convolved: Tensor = torch.fft.irfft2(torch.fft.rfft2(images.permute(0, 3, 1, 2)) * response, size)
    return convolved[:, :, side - 1 :, side - 1 :].permute(0, 2, 3, 1)
