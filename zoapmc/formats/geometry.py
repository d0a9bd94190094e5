"""Writers that copy the spatial reference (affine, WCS, GeoTIFF tags, coordinates) of a template file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from zoapmc.errors import import_extra
from zoapmc.formats.arrays import ArrayFile

_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
"""The tag codes of the pixel scale, tie points, transformation, and GeoKeys with their parameters."""
_IMAGEJ_KEYS = ("spacing", "unit", "finterval", "xorigin", "yorigin", "zorigin")
"""Geometry that ImageJ stores outside the tags. ImageJ reads only single-precision floats."""


def _write_nifti(path: Path, values: np.ndarray, template: ArrayFile, is_stack: bool, name: str) -> None:
    """Write NIfTI, with samples along the fourth axis, since the first three are spatial."""
    nibabel = import_extra("nibabel", "medical")
    reference = nibabel.load(template.file)
    if is_stack:
        values = np.moveaxis(values.reshape(values.shape + (1,) * (4 - values.ndim)), 0, -1)
    image_class = nibabel.Nifti2Image if isinstance(reference, nibabel.Nifti2Image) else nibabel.Nifti1Image
    image = image_class(values, reference.affine, reference.header, dtype=values.dtype)
    image.header["cal_min"] = image.header["cal_max"] = 0  # the template's display window would hide a std
    image.to_filename(path)


def _write_fits(path: Path, values: np.ndarray, template: ArrayFile, is_stack: bool, name: str) -> None:
    fits, wcs = (import_extra(f"astropy.{name}", "astro") for name in ("io.fits", "wcs"))
    with fits.open(template.file) as file:
        key = template.key and (int(template.key) if template.key.isdigit() else template.key)
        hdu = next(hdu for hdu in file if hdu.size and hdu.is_image) if key is None else file[key]
        header = wcs.WCS(hdu.header, fix=False).to_header(relax=True)
    fits.PrimaryHDU(values, header).writeto(path, overwrite=True)


def _write_tiff(path: Path, values: np.ndarray, template: ArrayFile, is_stack: bool, name: str) -> None:
    """Write TIFF, with all samples and bands of a GeoTIFF as the bands of one image: GDAL reads one page."""
    import tifffile

    with tifffile.TiffFile(template.file) as file:
        page = file.pages.first
        tags = [(t.code, t.dtype, t.count, t.value, True) for t in page.tags if t.code in _GEOTIFF_TAGS]
        resolution = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        imagej_metadata = {
            key: value for key, value in (file.imagej_metadata or {}).items() if key in _IMAGEJ_KEYS
        }
        axes, image_shape = file.series[0].axes, (page.imagelength, page.imagewidth)
    if (
        imagej_metadata
        and not is_stack
        and len(axes) == values.ndim
        and "S" not in axes
        and values.dtype.kind == "f"
    ):
        layout = {"imagej": True, "metadata": imagej_metadata | {"axes": axes}}
        tifffile.imwrite(path, values.astype(np.float32), **layout, **resolution)  # type: ignore[arg-type]
        return
    if tags and values.shape[-2:] != image_shape:
        values = np.moveaxis(values, -1, -3)
    if tags and values.ndim > 3:
        values = values.reshape(-1, *image_shape)
    planar_config = "separate" if tags and values.ndim == 3 and len(values) > 1 else None
    options = {"photometric": "minisblack", "planarconfig": planar_config, "extratags": tags}
    tifffile.imwrite(path, values, **options, **resolution)  # type: ignore[arg-type]


def _write_netcdf(path: Path, values: np.ndarray, template: ArrayFile, is_stack: bool, name: str) -> None:
    import xarray as xr

    group, _, key = (template.key or "").rpartition("/")
    with xr.open_dataset(template.file, group=group or None, decode_times=False, decode_coords="all") as file:
        reference = file[key or next(iter(file.data_vars))].load()
    dimensions = ("sample",) * is_stack + reference.dims
    while name in (*dimensions, *reference.coords):
        name += "_values"
    array = xr.DataArray(values, reference.coords, dimensions, name=name)
    array.encoding = {key: value for key, value in reference.encoding.items() if key == "grid_mapping"}
    array.to_netcdf(path, engine="h5netcdf")


WRITERS: dict[str, Callable[[Path, np.ndarray, ArrayFile, bool, str], None]] = {
    "nifti": _write_nifti,
    "fits": _write_fits,
    "tiff": _write_tiff,
    "netcdf": _write_netcdf,
}
"""The writer of each format. `values` has the shape of `template`, after a sample axis if `is_stack`.
`name` is the part's, for a format that names its arrays.
"""
