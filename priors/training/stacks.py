"""The user's fields, and batches of them in the network's units."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.numerics.devices import get_total_memory

from . import augment
from .recipe import Recipe, StackSpec

MAX_CHANNELS = 16
MAX_BATCH_SIZE = 256


def read_fields(source: ArrayFile) -> Tensor:
    """Read `source` as a float32 tensor (N, C, H, W)."""
    array = source.read()
    if array.ndim not in (3, 4) or not array.size:
        raise JobError(
            f"{source.file} has shape {list(array.shape)}; a stack of fields is [count, height, width] "
            "or [count, channels, height, width]"
        )
    if np.iscomplexobj(array):
        raise JobError(f"{source.file} is complex; store the real and imaginary parts as two channels")
    fields = torch.from_numpy(array.astype(np.float32, order="C"))
    fields = fields[:, None] if array.ndim == 3 else fields
    if fields.shape[1] > MAX_CHANNELS or min(fields.shape[2:]) < 4:
        raise JobError(
            f"{source.file} has shape {list(array.shape)}. The count comes first, then at most "
            f"{MAX_CHANNELS} channels if there are any, then two sides of at least 4"
        )
    is_finite = fields.isfinite().flatten(1).all(1)
    if not is_finite.all():
        raise JobError(f"{source.file}: field {int((~is_finite).nonzero()[0])} holds NaN or infinite values")
    return fields


class Stack:
    """Fields of one shape, split for training and validation."""

    def __init__(self, spec: StackSpec, device: torch.device) -> None:
        fields = read_fields(spec.fields)
        weights = torch.ones(len(fields), dtype=torch.float64)
        if spec.weights:
            weights = torch.from_numpy(spec.weights.read((len(fields),)).astype(np.float64))
        if spec.validation:
            self.validation = read_fields(spec.validation)
            if self.validation.shape[1:] != fields.shape[1:]:
                raise JobError(
                    f"The validation fields in {spec.validation.file} differ in shape from the rest"
                )
        elif len(fields) < 2:
            raise JobError(
                f"{spec.fields.file} holds one field; cut it into tiles, so that some can be held out"
            )
        else:
            # Split at the end, not at random: adjacent fields in a stack are often nearly identical.
            training_count = len(fields) - math.ceil(len(fields) / 20)
            fields, self.validation, weights = (
                fields[:training_count],
                fields[training_count:],
                weights[:training_count],
            )
        if not (weights.isfinite().all() and weights.min() >= 0 and weights.sum() > 0):
            raise JobError("The fields' weights must be finite, not negative and not all zero")
        self.checksum = zlib.crc32(weights.numpy().data, zlib.crc32(fields.numpy().data))
        self.low = float(min(fields.min(), self.validation.min()))
        self.high = float(max(fields.max(), self.validation.max()))
        self.fields = fields.to(device) if fields.nbytes < get_total_memory(device) / 4 else fields
        self.cumulative_weights = (weights.cumsum(0) / weights.sum())[:-1].float().to(device)
        self.sizes = spec.sizes or [max(fields.shape[2:])]


class ResizedStack:
    """A stack resampled to one size."""

    def __init__(self, stack: Stack, size: int, recipe: Recipe, center: float, scale: float) -> None:
        self.stack, self.recipe, self.center, self.scale = stack, recipe, center, scale
        self.device = stack.cumulative_weights.device
        native_shape = stack.fields.shape[2:]
        self.ratio = size / max(native_shape)
        sides = [max(4, round(side * self.ratio)) for side in native_shape]
        self.resamplers = [
            augment.build_resampling_matrices(old, new).to(self.device)
            for old, new in zip(native_shape, sides, strict=True)
            if self.ratio != 1
        ]
        # A crop of a periodic field would not be periodic.
        self.height, self.width = sides if recipe.periodic else (min(side, recipe.crop) for side in sides)
        batch_pixels = recipe.batch_cells or (3 << 16 if self.device.type == "cuda" else 1 << 15)
        self.label = f"{self.height}×{self.width}"
        self.batch_size = min(MAX_BATCH_SIZE, math.ceil(batch_pixels / (self.height * self.width)))

    def draw(self, rng: torch.Generator) -> Tensor:
        """Return a batch of augmented training fields."""
        random, stack, settings = augment.BatchRandom(self.batch_size, rng), self.stack, self.recipe.augment
        indices = torch.bucketize(random.uniform().flatten(), stack.cumulative_weights, right=True)
        x = stack.fields[indices.to(stack.fields.device)].to(self.device)
        if self.recipe.periodic:
            x = augment.roll_randomly(x, settings.roll, random)
        # Downsampling hides the blur of a warp, so the warp probability rises as the size falls.
        x = augment.augment_geometry(x, settings, 1 - min(self.ratio, 1) / 2, random).clamp(
            stack.low, stack.high
        )
        if self.resamplers:
            x = self._resize(x, random.integer(len(self.resamplers[0])).flatten())
        margins = x.shape[2] - self.height, x.shape[3] - self.width
        if any(margins):
            x = augment.crop_windows(
                x, random.integer(margins[0] + 1), random.integer(margins[1] + 1), self.height, self.width
            )
        return self._normalize(
            augment.augment_intensity(x, settings, max(stack.high, -stack.low), stack.low >= 0, random)
        )

    def get_validation_fields(self, count: int) -> Tensor:
        """Return at most `count` evenly spaced validation fields, always the same and not augmented."""
        fields = self.stack.validation
        x = fields[:: math.ceil(len(fields) / count)].to(self.device)
        if self.resamplers:
            x = self._resize(x, torch.zeros(1, dtype=torch.long, device=self.device))
        top, left = (x.shape[2] - self.height) // 2, (x.shape[3] - self.width) // 2
        return self._normalize(x[..., top : top + self.height, left : left + self.width])

    def _resize(self, x: Tensor, method_indices: Tensor) -> Tensor:
        rows, columns = (matrices[method_indices, None] for matrices in self.resamplers)
        return rows @ x @ columns.mT

    def _normalize(self, x: Tensor) -> Tensor:
        return (x - self.center) / self.scale


class TrainingData:
    """All of a recipe's stacks. Steps cycle through `step_cycle`, in which a view may be repeated."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        stacks = [Stack(spec, device) for spec in recipe.data]
        self.channels = stacks[0].fields.shape[1]
        if any(stack.fields.shape[1] != self.channels for stack in stacks):
            raise JobError("The stacks differ in their number of channels")
        low, high = min(stack.low for stack in stacks), max(stack.high for stack in stacks)
        if low == high:
            raise JobError(f"Every value in the fields is {low:g}, so there is nothing to learn")
        self.range = recipe.range or (low, high)
        span = self.range[1] - self.range[0]
        if not (
            self.range[0] - 5 * span < low and high < self.range[1] + 5 * span and high - low > span / 50
        ):
            raise JobError(f"range is {list(self.range)}, but the fields' values go from {low:g} to {high:g}")
        center = sum(self.range) / 2 if recipe.centre is None else recipe.centre
        self.units = (2 * (self.range[0] - center) / span, 2 * (self.range[1] - center) / span)
        self.checksums = [stack.checksum for stack in stacks]
        self.field_count = sum(len(stack.fields) for stack in stacks)
        step_cycle = [(stack, size) for stack in stacks for size in stack.sizes]
        views = {key: ResizedStack(*key, recipe, center, span / 2) for key in dict.fromkeys(step_cycle)}
        self.views, self.step_cycle = list(views.values()), [views[key] for key in step_cycle]
        for view in self.views if len(stacks) > 1 else ():
            view.label += f" (stack {stacks.index(view.stack) + 1})"
