"""Finding a diffusers model by bundled name, directory or hub id, and loading it without unpickling."""

import re
import shlex
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError

from zoapmc.errors import JobError
from zoapmc.spec import format_suggestion

from .denoiser import Denoiser, move_to_device
from .metadata import METADATA_FILE, PriorMetadata, read_json
from .schedules import build_schedule

BUNDLED_DIRECTORY = Path(__file__).parent / "weights"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
SCHEDULER_FILE = "scheduler_config.json"
INDEX_FILE = "model_index.json"
WEIGHTS_STEM = "diffusion_pytorch_model"
VARIANTS = (None, "fp16", "bf16")
"""In order of preference."""


def list_bundled_names() -> list[str]:
    return sorted(path.parent.name for path in BUNDLED_DIRECTORY.glob(f"*/{METADATA_FILE}"))


def resolve_model(model: str, base: Path) -> str:
    """Return `model` if it is a bundled name or hub id, else its directory resolved against `base`."""
    directory = base / Path(model).expanduser()
    # A directory of brain scans beside the job must not shadow the bundled prior of that name.
    if model in list_bundled_names() and not _find_component_file(directory, "unet", CONFIG_FILE).exists():
        return model
    if directory.is_dir():
        return str(directory)
    if directory.exists():
        raise ValueError(f"{directory} is a file; name the directory that holds the model")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not directory.parent.is_dir():
        return model
    if "/" in model or not list_bundled_names():
        raise ValueError(f"there is no directory {directory}")
    raise ValueError(
        f"'{model}' is neither a directory nor a bundled prior; "
        f"{format_suggestion(model, list_bundled_names())}"
    )


def fetch_model(model: str, revision: str | None = None, *, with_weights: bool = True) -> Path:
    """Return the directory of a resolved `model`. A hub model is downloaded once and then works offline."""
    if not is_on_hub(model):
        return BUNDLED_DIRECTORY / model
    from huggingface_hub import snapshot_download

    for variant in VARIANTS if with_weights else VARIANTS[:1]:
        weights = [
            *_get_weight_filenames(variant),
            f"{WEIGHTS_STEM}{f'.{variant}' if variant else ''}-*.safetensors",
        ]
        names = [CONFIG_FILE, *weights] if with_weights else [CONFIG_FILE]
        files = [INDEX_FILE, METADATA_FILE, SCHEDULER_FILE, f"scheduler/{SCHEDULER_FILE}"]
        files += [f"{part}{name}" for part in ("", "unet/") for name in names]
        try:
            directory = Path(snapshot_download(model, revision=revision, allow_patterns=files))
        except Exception as error:  # The hub client propagates its HTTP library's errors.
            reason = str(error).strip().partition("\n")[0]
            raise JobError(
                f"'{model}' is not a directory, and the Hugging Face hub did not supply it: {reason}"
            ) from None
        if _find_weights(directory) or _find_weights(directory / "unet"):
            break
    return directory


def is_on_hub(model: str) -> bool:
    return "/" in model and not Path(model).is_absolute()


def _get_weight_filenames(variant: str | None) -> tuple[str, str]:
    """Return the diffusers filenames of the shard index and of unsharded weights, for `variant`."""
    tag = f".{variant}" if variant else ""
    return f"{WEIGHTS_STEM}.safetensors.index{tag}.json", f"{WEIGHTS_STEM}{tag}.safetensors"


def _find_weights(directory: Path) -> tuple[Path, str | None] | None:
    """Return the weights file or shard index in `directory` and its variant, or None."""
    found = ((directory / name, variant) for variant in VARIANTS for name in _get_weight_filenames(variant))
    return next((pair for pair in found if pair[0].is_file()), None)


def _find_component_file(directory: Path, subdirectory: str, name: str) -> Path:
    """Return the path of `name` in the flat layout that `prior train` writes, else in a pipeline's."""
    flat, nested = directory / name, directory / subdirectory / name
    return nested if nested.exists() and not (flat.exists() and _find_weights(directory)) else flat


