"""An interferometer as a simulator."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from zoapmc.blackbox.simulator import Batch, BatchResult, Simulator
from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, wrap_file_errors
from zoapmc.problem.measurement import Observation, view_as_real_rows
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import Shape

from . import alignment, images, ring, table
from .closures import ClosureLikelihood, Closures
from .fourier import SkyFourier
from .synthetic import add_station_errors
from .units import TYPICAL_MEAN
from .visibilities import Visibilities


class BlackHole(Simulator):
    """Images are in Jy per pixel. `raw` holds the files' rows, and `fitted` the selected, averaged rows."""

    is_differentiable = True
    bounds = (0.0, math.inf)
    shape: Shape

    def __init__(
        self,
        raw: Visibilities,
        fitted: Visibilities,
        closures: Closures,
        shape: Shape,
        pixel_uas: float,
        flux: float,
        position: np.ndarray,
    ) -> None:
        self.raw, self.fitted, self.closures = raw, fitted, closures
        self.shape, self.pixel_uas, self.position = shape, pixel_uas, position
        self.value_range = (0.0, flux / (TYPICAL_MEAN * math.prod(shape)))
        self.fourier = SkyFourier(np.vstack([fitted.uv, [0, 0]]), shape, pixel_uas, closures.triangles.device)
        self.likelihood = ClosureLikelihood(closures, fitted, flux)
        self.observation = Observation(self.likelihood.data.cpu().numpy(), likelihood=self.likelihood)

    def evaluate(self, batch: Batch) -> BatchResult:
        return BatchResult(self.closures.compute_output(self.fourier(batch.inputs[DEFAULT_PART_NAME])))

    def read_field(self, source: ArrayFile, shape: Shape) -> np.ndarray:
        return images.read_image(source, shape, self.pixel_uas)

    def write_observation(self, x: np.ndarray, path: Path, rng: np.random.Generator | None) -> bool:
        if path.suffix.lower() not in table.SEPARATORS:
            if rng or path.suffix.lower() == ".uvfits":
                raise JobError("A synthetic observation is written as the EHT's .csv or .txt")
            return False
        if self.raw.band[0] != self.raw.band[-1]:
            raise JobError("A synthetic observation holds one band: name one measurement file at a time")
        fourier = SkyFourier(self.raw.uv, self.shape, self.pixel_uas, torch.device("cpu"))
        noiseless = replace(self.raw, value=fourier(torch.tensor(np.array([x], float)))[0].numpy())
        with wrap_file_errors("write", ArrayFile(file=path)):
            table.write_table(
                path, replace(noiseless, value=add_station_errors(noiseless, rng)) if rng else noiseless
            )
        return True

    def align_samples(self, samples: np.ndarray, reference: np.ndarray | None = None) -> np.ndarray:
        power = np.abs(self.fitted.value) ** 2
        weight = 1 / (power + np.median(power))
        dirty_image = self.fourier.apply_adjoint(np.append(weight * self.fitted.value / (weight @ power), 0))
        return alignment.align_samples(samples, reference, dirty_image)

    def compute_details(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "pixel_uas": np.array(self.pixel_uas),
            "position_deg": self.position,
            "uv": self.fitted.uv,
            "triangles": self.closures.triangles.cpu().numpy(),
            "quadrangles": self.closures.quadrangles.cpu().numpy(),
            "closures_inside": np.array(self.closures.outputs_closures),
            "phase_std": self.likelihood.std[0].cpu().numpy(),
            "log_amplitude_std": self.likelihood.std[1][:-1].cpu().numpy(),
        }

    def compute_metrics(self, samples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        mean = samples.mean(0)
        rows = torch.as_tensor(outputs, device=self.closures.triangles.device)
        fits = self.likelihood.compute_scores(view_as_real_rows(rows)) if len(rows) else {}
        return fits | {"flux_jy": float(mean.sum())} | ring.measure_ring(mean, self.pixel_uas)
