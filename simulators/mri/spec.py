"""The `mri` section of a job."""

import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt

from zoapmc.blackbox.simulator import Simulator, SimulatorContext, SimulatorSpec
from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.problem.measurement import Observation
from zoapmc.spec import Shape, squeeze_shape

from ..common import get_image_shape
from .calibration import calibrate
from .coils import find_calibration_region, find_coil_axis, mix_coils, move_coils_first, restore_coil_axis
from .files import Scan, read_scan
from .fourier import compute_radial_frequency
from .masks import PATTERNS
from .simulator import MRI

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from zoapmc.result import Result

LITERAL_FIRST = Field(union_mode="left_to_right")


def _parse_phase_flag(value: Any) -> Any:
    return ("none", "estimate")[value] if isinstance(value, bool) else value


class MRISpec(SimulatorSpec):
    reads_measurement: ClassVar[bool] = True

    mask: Annotated[Literal["radial", "cartesian"] | ArrayFile | None, LITERAL_FIRST] = None
    """By default, the points present in the measurement; with no measurement, radial."""
    undersample: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    """The undersampling factor of a named mask; 4 by default."""
    coil_maps: Annotated[Literal["estimate"] | ArrayFile, LITERAL_FIRST] = "estimate"
    coil_axis: int | None = None
    phase: Annotated[
        Literal["auto", "estimate", "none"] | ArrayFile, LITERAL_FIRST, BeforeValidator(_parse_phase_flag)
    ] = "auto"
    """`auto` estimates it, unless the data are those of a real image. A file holds radians."""
    slice: NonNegativeInt | None = None
    slice_axis: int | None = None
    """The slice axis of an array file. By default 0, if the unknown has three axes."""

    def split_into_slices(self, measurement: list[ArrayFile], shape: Shape | None) -> list[Self]:
        if self.slice is not None or len(measurement) != 1 or (shape is not None and len(shape) != 3):
            return []
        axis = 0 if shape and self.slice_axis is None else self.slice_axis
        count = read_scan(measurement[0], None, axis).slices
        if shape and shape[0] != count:
            raise JobError(
                f"{measurement[0].file} has {count} slices, but unknown.shape asks for {shape[0]}. "
                "For an array file, name their axis as simulator.slice_axis."
            )
        if count == 1 and not shape:
            return []
        return [self.model_copy(update={"slice": index, "slice_axis": axis}) for index in range(count)]

    def build(self, context: SimulatorContext) -> Simulator:
        if any(len(shape) == 3 for shape in context.shapes.values()):
            raise JobError(
                "The mri simulator runs one 2-D slice at a time. Only solve and check take a stack, and with "
                "no simulator.slice."
            )
        shape = get_image_shape(context, self.type, allow_complex=True)
        if len(context.measurement) > 1:
            raise JobError("The mri simulator takes one measurement file")
        if context.measurement:
            return self._build_from_scan(context, shape)
        if shape is None:
            raise JobError("The mri simulator needs unknown.shape or a measurement")
        maps, axis = self._read_supplied_maps(shape, self.coil_axis)
        return MRI(self._build_mask(shape), maps, axis, context.device)

    def _build_from_scan(self, context: SimulatorContext, shape: Shape | None) -> MRI:
        (source,), section = context.measurement, context.measurement_spec
        scan = read_scan(source, self.slice, self.slice_axis)
        if not np.iscomplexobj(scan.kspace):
            raise JobError(f"{source.file} holds real numbers, but k-space is complex")
        declared_axis = self.coil_axis if scan.coil_axis is None else scan.coil_axis
        axis = find_coil_axis(scan.kspace.shape, declared_axis, shape, str(source.file))
        kspace = move_coils_first(scan.kspace, axis).astype(complex)
        if shape not in (None, kspace.shape[1:]):
            raise JobError(f"{source.file} is for images of {kspace.shape[1:]}, but unknown.shape is {shape}")
        shape = kspace.shape[1:]

        sampled = ~np.isnan(kspace).any(0) & kspace.any(0)
        mask = self._build_mask(shape) if self.mask or self.undersample else sampled
        sampled = sampled & mask
        if section and section.mask:
            sampled &= move_coils_first(
                np.nan_to_num(section.mask.read(squeeze_shape(scan.kspace.shape))), axis
            ).all(0)
        kspace = np.where(sampled, kspace, 0)
        if not sampled.any() or not np.isfinite(kspace).all():
            raise JobError(f"{source.file} has no data on the mask, or has infinite values there")
        magnitude = np.linalg.norm(kspace, axis=0)
        if magnitude.max() > 10 * magnitude[compute_radial_frequency(shape) < 0.25].max():
            raise JobError(
                f"{source.file} peaks far from its middle: k-space must be centred, as by fftshift"
            )
        is_held_out = _select_held_out(sampled, section.holdout if section else 0, context.seed)

        maps, _ = self._read_supplied_maps(shape, None, (len(kspace), axis), scan)
        if len(kspace) > 1 and self.coil_maps == "estimate" and self.phase not in ("auto", "estimate"):
            raise JobError(
                "Estimated coil maps have an arbitrary phase, so simulator.phase must be estimated too"
            )
        noise_std = section.noise_std if section else None
        # A complex unknown includes the phase.
        has_complex_unknown = context.complex_parts and self.phase == "auto"
        calibration = calibrate(
            kspace * ~is_held_out,
            sampled & ~is_held_out,
            maps,
            "none" if has_complex_unknown or isinstance(self.phase, ArrayFile) else self.phase,
            noise_std if isinstance(noise_std, float) else scan.noise,
            allow_whitening=noise_std in (None, "estimate") and not (section and section.covariance),
            reference=scan.reference,
        )
        simulator = MRI(mask, calibration.maps, axis, context.device)
        simulator.calibration, simulator.value_range = calibration, (0.0, calibration.max_intensity)
        simulator.observation = Observation(
            restore_coil_axis(np.where(sampled, mix_coils(calibration.whitening, kspace), np.nan), axis),
            calibration.noise_std,
            held_out=restore_coil_axis(np.broadcast_to(is_held_out, kspace.shape), axis)
            if is_held_out.any()
            else None,
        )
        coils = (
            "one coil"
            if axis is None
            else f"{len(kspace)} coils on the {('first', 'middle', 'last')[axis]} axis"
        )
        summary = f"K-space of {shape[0]} × {shape[1]}, {sampled.mean():.0%} sampled, with {coils}."
        slice_notes = [f"Slice {scan.slice} of {scan.slices}, counted from 0."] * (scan.slices > 1)
        simulator.notes = [*slice_notes, *scan.notes, summary, *calibration.notes]
        return simulator

    def _read_supplied_maps(
        self,
        shape: Shape,
        axis: int | None,
        coil_layout: tuple[int, int | None] | None = None,
        scan: Scan | None = None,
    ) -> tuple[np.ndarray | None, int | None]:
        """Return the job's coil maps times its phase, and their coil axis.

        `coil_layout` is the scan's coil count and coil axis.
        """
        maps = None
        if isinstance(self.coil_maps, ArrayFile):
            stored, name = self.coil_maps.read(), str(self.coil_maps.file)
            if scan and stored.size == scan.slices * scan.kspace.size:
                stored = _select_slice(stored, scan, self.slice_axis or 0)
            stored = stored.squeeze()
            if coil_layout:
                layouts = {
                    restore_coil_axis(np.empty((coil_layout[0], *shape), bool), end).shape: end
                    for end in (0, 2, coil_layout[1])
                }
                if stored.shape not in layouts:
                    raise JobError(
                        f"{name} has the shape {stored.shape}, not {coil_layout[0]} coil maps of {shape}"
                    )
                axis = layouts[stored.shape]
            else:
                axis = find_coil_axis(stored.shape, axis, shape, name)
            maps = move_coils_first(stored, axis)
            if maps.shape[1:] != shape or not np.isfinite(maps).all() or not maps.any():
                raise JobError(f"{name} should hold coil maps of {shape} that are finite, and not all zero")
        if isinstance(self.phase, ArrayFile):
            if scan and scan.slices > 1 and self.phase.read().size > math.prod(shape):
                angle = self.phase.read((scan.slices, *shape))[scan.slice]
            else:
                angle = self.phase.read(shape)
            if np.iscomplexobj(angle) or not np.isfinite(angle).all():
                raise JobError(f"{self.phase.file} should hold the phase in radians")
            maps = np.exp(1j * angle)[None] * (1 if maps is None else maps)
        return maps, axis if isinstance(self.coil_maps, ArrayFile) else None

    def _build_mask(self, shape: Shape) -> np.ndarray:
        if not isinstance(self.mask, ArrayFile):
            return PATTERNS[self.mask or "radial"](shape, self.undersample or 4)
        if self.undersample:
            raise JobError("simulator.undersample applies to the radial and cartesian masks, not to a file")
        mask = self.mask.read(shape)
        if not np.isin(mask, (0, 1, 255)).all() or not mask.any():
            raise JobError(f"{self.mask.file}: a mask holds 1 where k-space is sampled and 0 elsewhere")
        return mask.astype(bool)

    @classmethod
    def build_figures(cls, result: "Result") -> "dict[str, Figure]":
        from .figures import plot_comparison

        return {"Beside zero-filling": plot_comparison(result)} if result.details else {}


def _select_slice(maps: np.ndarray, scan: Scan, axis: int) -> np.ndarray:
    """Return the slice of `maps` for `scan`. Maps without that `axis` are unchanged, and rejected later."""
    has_slices = -maps.ndim <= axis < maps.ndim and maps.shape[axis] == scan.slices
    return maps.take([scan.slice], axis) if has_slices else maps


def _select_held_out(sampled: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Select `fraction` of the `sampled` points, the same in every coil, outside the calibration region."""
    candidates = np.flatnonzero(sampled & ~find_calibration_region(sampled))
    count = math.ceil(fraction * sampled.sum())
    if count > len(candidates):
        raise JobError(
            f"measurement.holdout: only {len(candidates)} points lie outside the centre of k-space"
        )
    is_held_out = np.zeros(sampled.shape, bool)
    is_held_out.flat[np.random.default_rng(seed).choice(candidates, count, replace=False)] = True
    return is_held_out
