"""Random augmentation of a batch of fields (n, C, H, W), in physical units and on the batch's device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .recipe import Augment


class BatchRandom:
    """Random numbers, one for each field of a batch and shaped to broadcast against it."""

    def __init__(self, count: int, rng: torch.Generator) -> None:
        self.count, self.rng = count, rng

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(self.count, 1, 1, 1, device=self.rng.device).uniform_(
            low, high, generator=self.rng
        )

    def integer(self, end: int) -> Tensor:
        return torch.randint(end, (self.count, 1, 1, 1), generator=self.rng, device=self.rng.device)

    def bernoulli(self, probability: float) -> Tensor:
        return self.uniform() < probability

    def log_scale(self, limits: tuple[float, float]) -> Tensor:
        return self.uniform(math.log(limits[0]), math.log(limits[1]))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.count, *shape, generator=self.rng, device=self.rng.device)

    def smooth_field(self, knots: int, height: int, width: int) -> Tensor:
        """Return smooth random fields with values of order one."""
        rows, columns = (
            torch.cos(
                torch.linspace(0, math.pi, side, device=self.rng.device)[:, None]
                * torch.arange(knots, device=self.rng.device)
            )
            for side in (height, width)
        )
        return rows @ (self.normal(1, knots, knots) * (2 / (knots + 1))) @ columns.T


def crop_windows(x: Tensor, top: Tensor, left: Tensor, height: int, width: int) -> Tensor:
    """Crop each field of `x` at its own `top` and `left`, wrapping around the edges."""
    rows = (top + torch.arange(height, device=x.device)[:, None]) % x.shape[2]
    columns = (left + torch.arange(width, device=x.device)) % x.shape[3]
    indices = (rows * x.shape[3] + columns).flatten(2).expand(-1, x.shape[1], -1)
    return x.flatten(2).gather(2, indices).reshape(*x.shape[:2], height, width)


def roll_randomly(x: Tensor, steps: tuple[int, int] | None, random: BatchRandom) -> Tensor:
    height, width = x.shape[2:]
    row_steps, column_steps = steps or (height, width)
    return crop_windows(
        x,
        random.integer(row_steps) * height // row_steps,
        random.integer(column_steps) * width // column_steps,
        height,
        width,
    )


def augment_geometry(x: Tensor, settings: Augment, warp_probability: float, random: BatchRandom) -> Tensor:
    """Apply flips, quarter turns and shifts, which preserve values, and warps, which interpolate and blur."""
    height, width = x.shape[2:]
    if settings.mirror:
        x = torch.where(random.bernoulli(0.5), x.flip(3), x)
    if settings.turn:
        is_rotated = random.bernoulli(settings.turn)
        x = torch.where(is_rotated & random.bernoulli(0.5), x.flip(2, 3), x)
        if height == width:
            x = torch.where(is_rotated & random.bernoulli(0.5), x.rot90(1, (2, 3)), x)
    if not (settings.shift or settings.rotation or settings.zoom or settings.elastic):
        return x

    is_warped = random.bernoulli(warp_probability)
    row = torch.arange(height, device=x.device)[:, None] - (height - 1) / 2
    column = torch.arange(width, device=x.device) - (width - 1) / 2
    angle = is_warped * random.uniform(-1, 1) * math.radians(settings.rotation)
    sources = (angle.cos() * column - angle.sin() * row, angle.sin() * column + angle.cos() * row)
    zoom = random.log_scale(settings.zoom or (1, 1))
    grid = []
    for source, side in zip(sources, (width, height), strict=True):
        # Part of the zoom is independent for each axis, which stretches the field.
        source = source / (is_warped * zoom.lerp(random.log_scale(settings.zoom or (1, 1)), 0.3)).exp()
        source = source + (random.uniform(-1, 1) * settings.shift * side).round()
        source = source + is_warped * settings.elastic * side * random.smooth_field(6, height, width)
        grid.append(source[:, 0] * 2 / side)
    return functional.grid_sample(x, torch.stack(grid, 3), "bicubic", "border", align_corners=False)


def build_resampling_matrices(old_size: int, new_size: int) -> Tensor:
    """Return (6, new_size, old_size) matrices of common resampling methods. The first is area averaging."""
    identity = torch.eye(old_size)

    def resize_identity(mode: str, antialias: bool) -> Tensor:
        return functional.interpolate(
            identity[None, None], (new_size, old_size), mode=mode, antialias=antialias
        )[0, 0]

    edges = torch.arange(new_size + 1)[:, None] * old_size / new_size - torch.arange(old_size)
    area = edges.clamp(0, 1).diff(dim=0) * new_size / old_size
    fourier = torch.fft.irfft(torch.fft.rfft(identity, dim=0), n=new_size, dim=0) * new_size / old_size
    nearest = identity[torch.arange(new_size) * old_size // new_size]
    smooth = (
        resize_identity("bilinear", True),
        resize_identity("bicubic", True),
        resize_identity("bilinear", False),
    )
    return torch.stack([area, fourier, nearest, *smooth])


def augment_intensity(
    x: Tensor, settings: Augment, peak: float, is_magnitude: bool, random: BatchRandom
) -> Tensor:
    """Apply each intensity change with probability 1/2, and add noise with probability 1/4."""
    if is_magnitude:
        x = x.abs()
    if settings.gamma:
        x = (
            x.sign()
            * peak
            * (x.abs() / peak) ** (random.bernoulli(0.5) * random.log_scale(settings.gamma)).exp()
        )
    if settings.bias:
        x = x * (random.bernoulli(0.5) * settings.bias * random.smooth_field(3, *x.shape[2:])).exp()
    if settings.gain:
        x = x * (random.bernoulli(0.5) * random.log_scale(settings.gain)).exp()
    if settings.noise:
        level = random.bernoulli(0.25) * random.uniform() ** 2 * settings.noise
        x = x + level * random.normal(*x.shape[1:])
        if is_magnitude:
            x = torch.hypot(x, level * random.normal(*x.shape[1:]))
    return x
