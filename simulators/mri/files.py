"""One slice of k-space, from an array file, a fastMRI-style HDF5 file or an ISMRMRD file."""

from dataclasses import dataclass, replace
from typing import Any
from xml.etree import ElementTree

import h5py
import numpy as np

from zoapmc.errors import import_extra
from zoapmc.formats.array_utils import check_size
from zoapmc.formats.arrays import ArrayFile, detect_format, wrap_file_errors

from .fourier import to_image, to_kspace

NON_IMAGING_FLAGS = (
    "NOISE_MEASUREMENT",
    "NAVIGATION_DATA",
    "PHASECORR_DATA",
    "HPFEEDBACK_DATA",
    "DUMMYSCAN_DATA",
    "RTFEEDBACK_DATA",
    "SURFACECOILCORRECTIONSCAN_DATA",
    "PHASE_STABILIZATION_REFERENCE",
    "PHASE_STABILIZATION",
)


@dataclass(frozen=True)
class Scan:
    kspace: np.ndarray
    """Centred, with zero or NaN where nothing was sampled."""
    coil_axis: int | None = None
    """None unless the file format specifies it."""
    noise: np.ndarray | None = None
    """A noise-only scan, (coils, samples), scaled to the noise level of `kspace`."""
    notes: tuple[str, ...] = ()
    reference: np.ndarray | None = None
    """A separate calibration scan on the grid of `kspace`, with another contrast but the same coils."""
    slice: int = 0
    slices: int = 1
    """The number of slices in the file; `slice` is the index of this one."""


def read_scan(source: ArrayFile, index: int | None, axis: int | None = None) -> Scan:
    """Read slice `index` of `source`, by default the middle one. `axis` is an array file's slice axis."""
    with wrap_file_errors("read", source):
        if source.file.suffix.lower() == ".mrd" or detect_format(source) == "hdf5":
            with h5py.File(source.file) as file:
                if f"{source.key or 'dataset'}/xml" in file:
                    return _read_ismrmrd(source, index, file)
                if source.key in (None, "kspace") and "kspace" in file:
                    has_slices = (
                        file["kspace"].ndim == 4 or "ismrmrd_header" in file or "reconstruction_esc" in file
                    )
                    if has_slices and file["kspace"].dtype.kind == "c":
                        return _read_fastmri(file, index)
                    source = source.model_copy(update={"key": "kspace"})
        if axis is None and index is not None:
            raise ValueError(
                "simulator.slice applies only to fastMRI and ISMRMRD files, or with a slice_axis"
            )
        kspace = source.read()
        if axis is None:
            return Scan(kspace)
        if not -kspace.ndim <= axis < kspace.ndim:
            raise ValueError(f"simulator.slice_axis is {axis}, but its shape is {kspace.shape}")
        index = _choose_slice(kspace.shape[axis], index)
        return Scan(kspace.take([index], axis), slice=index, slices=kspace.shape[axis])


def _choose_slice(count: int, index: int | None) -> int:
    index = count // 2 if index is None else index
    if index >= count:
        raise ValueError(f"simulator.slice is {index}, but its slices are numbered 0 to {count - 1}")
    return index


def _read_fastmri(file: h5py.File, index: int | None) -> Scan:
    """Read slice `index` of the dataset `kspace`, of shape (slices, [coils,] readout, lines)."""
    dataset = file["kspace"]
    if dataset.ndim not in (3, 4):
        raise ValueError(
            f"fastMRI k-space has a slice axis and perhaps a coil axis, not the shape {dataset.shape}"
        )
    check_size(dataset.shape[1:], dataset.dtype)
    index = _choose_slice(len(dataset), index)
    kspace = dataset[index].reshape(-1, *dataset.shape[-2:])
    if "mask" in file:
        kspace = kspace * (file["mask"][()] != 0)
    scan = Scan(kspace, 0, slice=index, slices=len(dataset))
    if "ismrmrd_header" not in file:
        return scan
    return _remove_oversampling(scan, ElementTree.fromstring(file["ismrmrd_header"][()]))


