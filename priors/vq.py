"""Images as a grid of codes, with a diffusers `VQModel` decoder and an autoregressive prior on the codes."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import AfterValidator, BaseModel, Field, PositiveInt
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from zoapmc.errors import JobError
from zoapmc.numerics.autoregressive import Autoregressive
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.prior.discrete import DiscretePrior, DiscretePriorSpec
from zoapmc.spec import Shape, get_base_directory, squeeze_shape, validate_spec

from .metadata import read_json
from .models import BUNDLED_DIRECTORY

METADATA_FILE = "zoapmc_vq.json"
AUTOENCODER_DIRECTORY = "vqvae"
CODE_PRIOR_FILE = "codes.safetensors"


class VQMetadata(BaseModel):
    """The contents of `zoapmc_vq.json`."""

    format_version: Literal[1] = 1
    description: str = ""
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    """Channels, rows and columns of an image."""
    patch: PositiveInt = 1
    """The autoencoder treats each square patch of this side as one pixel with many channels."""
    width: Annotated[int, Field(ge=1, le=4096)]
    """The hidden width of the autoregressive network."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        return validate_spec(
            cls, read_json(directory / METADATA_FILE), directory, str(directory / METADATA_FILE)
        )

    def compute_grid_shape(self, block_count: int) -> tuple[int, int]:
        """Return the shape of the code grid. Each autoencoder block except the last halves the sides."""
        stride = self.patch << (block_count - 1)
        return self.shape[1] // stride, self.shape[2] // stride


class VQPrior(DiscretePrior):
    network: Autoregressive

    def __init__(self, directory: Path, value_range: tuple[float, float], device: torch.device) -> None:
        from diffusers import VQModel

        self.metadata = VQMetadata.read(directory)
        autoencoder = VQModel.from_pretrained(
            directory / AUTOENCODER_DIRECTORY, use_safetensors=True, low_cpu_mem_usage=False
        )
        self.autoencoder = autoencoder.to(device, memory_format=torch.channels_last).requires_grad_(False)
        self.grid, self.value_range = (
            self.metadata.compute_grid_shape(len(autoencoder.decoder.up_blocks)),
            value_range,
        )
        self.sites, self.categories = math.prod(self.grid), autoencoder.config.num_vq_embeddings
        self.network = Autoregressive(self.sites, self.categories, self.metadata.width)
        self.network.load_state_dict(load_file(directory / CODE_PRIOR_FILE))
        self.network.to(device).requires_grad_(False)

    def log_prob(self, codes: Tensor) -> Tensor:
        return self.network.compute_log_ratio(codes, codes[:, :0]).double()

    def decode(self, codes: Tensor) -> Tensor:
        images = []
        for chunk in codes.split(compute_chunk_rows(2 * math.prod(self.metadata.shape), codes.device)):
            vectors = self.autoencoder.quantize.embedding(chunk.view(-1, *self.grid)).permute(0, 3, 1, 2)
            patches = self.autoencoder.decode(vectors, force_not_quantize=True).sample
            images.append(functional.pixel_shuffle(patches, self.metadata.patch).flatten(1))
        low, high = self.value_range
        return low + (high - low) * (torch.cat(images).double().clamp(-1, 1) + 1) / 2


def _list_bundled_names() -> list[str]:
    return sorted(path.parent.name for path in BUNDLED_DIRECTORY.glob(f"*/{METADATA_FILE}"))


def _resolve_model(model: str, base: Path) -> str:
    """Return the directory `model` resolved against `base`, or `model` itself if it is a bundled name."""
    directory, bundled = base / Path(model).expanduser(), _list_bundled_names()
    if (directory / METADATA_FILE).is_file():
        return str(directory)
    if model not in bundled:
        raise ValueError(
            f"'{model}' is neither a directory with a {METADATA_FILE} nor bundled ({', '.join(bundled)})"
        )
    return model


class VQSpec(DiscretePriorSpec):
    model: Annotated[str, AfterValidator(lambda model, info: _resolve_model(model, get_base_directory(info)))]

    def build_discrete(
        self,
        shape: Shape,
        categories: int | None,
        value_range: tuple[float, float] | None,
        device: torch.device,
    ) -> VQPrior:
        if categories:
            raise JobError("With a vq prior the unknown is a real image: leave out unknown.categories")
        try:
            prior = VQPrior(BUNDLED_DIRECTORY / self.model, value_range or (0.0, 1.0), device)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise JobError(
                f"Cannot use the model {self.model}: {' '.join(str(error).split())[:400]}"
            ) from None
        if squeeze_shape(shape) != squeeze_shape(prior.metadata.shape):
            raise JobError(
                f"{self.model} makes images of {list(squeeze_shape(prior.metadata.shape))}, not {list(shape)}"
            )
        return prior

    @staticmethod
    def list_bundled() -> list[tuple[str, str, str]]:
        """Return each bundled prior's name, size and description, for `zoapmc prior list`."""
        records = {name: VQMetadata.read(BUNDLED_DIRECTORY / name) for name in _list_bundled_names()}
        return [
            (name, "{1}×{2}".format(*metadata.shape), metadata.description)
            for name, metadata in records.items()
        ]
