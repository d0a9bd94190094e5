"""The scanner as a simulator."""

from pathlib import Path

import numpy as np
import torch

from zoapmc.blackbox.simulator import Batch, BatchResult, Simulator
from zoapmc.formats.arrays import write_array
from zoapmc.problem.unknown import DEFAULT_PART_NAME

from .calibration import Calibration
from .coils import mix_coils, move_coils_first, restore_coil_axis
from .fourier import MaskedFourier


class MRI(Simulator):
    """mask · FFT(maps · image), on the whole centred grid, with any coils along `axis`."""

    is_differentiable = True
    calibration: Calibration | None = None

    def __init__(
        self, mask: np.ndarray, maps: np.ndarray | None, axis: int | None, device: torch.device
    ) -> None:
        self.shape, self.mask, self.axis, self.device = mask.shape, mask, axis, device
        self.maps = None if maps is None else torch.as_tensor(maps, device=device)
        self.fourier = MaskedFourier(mask, device)
        self.measured_mask = self.sampled = restore_coil_axis(
            np.array([mask] * (1 if maps is None else len(maps))), axis
        )
        indices = move_coils_first(np.arange(self.sampled.size).reshape(self.sampled.shape), axis)
        self.output_indices = torch.as_tensor(indices[:, mask].ravel(), device=device)

    def evaluate(self, batch: Batch) -> BatchResult:
        images = batch.inputs[DEFAULT_PART_NAME]
        if self.maps is not None:
            images = images[:, None] * self.maps.to(images.dtype.to_complex())
        values = self.fourier(images).flatten(1)
        grid = (values.new_zeros if batch.observed is None else values.new_empty)(
            len(values), self.sampled.size
        )
        return BatchResult(
            grid.scatter_(1, self.output_indices.expand_as(values), values).view(-1, *self.sampled.shape)
        )

    def write_observation(self, x: np.ndarray, path: Path, rng: np.random.Generator | None) -> bool:
        """Write k-space for the physical coils, by undoing the whitening of the simulator's output."""
        calibration = self.calibration
        if not calibration or np.array_equal(calibration.whitening, np.eye(len(calibration.whitening))):
            return False
        outputs = self.evaluate(
            Batch({DEFAULT_PART_NAME: torch.as_tensor(x, device=self.device)[None]})
        ).outputs
        assert outputs is not None
        kspace = move_coils_first(outputs[0].cpu().numpy(), self.axis)
        if rng:
            kspace += self.mask * (rng.normal(0, calibration.noise_std, (*kspace.shape, 2)) @ [1, 1j])
        write_array(
            path, restore_coil_axis(mix_coils(np.linalg.inv(calibration.whitening), kspace), self.axis)
        )
        return True

    def compute_details(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        if not self.calibration:
            return {}
        details = {"mask": self.mask, "zero_filled": self.calibration.zero_filled}
        if self.calibration.maps is not None:
            maps = mix_coils(np.linalg.inv(self.calibration.whitening), self.calibration.maps)
            details["coil_maps"] = maps.astype(np.complex64)
        return details

    def compute_metrics(self, samples: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        scores = {"undersampling": float(1 / self.mask.mean())}
        if self.calibration and self.observation and self.observation.held_out is not None:
            is_held_out = move_coils_first(self.observation.held_out, self.axis)[0]
            data, predicted = (
                np.linalg.solve(
                    self.calibration.whitening, move_coils_first(kspace, self.axis)[:, is_held_out]
                )
                for kspace in (self.observation.data, outputs.sum(0, where=self.observation.held_out))
            )
            error = np.linalg.norm(predicted / len(outputs) - data)
            scores["holdout_kspace_error"] = float(error / np.linalg.norm(data))
        return scores
