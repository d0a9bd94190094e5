"""A diffusers UNet2DModel as a prior."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import AfterValidator, Field, model_validator
from torch import Tensor

from zoapmc.errors import JobError, RunError
from zoapmc.numerics.basis import Spectrum
from zoapmc.prior import Prior, PriorSpec
from zoapmc.prior.paired import build_paired_prior
from zoapmc.spec import Shape, get_base_directory

from . import models
from .bases import PermutedBasis
from .denoiser import Denoiser
from .metadata import PriorMetadata
from .phase import SmoothPhasePrior
from .schedules import VE
from .values import AffinePrior, broadcast_sigma

if TYPE_CHECKING:
    from .training.trainer import Trainer

MAX_CHUNK_ACTIVATIONS = {"cpu": 1 << 21, "cuda": 1 << 26}
"""The maximum first-layer activations per chunk: what fits a CPU's cache, or saturates a GPU."""
MAX_SIZE_RATIO = 1.9
"""The ratio of image size to training size, either way, at which a warning is given."""


class DiffusionPrior(AffinePrior):
    """A diffusion prior with its latent in network units. `shape` is (H, W) or (C, H, W).

    For a network of one channel, three axes are a stack of independent slices along `slice_axis`.
    """

    is_network = True

    def __init__(
        self,
        denoiser: Denoiser,
        metadata: PriorMetadata,
        shape: Shape,
        value_range: tuple[float, float] | None = None,
        slice_axis: int = 0,
    ) -> None:
        config, device = denoiser.unet.config, denoiser.unet.device
        channels = config.in_channels
        if not (len(shape) in (2, 3) if channels == 1 else shape[:-2] == (channels,)):
            expected = f"[{channels}, height, width]"
            expected = "[height, width] or [slices, height, width]" if channels == 1 else expected
            raise JobError(f"This diffusion prior is for unknowns of shape {expected}, not {list(shape)}")
        if slice_axis and (channels > 1 or len(shape) < 3):
            raise JobError("prior.slice_axis is for a network of one channel and an unknown of three axes")
        self.denoiser, self.metadata, self.shape, self.slice_axis = denoiser, metadata, shape, slice_axis
        self.image_axes = [axis for axis in range(len(shape)) if len(shape) == 2 or axis != slice_axis]
        """The two axes of one image."""
        sides = [shape[axis] for axis in self.image_axes]
        self.image_shape = (channels, *sides)
        self.slice_count = math.prod(shape) // math.prod(self.image_shape)
        self.sigma_min, self.sigma_max = denoiser.schedule.sigma_min, denoiser.schedule.sigma_max

        self.value_range = low, high = value_range or metadata.range
        network_low, network_high = metadata.units or denoiser.schedule.units
        self.scale = torch.tensor(
            (high - low) / (network_high - network_low), dtype=torch.float64, device=device
        )
        self.offset = low - network_low * self.scale
        self._span = network_high - network_low
        mean = self.scale.new_tensor(metadata.mean or [(network_low + network_high) / 2])
        self.mean = mean.reshape(-1, *[1] * (len(shape) - 1)).expand(shape).clone()

        self.chunk_size = max(
            1, MAX_CHUNK_ACTIVATIONS[device.type] // (math.prod(sides) * config.block_out_channels[0])
        )
        self.bfloat16_from = math.inf
        """The minimum sigma at which the network runs in bfloat16. Finite differences require infinity."""
        supports_bfloat16 = (
            torch.cuda.is_bf16_supported(including_emulation=False)
            if device.type == "cuda"
            else torch.cpu._is_avx512_bf16_supported()
        )
        if supports_bfloat16 and metadata.bfloat16_from is not None and not isinstance(denoiser.schedule, VE):
            self.bfloat16_from = metadata.bfloat16_from

    def get_warnings(self) -> list[str]:
        height, width = self.image_shape[1:]
        sample_size = self.denoiser.unet.config.sample_size
        sizes = [math.sqrt(math.prod(power.sides)) for power in self.metadata.spectra]
        sizes = sizes or ([math.sqrt(np.broadcast_to(sample_size, 2).prod())] if sample_size else [])
        if not sizes or min(sizes) / MAX_SIZE_RATIO < math.sqrt(height * width) < max(sizes) * MAX_SIZE_RATIO:
            return []
        trained = " to ".join(dict.fromkeys(f"{size:.0f}²" for size in (min(sizes), max(sizes))))
        return [
            f"its prior was trained at {trained}, and may be poor at {height} × {width}. "
            "Solve nearer that size, or train a prior at this one."
        ]

    @cached_property
    def _bfloat16_denoiser(self) -> Denoiser:
        return self.denoiser.cast(torch.bfloat16)

    def _uses_bfloat16(self, sigma: float | Tensor) -> bool:
        """Return True if `sigma` allows bfloat16. False for a CUDA tensor, to avoid a device sync."""
        if isinstance(sigma, Tensor):
            return not sigma.is_cuda and float(sigma.min()) >= self.bfloat16_from
        return sigma >= self.bfloat16_from

    def denoise(self, x: Tensor, sigma: float | Tensor) -> Tensor:
        if not len(x):
            return x
        stacks = x.movedim(1 + self.slice_axis, 1)
        images = stacks.reshape(-1, *self.image_shape)
        sigmas = broadcast_sigma(sigma, x).flatten().repeat_interleave(self.slice_count)
        denoiser = self._bfloat16_denoiser if self._uses_bfloat16(sigma) else self.denoiser
        while True:
            try:
                chunks = zip(images.split(self.chunk_size), sigmas.split(self.chunk_size), strict=True)
                denoised = torch.cat([denoiser(*chunk) for chunk in chunks])
                return denoised.reshape(stacks.shape).movedim(1, 1 + self.slice_axis)
            except torch.OutOfMemoryError:
                self.chunk_size = min(self.chunk_size, len(images))
                if self.chunk_size == 1:
                    raise RunError("The prior does not fit in the GPU's memory; use --device cpu") from None
                self.chunk_size //= 2

    def get_spectrum(self) -> Spectrum:
        with torch.device("cpu"):
            spectrum = self.metadata.build_spectrum(
                self.image_shape[0], self.image_shape[1:], self._span, self.mean.device
            )
        if self.slice_count > 1:
            spectrum = spectrum.repeat(self.slice_count)
        if not self.slice_axis:
            return spectrum
        indices = torch.arange(self.mean.numel(), device=self.mean.device).reshape(self.shape)
        order = indices.movedim(self.slice_axis, 0).flatten()
        return Spectrum(PermutedBasis(spectrum.basis, order), spectrum.variance)


