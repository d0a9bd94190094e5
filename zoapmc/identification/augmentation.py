"""Varied training images for a simulator that is local and translation invariant."""

import torch
from torch import Tensor
from torch.nn import functional

from zoapmc.identification.context import DetectionContext
from zoapmc.models.training_data import TrainingData
from zoapmc.numerics.linalg import draw_normal, draw_uniform
from zoapmc.queries import QueryDesign

MAX_RELATIVE_NOISE = 0.15
"""The noise added to an image, over the source images' standard deviation."""


def query_augmented_images(
    context: DetectionContext, shape: tuple[int, int, int], sources: Tensor, count: int
) -> QueryDesign[TrainingData]:
    """Add `count` augmentations of the rows `sources` to the dataset, and return those that succeeded."""
    context.budget.require(count)
    points = _augment_images(shape, sources, count, context.rng)
    if limits := context.problem.unknown.training_range:
        points = points.clamp(limits[0].minimum(sources.min()), limits[1])
    points = context.problem.unknown.clip(points)
    outputs = (yield points).double()
    has_succeeded = ~outputs[:, 0].isnan()
    return TrainingData(points[has_succeeded], outputs[has_succeeded], context.properties.inverse_noise_std)


def _augment_images(shape: tuple[int, int, int], sources: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Return mixtures of two shifted and flipped sources, sharpened, with another contrast and some noise."""
    images, minimum, (_, rows, columns) = sources.reshape(-1, *shape), sources.min(), shape

    def draw_transformed() -> Tensor:
        source, down, across, flags = torch.randint(
            1 << 20, (4,), generator=rng, device=sources.device
        ).tolist()
        image = images[source % len(images)].flip([axis for axis in (1, 2) if flags & axis])
        image = image.mT if flags & 4 and rows == columns else image
        return image.roll((down, across) if flags & 8 else (down % 5 - 2, across % 5 - 2), (1, 2)).flatten()

    first, second = (torch.stack([draw_transformed() for _ in range(count)]) for _ in range(2))
    mixing, contrast, sharpness, noise = draw_uniform(first[:, :1].expand(4, -1, -1), rng)
    x = torch.lerp(first, second, mixing**2).where(mixing < 0.5, first.maximum(second))
    blurred = functional.avg_pool2d(x.reshape(-1, *shape), 3, 1, 1, count_include_pad=False)
    x = minimum + (x + sharpness * (x - blurred.flatten(1)) - minimum) * (0.7 + 0.6 * contrast)
    return torch.addcmul(x, MAX_RELATIVE_NOISE * sources.std() * noise**2, draw_normal(x, rng))
