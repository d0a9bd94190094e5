"""The training run: its schedule, validation, checkpoints and result."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DModel
from filelock import FileLock, Timeout
from torch import Tensor

from zoapmc.errors import JobError, RunError
from zoapmc.formats.state import load_state, save_state, stored
from zoapmc.spec import validate_spec

from ..denoiser import Denoiser, move_to_device
from ..metadata import PriorMetadata
from ..schedules import EDM
from . import statistics
from .augment import BatchRandom
from .export import export_prior
from .optimizer import MuonOptimizer
from .recipe import NORM_GROUP_COUNT, Recipe
from .stacks import TrainingData

CHECKPOINT_FILE = "checkpoint.safetensors"
LOCK_FILE = ".lock"
CHECKPOINT_INTERVAL_SECONDS = 60
VALIDATION_COUNT = 20
WARMUP_STEPS = 50
SIGMA_MIN = 0.002
SIGMA_MAX = 80.0
KEYS_MUTABLE_ON_RESUME = {"steps", "minutes", "batch_cells", "learning_rate", "description", "card"}


@dataclass
class TrainingStatus:
    step: int = 0
    seconds: float = 0.0
    fraction: float = 0.0
    error: float = math.inf
    """The held-out denoising error divided by sigma: the geometric mean over sizes and noise levels."""
    validated_step: int = 0
    best_error: float = math.inf
    best_step: int = 0


@stored
class TrainingCheckpoint:
    identity: dict[str, Any]
    limits: dict[str, Any]
    status: dict[str, Any]
    sigma_data: float
    tensors: dict[str, Tensor]
    rng: dict[str, Tensor]
    """Generator states by device type: a state cannot be restored on another type."""


class Trainer:
    """Trains a prior from the recipe `settings`, whose paths are relative to `base`.

    `source` names the recipe in error messages.
    """

    def __init__(
        self,
        settings: dict[str, Any],
        base: Path,
        source: str,
        output: Path,
        device: torch.device,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        self.recipe = recipe = validate_spec(Recipe, settings, base, source)
        self.output, self.device, self.checkpoint = output, device, output / CHECKPOINT_FILE
        if output.exists() and not output.is_dir():
            raise JobError(f"{output} is a file; name a directory for the prior")
        self.data = TrainingData(recipe, device)
        with ExitStack() as exit_stack:
            exit_stack.enter_context(
                self._lock_output_directory(allow_nonempty=overwrite or (resume and self.checkpoint.exists()))
            )
            self._initialize()
            if resume and self.checkpoint.exists():
                self._restore_checkpoint()
            self._lock = exit_stack.pop_all()

    @contextmanager
    def _lock_output_directory(self, allow_nonempty: bool) -> Iterator[None]:
        """Lock the output directory. It must be unlocked, and empty unless `allow_nonempty`."""
        output = self.output
        output.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(output / LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise JobError(f"Another run is training in {output}") from None
        with lock:
            if not allow_nonempty and any(path.name != LOCK_FILE for path in output.iterdir()):
                advice = "--resume to train it further" if self.checkpoint.exists() else "another directory"
                raise JobError(
                    f"{output} is not empty. Use {advice}, or --overwrite to replace the prior in it"
                )
            yield

    def _initialize(self) -> None:
        recipe, device = self.recipe, self.device
        self.rng = torch.Generator(device).manual_seed(recipe.seed)
        self.statistics, std = statistics.compute_data_statistics(self.data, recipe.periodic, self.rng)
        self.typical_noise = recipe.typical_noise or std / 2
        mean_square = std**2 + sum(m**2 for m in self.statistics["mean"]) / self.data.channels
        self.schedule = EDM(SIGMA_MIN, SIGMA_MAX, float(f"{math.sqrt(mean_square):.2g}"))
        self.denoiser = Denoiser(
            move_to_device(self._build_network(), device), self.schedule, recipe.periodic
        )
        self.optimizer = MuonOptimizer(self.denoiser)
        self.best_weights = self.optimizer.state["average"].clone()
        self.status = TrainingStatus()

    def _build_network(self) -> Any:
        view, levels = self.data.views[0], len(self.recipe.widths)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.recipe.seed)
            unet: Any = UNet2DModel(
                sample_size=view.height if view.height == view.width else (view.height, view.width),
                in_channels=self.data.channels,
                out_channels=self.data.channels,
                block_out_channels=tuple(self.recipe.widths),
                down_block_types=("DownBlock2D",) * levels,
                up_block_types=("UpBlock2D",) * levels,
                layers_per_block=1,
                norm_num_groups=NORM_GROUP_COUNT,
                add_attention=False,
            )
        torch.nn.init.zeros_(unet.conv_out.weight)
        torch.nn.init.zeros_(unet.conv_out.bias)
        return unet.requires_grad_(False)

    def run(self, report: Callable[[TrainingStatus], None] = lambda status: None) -> PriorMetadata:
        """Train to the recipe's limit and write the prior. An interrupted run saves its checkpoint."""
        with self._lock:
            self._train(report)
            return self._export()

    def _train(self, report: Callable[[TrainingStatus], None]) -> None:
        status = self.status
        started, saved = time.monotonic() - status.seconds, status.seconds
        status.fraction = self.recipe.compute_progress(status.step, status.seconds)
        try:
            while status.fraction < 1:
                self._step()
                before, status.seconds = status.fraction, time.monotonic() - started
                status.fraction = self.recipe.compute_progress(status.step, status.seconds)
                is_validation_due = int(status.fraction * VALIDATION_COUNT) > int(before * VALIDATION_COUNT)
                if is_validation_due and status.step >= status.validated_step + WARMUP_STEPS:
                    self._validate()
                if status.seconds > saved + CHECKPOINT_INTERVAL_SECONDS:
                    saved = status.seconds
                    self._save_checkpoint()
                report(status)
            self._validate()
        except KeyboardInterrupt:
            self._save_checkpoint()
            raise KeyboardInterrupt("Add --resume to continue training.") from None
        except torch.OutOfMemoryError:
            raise RunError("Training does not fit in the GPU's memory; lower batch_cells or crop") from None
        self._save_checkpoint()

    def _step(self) -> None:
        status, step_cycle = self.status, self.data.step_cycle
        clean = step_cycle[status.step % len(step_cycle)].draw(self.rng)
        random = BatchRandom(len(clean), self.rng)
        # Four fifths of the noise levels are drawn where denoising is hard; the rest cover the whole range.
        typical_log_sigma = math.log(self.typical_noise) + 1.5 * random.normal(1, 1, 1)
        uniform_log_sigma = random.log_scale((SIGMA_MIN, SIGMA_MAX))
        sigma = (
            torch.where(random.bernoulli(0.2), uniform_log_sigma, typical_log_sigma)
            .exp()
            .clamp(SIGMA_MIN, SIGMA_MAX)
            .flatten()
        )
        learning_rate = self.recipe.learning_rate * min((status.step + 1) / WARMUP_STEPS, 1 - status.fraction)
        self.optimizer.step(clean, sigma, random.normal(*clean.shape[1:]), learning_rate)
        status.step += 1

    def _compute_errors(self, weights: Tensor) -> Tensor:
        """Load `weights` into the denoiser and return its errors, as (views, noise levels)."""
        self.optimizer.load_weights(self.denoiser, weights)
        return torch.stack(
            [statistics.compute_denoising_errors(self.denoiser, view) for view in self.data.views]
        )

    def _validate(self) -> None:
        status, average = self.status, self.optimizer.state["average"]
        status.error = float(
            (self._compute_errors(average) / torch.tensor(statistics.VALIDATION_SIGMAS)).log().mean().exp()
        )
        status.validated_step = status.step
        if not math.isfinite(status.error):
            raise RunError("Training diverged; lower learning_rate")
        if status.error < status.best_error:
            status.best_error, status.best_step = status.error, status.step
            self.best_weights.copy_(average)

    def _get_resume_key(self) -> dict[str, Any]:
        """Return the settings that must be unchanged on resume. Data are identified by checksum, not path."""
        settings = self.recipe.model_dump(mode="json", exclude=KEYS_MUTABLE_ON_RESUME)
        sizes = [stack.sizes for stack in self.recipe.data]
        return settings | {"data": self.data.checksums, "sizes": sizes}

    def _get_state_tensors(self) -> dict[str, Tensor]:
        return self.optimizer.state | {"best": self.best_weights}

    def _save_checkpoint(self) -> None:
        saved = TrainingCheckpoint(
            identity=self._get_resume_key(),
            limits=self.recipe.model_dump(include={"steps", "minutes"}),
            status=asdict(self.status),
            sigma_data=self.schedule.sigma_data,
            tensors=self._get_state_tensors(),
            rng={self.device.type: self.rng.get_state()},
        )
        save_state(saved, self.checkpoint)

    def _restore_checkpoint(self) -> None:
        saved = load_state(self.checkpoint, torch.device("cpu"))
        if not isinstance(saved, TrainingCheckpoint):
            raise JobError(f"{self.checkpoint} is not from zoapmc prior train")
        changed = [key for key, value in saved.identity.items() if self._get_resume_key()[key] != value]
        if changed:
            raise JobError(f"Cannot resume {self.output}: it was trained with different {', '.join(changed)}")
        if not (self.recipe.steps or self.recipe.minutes):
            self.recipe = self.recipe.model_copy(update=saved.limits)
        for name, tensor in self._get_state_tensors().items():
            tensor.copy_(saved.tensors[name])
        self.status, self.schedule.sigma_data = TrainingStatus(**saved.status), saved.sigma_data
        if self.device.type in saved.rng:
            self.rng.set_state(saved.rng[self.device.type])

    def _export(self) -> PriorMetadata:
        errors, status = self._compute_errors(self.best_weights.half().float()), self.status
        on_gpu = self.device.type == "cuda"
        metadata = PriorMetadata(
            description=self.recipe.description,
            range=self.data.range,
            units=self.data.units,
            periodic=self.recipe.periodic,
            bfloat16_from=statistics.find_min_bfloat16_sigma(self.denoiser, self.data),
            **self.statistics,
            training={
                "parameters": len(self.best_weights),
                "fields": self.data.field_count,
                "steps": status.step,
                "best_step": status.best_step,
                "seconds": round(status.seconds, 1),
                "device": torch.cuda.get_device_name(self.device) if on_gpu else "the CPU",
                "noise_levels": statistics.VALIDATION_SIGMAS,
                "errors": {
                    view.label: row.double().round(decimals=5).tolist()
                    for view, row in zip(self.data.views, errors, strict=True)
                },
            },
        )
        export_prior(self.output, self.denoiser, self.schedule, metadata, self.recipe.card, self.data.views)
        return metadata
