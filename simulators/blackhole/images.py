"""Sky images in FITS files, which put south in the first row."""

import io
from typing import Any

import numpy as np

from zoapmc.errors import JobError, import_extra
from zoapmc.formats.arrays import ArrayFile, detect_format, wrap_file_errors
from zoapmc.spec import Shape

DEGREE_UAS = 3.6e9


def read_image(source: ArrayFile, shape: Shape, pixel_uas: float) -> np.ndarray:
    """Read an image with north in row 0. A FITS image with a pixel size is regridded to `pixel_uas`."""
    if detect_format(source) != "fits":
        return source.read(shape)
    image = source.read().squeeze()
    with import_extra("astropy.io.fits", "astro").open(source.file) as file:
        first = next((i for i, hdu in enumerate(file) if hdu.is_image and hdu.size), 0)
        key = source.key or str(first)
        header = file[int(key) if key.isdigit() else key].header
    with wrap_file_errors("read", source):
        steps = -_read_pixel_matrix_uas(header)[::-1, ::-1] / pixel_uas
    if not np.linalg.det(steps):
        return source.read(shape)
    if image.ndim != 2 or str(header.get("BUNIT", "JY/PIXEL")).upper().replace(" ", "") != "JY/PIXEL":
        raise JobError(f"{source.file} should be one image in Jy per pixel")
    if not np.allclose(steps, np.diag(steps.diagonal()), 0, 1e-6 * np.abs(steps).max()):
        return _regrid_rotated(image, steps, shape)
    rows, columns = map(_compute_overlap, shape, image.shape, steps.diagonal())
    return rows @ image @ columns.T  # type: ignore[no-any-return]


def _read_pixel_matrix_uas(header: Any) -> np.ndarray:
    """Return the offset east (row 0) and north (row 1) per pixel of each FITS axis; zero if unspecified."""
    units = import_extra("astropy.units", "astro")

    def read_matrix(name: str, default: np.ndarray) -> np.ndarray:
        return np.array(
            [[header.get(f"{name}{i + 1}_{j + 1}", default[i, j]) for j in (0, 1)] for i in (0, 1)]
        )

    steps = read_matrix("CD", np.zeros((2, 2)))
    if not steps.any():
        angle = np.radians(header.get("CROTA2", 0))
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        steps = np.diag([header.get("CDELT1", 0), header.get("CDELT2", 0)])
        steps = steps @ read_matrix("PC", np.eye(2)) if header["PC?_?"] else rotation @ steps
    names = (str(header.get(f"CUNIT{i}") or "deg").lower().replace("degrees", "deg") for i in (1, 2))
    steps = steps * np.array([[units.Unit(name).to("uas")] for name in names])
    return np.asarray(steps[::-1] if str(header.get("CTYPE1")).startswith("DEC") else steps)


def _regrid_rotated(image: np.ndarray, steps: np.ndarray, shape: Shape) -> np.ndarray:
    """Regrid `image` by splitting each pixel's flux into equal subpixels and binning them in `shape`."""
    subdivisions = int(np.clip(8 * np.abs(steps).max(), 1, max(1, 2048 // max(image.shape))))
    subpixels = np.kron(image, np.full((subdivisions, subdivisions), subdivisions**-2.0))
    positions = (
        np.indices(subpixels.shape).reshape(2, -1).T + 0.5 - np.array(subpixels.shape) / 2
    ) / subdivisions
    edges = [np.arange(n + 1) - n / 2 for n in shape]
    return np.asarray(np.histogramdd(positions @ steps.T, edges, weights=subpixels.ravel())[0])


def _compute_overlap(new_size: int, old_size: int, size: float) -> np.ndarray:
    """Return the fraction of each old pixel, of signed `size` in new pixels, inside each new pixel."""
    edges = (np.arange(old_size + 1) - old_size / 2) * size + new_size / 2
    return np.asarray(np.diff((edges - np.arange(new_size)[:, None]).clip(0, 1)) / size)


def to_fits(image: np.ndarray, pixel_uas: float, position: np.ndarray) -> bytes:
    """Encode `image` as FITS. `position` is its centre's right ascension and declination, in degrees."""
    hdu = import_extra("astropy.io.fits", "astro").PrimaryHDU(image[::-1].astype(float))
    hdu.header.update(BUNIT="JY/PIXEL", TELESCOP="VLBI", STOKES="I", OBSRA=position[0], OBSDEC=position[1])
    for axis, (name, sign) in enumerate([("RA---SIN", -1), ("DEC--SIN", 1)]):
        cards = {
            "CTYPE": name,
            "CUNIT": "deg",
            "CDELT": sign * pixel_uas / DEGREE_UAS,
            "CRPIX": (image.shape[1 - axis] + 1) / 2,
            "CRVAL": position[axis],
        }
        hdu.header.update({f"{key}{axis + 1}": value for key, value in cards.items()})
    buffer = io.BytesIO()
    hdu.writeto(buffer)
    return buffer.getvalue()