def _build_conversion_command(model: str, revision: str | None, directory: Path, unet: Path) -> str:
    download = ""
    if is_on_hub(model):
        local_directory = Path(model.partition("/")[2])
        revision_option = f" --revision {revision}" if revision else ""
        download, unet = (
            f"hf download {model}{revision_option} --local-dir {local_directory} && ",
            local_directory / unet.relative_to(directory),
        )
    code = (
        "import sys, diffusers; p = sys.argv[1]; diffusers.UNet2DModel.from_pretrained(p).save_pretrained(p)"
    )
    return f'{download}python -c "{code}" {shlex.quote(str(unet))}'


def _check_architecture(directory: Path) -> None:
    """Raise `JobError` unless the configuration in `directory` is of an unconditional pixel-space UNet."""
    config = _find_component_file(directory, "unet", CONFIG_FILE)
    index, settings = (read_json(path) if path.is_file() else {} for path in (directory / INDEX_FILE, config))
    pipeline = index.get("_class_name", "pipeline")
    if {"vae", "vqvae"} & set(index):
        raise JobError(
            f"it is a {pipeline} that works in an autoencoder's latent space, and a prior must be a "
            "UNet2DModel in pixel space"
        )
    if not (index or config.is_file()):
        raise JobError(f"it has no {CONFIG_FILE}")
    name = settings.get("_class_name", "model of another library") if settings else f"{pipeline} with no unet"
    if name != "UNet2DModel":
        raise JobError(f"it is a {name}, and a prior must be a UNet2DModel")
    if settings.get("num_class_embeds") or settings.get("class_embed_type"):
        raise JobError("it needs class labels, and a prior must be unconditional")


def load_model(
    model: str, device: torch.device, revision: str | None = None
) -> tuple[Denoiser, PriorMetadata]:
    directory = fetch_model(model, revision, with_weights=False)
    try:
        _check_architecture(directory)
    except JobError as error:
        raise JobError(f"Cannot use the model {model}: {error}") from None
    directory = fetch_model(model, revision)
    config, scheduler = (
        _find_component_file(directory, "unet", CONFIG_FILE),
        _find_component_file(directory, "scheduler", SCHEDULER_FILE),
    )
    found = _find_weights(config.parent)
    if not found:
        raise JobError(
            f"Cannot use the model {model}: it has no {WEIGHTS_FILE}. Pickled weights are never read. "
            "If it has .bin weights that you trust, convert them with this command, "
            "then set model to the directory:\n"
            + _build_conversion_command(model, revision, directory, config.parent)
        )
    try:
        if not scheduler.is_file():
            raise JobError(f"it has no {SCHEDULER_FILE}")
        weights, variant = found
        shards = read_json(weights).get("weight_map", {}).values() if weights.suffix == ".json" else ()
        if not all(shard.endswith(".safetensors") for shard in shards):
            raise JobError(f"{weights.name} lists files that are not safetensors")
        with torch.device("cpu"):
            return _load_cached(directory, config, scheduler, variant, device, weights.stat().st_mtime_ns)
    except (
        JobError,
        OSError,
        ValueError,
        TypeError,
        NotImplementedError,
        RuntimeError,
        SafetensorError,
    ) as error:
        reason = " ".join(str(error).split())[:400]
        raise JobError(f"Cannot use the model {model}: {reason}") from None


@lru_cache(maxsize=2)
def _load_cached(
    directory: Path, config: Path, scheduler: Path, variant: str | None, device: torch.device, _mtime_ns: int
) -> tuple[Denoiser, PriorMetadata]:
    """Load the denoiser and its metadata. Cached, so that the jobs of a batch share one network."""
    metadata = PriorMetadata.read(directory)
    schedule = build_schedule(read_json(scheduler))

    from diffusers import UNet2DModel

    unet, loading_info = UNet2DModel.from_pretrained(
        config.parent,
        variant=variant,
        use_safetensors=True,
        low_cpu_mem_usage=False,
        output_loading_info=True,
    )
    if loading_info["missing_keys"]:
        raise JobError(f"its weights lack {sorted(loading_info['missing_keys'])[0]}")
    if unet.config.out_channels not in (unet.config.in_channels, 2 * unet.config.in_channels):
        raise JobError("its input and output channels differ, and a prior must be unconditional")
    return Denoiser(
        move_to_device(unet.float().requires_grad_(False), device), schedule, metadata.periodic
    ), metadata
