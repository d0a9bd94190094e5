"""Writing a trained prior: a flat diffusers directory, its metadata, a sample preview and a model card."""

import math
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from diffusers import EDMEulerScheduler
from matplotlib.figure import Figure
from torch import Tensor

from ..denoiser import Denoiser
from ..metadata import METADATA_FILE, PriorMetadata
from ..schedules import EDM
from .stacks import ResizedStack

PREVIEW_FILE = "samples.png"
MODEL_CARD_FILE = "README.md"
PREVIEW_COLUMN_COUNT = 6


def export_prior(
    output_directory: Path,
    denoiser: Denoiser,
    schedule: EDM,
    metadata: PriorMetadata,
    card: str,
    views: list[ResizedStack],
) -> None:
    """Write the prior's files to `output_directory`, each one atomically."""
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=".writing-") as name:
        staging = Path(name)
        unet = denoiser.cast(torch.float16).unet.to("cpu", memory_format=torch.contiguous_format)
        unet.save_pretrained(staging, safe_serialization=True)
        scheduler: Any = EDMEulerScheduler(schedule.sigma_min, schedule.sigma_max, schedule.sigma_data)
        scheduler.save_pretrained(staging)
        (staging / METADATA_FILE).write_text(metadata.model_dump_json() + "\n", encoding="utf-8")
        (staging / MODEL_CARD_FILE).write_text(
            _format_model_card(output_directory.resolve().name, metadata, card), encoding="utf-8"
        )
        _plot_samples(denoiser, views).savefig(staging / PREVIEW_FILE, dpi=80)
        mode = (staging / METADATA_FILE).stat().st_mode
        for path in list(staging.iterdir()):
            # safetensors creates owner-only files regardless of the umask.
            path.chmod(mode)
            path.replace(output_directory / path.name)


@torch.no_grad()
def sample_probability_flow(denoiser: Denoiser, noise: Tensor, steps: int = 32) -> Tensor:
    """Integrate the probability flow ODE from `noise` by a second-order multistep rule (DPM-Solver++ 2M)."""
    schedule = denoiser.schedule
    sigmas = torch.logspace(math.log10(schedule.sigma_max), math.log10(schedule.sigma_min), steps).tolist()
    x, previous = noise * schedule.sigma_max, None
    for sigma, next_sigma in pairwise(sigmas):
        denoised = denoiser(x, x.new_full((len(x),), sigma))
        target = denoised if previous is None else 1.5 * denoised - 0.5 * previous
        x, previous = target.lerp(x, next_sigma / sigma), denoised
    return x


def _plot_samples(denoiser: Denoiser, views: list[ResizedStack]) -> Figure:
    """Plot held-out fields above samples, at up to three sizes."""
    views = sorted(views, key=lambda view: view.height)
    views = list(dict.fromkeys([views[0], views[len(views) // 2], views[-1]]))
    rows = {"held out": views[-1].get_validation_fields(PREVIEW_COLUMN_COUNT)}
    for view in views:
        rng = torch.Generator(view.device).manual_seed(0)
        shape = (PREVIEW_COLUMN_COUNT, rows["held out"].shape[1], view.height, view.width)
        noise = torch.randn(shape, generator=rng, device=view.device)
        rows[f"samples, {view.label}"] = torch.cat(
            [sample_probability_flow(denoiser, z) for z in noise.split(view.batch_size)]
        )
    low, high = rows["held out"].aminmax()
    figure = Figure(figsize=(1.8 * PREVIEW_COLUMN_COUNT, 1.8 * len(rows)), layout="constrained")
    for axes, (label, fields) in zip(
        figure.subplots(len(rows), PREVIEW_COLUMN_COUNT), rows.items(), strict=True
    ):
        axes[0].set_ylabel(label)
        for column, axis in enumerate(axes):
            axis.set(xticks=[], yticks=[], frame_on=False)
            if column < len(fields):
                image = ((fields[column] - low) / (high - low)).clamp(0, 1).movedim(0, 2).cpu().numpy()
                axis.imshow(image if image.shape[2] == 3 else image[..., 0], cmap="gray", vmin=0, vmax=1)
    return figure


def _format_model_card(name: str, metadata: PriorMetadata, card: str) -> str:
    training, (low, high), (network_low, network_high) = (
        metadata.training,
        metadata.range,
        metadata.units or EDM.units,
    )
    levels = training["noise_levels"]
    table = [["Size", *(f"σ = {level:g}" for level in levels)], ["---"] * (1 + len(levels))]
    table += [[size, *(f"{error:.4f}" for error in errors)] for size, errors in training["errors"].items()]
    sections = [
        "---\nlibrary_name: diffusers\ntags: [unconditional-image-generation, zoapmc]\n---",
        f"# {name}",
        metadata.description or "A diffusion prior, trained with `zoapmc prior train`.",
        f"![Held-out fields and samples]({PREVIEW_FILE})",
        card.strip(),
        "## Model",
        f"A `UNet2DModel` of {training['parameters']:,} parameters, with an `EDMEulerScheduler`. "
        f"Its units of {network_low:g} and {network_high:g} "
        f"stand for the physical values {low:g} and {high:g}."
        + (" Fields are periodic: zoapmc wraps their edges before it calls the network." * metadata.periodic),
        "## Training",
        f"{training['steps']:,} steps on {training['fields']:,} fields, "
        f"in {training['seconds'] / 60:.1f} minutes on {training['device']}. "
        f"The weights are the moving average at step {training['best_step']:,}, "
        "which did best on the held-out fields.",
        "Root mean square error of the denoised held-out fields, in network units:",
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