def _read_ismrmrd(source: ArrayFile, index: int | None, file: h5py.File) -> Scan:
    ismrmrd, group = import_extra("ismrmrd", "mri"), source.key or "dataset"
    header = ElementTree.fromstring(file[group]["xml"][0])
    if (
        header.findtext(".//{*}trajectory") != "cartesian"
        or _read_int(header, "encodedSpace/matrixSize/z", 1) > 1
    ):
        raise ValueError("only 2-D Cartesian scans can be read")
    if "data" not in file[group]:
        raise ValueError("it holds no imaging data")
    # Select lines by their headers, so that reading one slice does not read the others' data.
    line_headers = file[group]["data"].fields("head")[:]
    bits = {name: np.uint64(1 << getattr(ismrmrd, f"ACQ_IS_{name}") - 1) for name in NON_IMAGING_FLAGS}
    is_imaging = (line_headers["flags"] & np.bitwise_or.reduce([*bits.values()]) == 0) & (
        line_headers["encoding_space_ref"] == 0
    )
    if not is_imaging.any():
        raise ValueError("it holds no imaging data")
    slices = np.unique(line_headers["idx"]["slice"][is_imaging])
    index = _choose_slice(len(slices), index)
    is_selected = is_imaging & (line_headers["idx"]["slice"] == slices[index])
    with ismrmrd.Dataset(source.file, group, mode="r") as dataset:
        noise, lines = (
            [dataset.read_acquisition(i) for i in np.flatnonzero(selection).tolist()]
            for selection in (line_headers["flags"] & bits["NOISE_MEASUREMENT"], is_selected)
        )
    lines, references = _split_reference_lines(lines, header)
    if len({(a.idx.contrast, a.idx.phase, a.idx.repetition, a.idx.set) for a in lines}) > 1:
        raise ValueError("it holds several contrasts, phases, repetitions or sets; only one can be imaged")
    if any(a.is_flag_set(ismrmrd.ACQ_IS_REVERSE) for a in lines):
        raise ValueError("echo-planar scans cannot be read")

    rows, columns = (_read_int(header, f"encodedSpace/matrixSize/{axis}", 0) for axis in "xy")
    # Some converters omit the oversampling from the matrix size. A small excess is only a margin.
    if len(readout := _get_readout(lines[0])[1]) > 1.1 * rows:
        rows = 2 * max(-readout[0], readout[-1] + 1)
    shape = (lines[0].active_channels, int(rows), columns)
    check_size(shape, complex)
    kspace, averages = _grid_lines(
        lines, shape, _read_int(header, "kspace_encoding_step_1/center", columns // 2)
    )
    samples = reference = None
    if noise:
        # Noise power is proportional to bandwidth, and inversely to the number of averages. The receiver's
        # filter passes only a fraction of a noise scan's band, but all of the image's.
        dwell_ratio = (noise[0].sample_time_us or 1) / (
            lines[0].sample_time_us or noise[0].sample_time_us or 1
        )
        bandwidth_fraction = _read_float(header, "relativeReceiverNoiseBandwidth") or 1
        samples = np.hstack([a.data for a in noise]) * np.sqrt(dwell_ratio / bandwidth_fraction / averages)
    if references:
        steps = [a.idx.kspace_encode_step_1 for a in references]
        reference, _ = _grid_lines(references, shape, (min(steps) + max(steps) + 1) // 2)
    return _remove_oversampling(Scan(kspace, 0, samples, (), reference, index, len(slices)), header)


def _split_reference_lines(lines: list[Any], header: ElementTree.Element) -> tuple[list[Any], list[Any]]:
    """Split `lines` into imaging and separate calibration lines. Integrated calibration is imaging."""
    ismrmrd = import_extra("ismrmrd", "mri")
    imaging: list[Any] = []
    calibration: list[Any] = []
    for line in lines:
        is_both = line.is_flag_set(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING)
        is_calibration = line.is_flag_set(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION) and not is_both
        (calibration if is_calibration else imaging).append(line)
    mode = header.findtext(".//{*}calibrationMode")
    steps = [{line.idx.kspace_encode_step_1 for line in group} for group in (imaging, calibration)]
    is_separate = mode in ("separate", "external") or (mode in (None, "other") and steps[0] & steps[1])
    return (imaging, calibration) if is_separate and imaging else (lines, [])


def _get_readout(line: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples of `line` that are not discarded, and their offsets from the k-space centre."""
    kept = np.arange(line.discard_pre, line.number_of_samples - line.discard_post)
    return line.data[:, kept], kept - (line.center_sample or line.number_of_samples // 2)


def _grid_lines(lines: list[Any], shape: tuple[int, int, int], center_step: int) -> tuple[np.ndarray, float]:
    """Return `lines` averaged on a grid of `shape`, and the median number of averages.

    `center_step` is the encoding step of the central line.
    """
    _, rows, columns = shape
    total, count = np.zeros(shape, complex), np.zeros((rows, columns))
    for line in lines:
        data, offsets = _get_readout(line)
        row, column = offsets + rows // 2, line.idx.kspace_encode_step_1 + columns // 2 - center_step
        if not 0 <= column < columns:
            raise ValueError("a line lies outside the encoded matrix")
        inside = (row >= 0) & (row < rows)
        total[:, row[inside], column] += data[:, inside]
        count[row[inside], column] += 1
    return total / count.clip(1), float(np.median(count[count > 0]))


def _read_float(header: ElementTree.Element, path: str, default: float = 0) -> float:
    return float(header.findtext(".//{*}" + path.replace("/", "/{*}")) or default)


def _read_int(header: ElementTree.Element, path: str, default: int) -> int:
    return int(_read_float(header, path, default))


def _remove_oversampling(scan: Scan, header: ElementTree.Element) -> Scan:
    """Crop the readout oversampling, usually 2×, that `header` gives in millimetres or else in pixels."""
    rows, spaces = scan.kspace.shape[1], ("encodedSpace", "reconSpace")
    encoded, reconstructed = (_read_float(header, f"{space}/fieldOfView_mm/x") for space in spaces)
    if encoded > reconstructed > 0:
        kept = round(rows * reconstructed / encoded)
    else:
        kept = min(_read_int(header, f"{space}/matrixSize/x", rows) or rows for space in spaces)
    if not 0 < kept < rows:
        return scan
    start = rows // 2 - kept // 2
    nearest = rows // 2 + (np.arange(kept) - kept // 2) * rows // kept

    def crop_readout(kspace: np.ndarray) -> np.ndarray:
        sampled = kspace[:, nearest.clip(0)].any(0)
        return np.asarray(to_kspace(to_image(kspace)[:, start : start + kept]) * sampled)

    return replace(
        scan,
        kspace=crop_readout(scan.kspace),
        reference=None if scan.reference is None else crop_readout(scan.reference),
        notes=(*scan.notes, f"The readout is cropped from {rows} to {kept} pixels, as the header asks."),
    )