class DiffusersSpec(PriorSpec):
    is_network: ClassVar[bool] = True
    bytes_per_element: ClassVar[int] = 1500
    model: Annotated[
        str, AfterValidator(lambda model, info: models.resolve_model(model, get_base_directory(info)))
    ]
    revision: str | None = Field(default=None, coerce_numbers_to_str=True)
    precision: Literal["auto", "float32"] = "auto"
    slice_axis: Literal[0, 1, 2] = 0

    @model_validator(mode="after")
    def _validate_revision(self) -> Self:
        if self.revision and not models.is_on_hub(self.model):
            raise ValueError("'revision' applies only to a model on the Hugging Face hub")
        return self

    def build(self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device) -> Prior:
        return self._build_prior(*models.load_model(self.model, device, self.revision), shape, value_range)

    def build_complex(
        self, shape: Shape, value_range: tuple[float, float] | None, device: torch.device
    ) -> Prior:
        """Build a complex prior.

        A two-channel network models the real and imaginary parts; a non-negative one models the magnitude.
        """
        denoiser, metadata = models.load_model(self.model, device, self.revision)
        if denoiser.unet.config.in_channels == 2 and len(shape) == 2:
            return self._build_prior(denoiser, metadata, (2, *shape), value_range)
        prior = self._build_prior(denoiser, metadata, shape, value_range)
        return (
            SmoothPhasePrior(prior, prior.image_axes)
            if (value_range or metadata.range)[0] >= 0
            else build_paired_prior(prior)
        )

    def _build_prior(
        self,
        denoiser: Denoiser,
        metadata: PriorMetadata,
        shape: Shape,
        value_range: tuple[float, float] | None,
    ) -> DiffusionPrior:
        prior = DiffusionPrior(denoiser, metadata, shape, value_range, self.slice_axis)
        if self.precision == "float32":
            prior.bfloat16_from = math.inf
        return prior

    @staticmethod
    def list_bundled() -> list[tuple[str, str, str]]:
        """Return each bundled prior's name, sizes and description, for `zoapmc prior list`."""
        rows = []
        for name in models.list_bundled_names():
            metadata = PriorMetadata.read(models.BUNDLED_DIRECTORY / name)
            sides = sorted(power.sides[0] for power in metadata.spectra)
            sizes = " to ".join(dict.fromkeys([f"{sides[0]}²", f"{sides[-1]}²"]))
            rows.append((name, sizes, "{}. Range {:g} to {:g}".format(metadata.description, *metadata.range)))
        return rows

    @staticmethod
    def get_trainer_class() -> "type[Trainer]":
        """Return the trainer class, for `zoapmc prior train`."""
        from .training.trainer import Trainer

        return Trainer
