"""Stokes I from a UVFITS file (AIPS Memo 117)."""

import gzip
import re
from pathlib import Path
from typing import Any

import numpy as np

from zoapmc.errors import import_extra
from zoapmc.formats.array_utils import check_size

from .visibilities import Visibilities

TOTAL_INTENSITY_CODES = (1, -1, -2, -5, -6)
"""The codes of I, RR, LL, XX and YY."""


def is_fits(path: Path) -> bool:
    """Return True if `path` starts with the FITS signature. UVFITS files have no reliable extension."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        return bool(file.read(9) == b"SIMPLE  =")


def read_uvfits(path: Path) -> tuple[Visibilities, dict[str, float]]:
    """Return the visibilities and any source position. Each IF is a band; channels and feeds are averaged."""
    fits = import_extra("astropy.io.fits", "astro")
    with fits.open(path, memmap=False) as file:
        if not isinstance(file[0], fits.GroupsHDU):
            raise ValueError("it is a FITS file without visibilities")
        check_size([file[0].size], "uint8", None if path.suffix == ".gz" else path.stat().st_size)
        header, groups = file[0].header, file[0].data
        axes = _read_axes(header)
        value, weight, frequency = _compute_total_intensity(np.asarray(groups.data, float), axes)
        # A flagged row may contain arbitrary values, even in its date and baseline.
        is_unflagged = (weight > 0).any(1)
        parameters: dict[str, np.ndarray] = {}
        for index, full_name in enumerate(groups.parnames):
            name = full_name.upper().lstrip("_").partition("-")[0]
            parameters[name] = parameters.get(name, 0) + np.asarray(groups.par(index), float)[is_unflagged]
        _get_unique_value(parameters.get("SOURCE", 1), "sources")
        setup = _get_unique_value(parameters.get("FREQSEL", 1), "frequency setups")
        subarray = _get_unique_value(
            parameters.get("SUBARRAY", 1 + 100 * (parameters.get("BASELINE", 0) % 1)), "subarrays"
        )
        if subarray > 1 and sum(hdu.name == "AIPS AN" for hdu in file) > 1:
            raise ValueError("it holds several subarrays; split off the one to image")
        if len(frequency[0]) > 1 or setup > 1:
            setups = file["AIPS FQ"].data
            row = list(setups["FRQSEL"]).index(setup) if len(setups) > 1 else 0
            frequency = frequency + setups["IF FREQ"][row]
        stations = _read_station_names(parameters, file["AIPS AN"].data if "AIPS AN" in file else None)

    rows, band = np.nonzero(weight[is_unflagged] > 0)
    days = parameters["DATE"] - 0.5
    table = Visibilities(
        band,
        (days - np.floor(days.min(initial=np.inf)))[rows] * 86400,
        stations[rows],
        np.column_stack([parameters["UU"], parameters["VV"]])[rows]
        * frequency[is_unflagged][rows, band, None],
        value[is_unflagged][rows, band],
        weight[is_unflagged][rows, band] ** -0.5,
    )
    return table, {name: float(axes[name][0]) for name in ("RA", "DEC") if name in axes}


def _get_unique_value(numbers: Any, label: str) -> int:
    """Return the one value in `numbers`. Raise ValueError, citing `label`, if there are several."""
    unique_values = np.unique(np.rint(numbers))
    if len(unique_values) > 1:
        raise ValueError(f"it holds several {label}; split off the one to image")
    return int(unique_values.max(initial=1))


def _read_axes(header: Any) -> dict[str, np.ndarray]:
    """Return the coordinates along each axis of a group, in NumPy order. Some writers leave IF unnamed."""
    axes = {}
    for n in range(header["NAXIS"], 1, -1):
        steps = np.arange(1, header[f"NAXIS{n}"] + 1) - header.get(f"CRPIX{n}", 1)
        name = header.get(f"CTYPE{n}", "IF").partition("-")[0]
        start = header.get(f"CRVAL{n}", 0)
        axes[name] = start + steps * header.get(f"CDELT{n}", np.sign(start))
    return axes


def _compute_total_intensity(data: np.ndarray, axes: dict[str, np.ndarray]) -> tuple[np.ndarray, ...]:
    """Return the weighted mean value, its weight and its frequency, each of shape (rows, IFs)."""
    feeds = np.isin(axes["STOKES"], TOTAL_INTENSITY_CODES)
    if not feeds.any() or len(axes["COMPLEX"]) != 3:
        raise ValueError("it needs weights, and Stokes I or a parallel-hand product")
    axis_indices = [1 + list(axes).index(name) for name in ("FREQ", "STOKES", "COMPLEX")]
    data = np.moveaxis(data, axis_indices, (-3, -2, -1))
    data = data.reshape(len(data), -1, *data.shape[-3:])[..., feeds, :]
    is_valid = np.isfinite(data).all(-1) & (data[..., 2] > 0)
    real, imaginary, weights = np.moveaxis(np.where(is_valid[..., None], data, 0), -1, 0)
    weight = weights.sum((2, 3))
    value, frequency = (
        (weights * column).sum((2, 3)) / np.where(weight > 0, weight, 1)
        for column in (real + 1j * imaginary, axes["FREQ"][:, None])
    )
    return value, weight, frequency


def _read_station_names(parameters: dict[str, np.ndarray], antennas: Any) -> np.ndarray:
    if "ANTENNA1" in parameters:
        numbers = np.column_stack([parameters["ANTENNA1"], parameters["ANTENNA2"]]).astype(int)
    else:
        code = parameters["BASELINE"].astype(int)
        numbers = np.where(code > 65536, np.divmod(code - 65536, 2048), np.divmod(code, 256)).T
    names = {}
    if antennas is not None:
        # A name ends at its first unprintable byte; the rest is uninitialised memory.
        stored = (re.split(rb"[^ -~]", name)[0] for name in np.asarray(antennas)["ANNAME"])
        names = {n: name.decode().strip() for n, name in zip(antennas["NOSTA"], stored, strict=True)}
    if len(set(names.values())) < len(names):
        names = {}
    present, index = np.unique(numbers, return_inverse=True)
    return np.array([names.get(number) or str(number) for number in present], str)[index]
