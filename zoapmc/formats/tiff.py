"""TIFF, with a GeoTIFF's scaling and no-data value applied. The pages of a stack come first."""

from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from zoapmc.formats.array_utils import check_size, move_channel_axis, select_array_name, unpack_values
from zoapmc.spec import ArraySource, Shape

KEYS = ("key",)


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    with tifffile.TiffFile(source.file) as file:
        series = file.series
        is_stack = source.key is None and len({(item.shape, item.dtype) for item in series}) == 1
        if not is_stack:
            series = [series[int(select_array_name(source.key, [str(i) for i in range(len(series))]))]]
        check_size([len(series), *series[0].shape], series[0].dtype)
        array = np.stack(list(map(_read_series, series))) if len(series) > 1 else _read_series(series[0])
        # Writers store any array whose last axis is 3 or 4 as colour, and note its shape if it is just that.
        is_color = series[0].axes.endswith("YXS") and (
            series[0].kind != "shaped" or series[0].dtype == np.uint8
        )
    return move_channel_axis(array, shape) if is_color else array


def _read_series(series: Any) -> np.ndarray:
    if not any(name in series.keyframe.tags for name in ("GDAL_METADATA", "GDAL_NODATA")):
        return np.asarray(series.asarray())
    return np.reshape([_read_gdal_page(page.aspage(), series.keyframe) for page in series], series.shape)


def _read_gdal_page(page: Any, first_page: Any) -> np.ndarray:
    """Return the pixels of `page`, with each band's scale and offset applied, and NaN for no data.

    A tag that `page` lacks is taken from `first_page`.
    """
    metadata, nodata = (
        page.tags.valueof(name) or first_page.tags.valueof(name) for name in ("GDAL_METADATA", "GDAL_NODATA")
    )
    coefficients = {
        (item.get("role"), int(item.get("sample", 0))): item.text
        for item in ElementTree.fromstring(metadata or "<none/>").iterfind("Item[@role]")
    }
    pixels, band_axis = page.asarray(), page.axes.find("S")
    bands = [
        unpack_values(
            band,
            [float(nodata)] if nodata else [],
            float(coefficients.get(("scale", index)) or 1),
            float(coefficients.get(("offset", index)) or 0),
        )
        for index, band in enumerate([pixels] if band_axis < 0 else np.moveaxis(pixels, band_axis, 0))
    ]
    return bands[0] if band_axis < 0 else np.stack(bands, band_axis)


def write(target: ArraySource, array: np.ndarray) -> None:
    tifffile.imwrite(target.file, np.atleast_2d(array), photometric="minisblack")
