"""FITS images and tables. `key` is an extension's name or number. Rows are as stored: row 0 is the bottom."""

import numpy as np

from zoapmc.errors import import_extra
from zoapmc.formats.array_utils import (
    check_size,
    find_column_index,
    get_columns,
    get_max_content_bytes,
    select_array_name,
    unpack_values,
)
from zoapmc.spec import ArraySource, Shape

KEYS = ("key", "columns")


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    fits = import_extra("astropy.io.fits", "astro")
    with fits.open(source.file, memmap=False) as file:
        hdus_with_data = {str(i): hdu for i, hdu in enumerate(file) if hdu.size}
        if source.key is None:
            # Prefer the primary HDU: the extensions that follow it hold auxiliary data.
            candidates = [i for i, hdu in hdus_with_data.items() if hdu.is_image != bool(get_columns(source))]
            key = "0" if "0" in candidates else select_array_name(None, candidates or list(hdus_with_data))
        else:
            hdus_with_data |= {hdu.name: hdu for hdu in reversed(hdus_with_data.values()) if hdu.name}
            key = select_array_name(source.key.upper(), list(hdus_with_data))
        hdu = hdus_with_data[key]
        if isinstance(hdu, fits.GroupsHDU):
            raise ValueError("it holds visibilities (UVFITS), which the blackhole simulator reads")
        check_size(
            [hdu.size], "uint8", None if isinstance(hdu, fits.CompImageHDU) else get_max_content_bytes(source)
        )
        if hdu.is_image:
            if source.columns is not None:
                raise ValueError("'columns' does not apply to an image")
            return np.asarray(hdu.data)
        names = hdu.columns.names
        column_indices = [find_column_index(column, names) for column in get_columns(source)] or range(
            len(names)
        )
        columns = [np.asarray(hdu.data.field(i)) for i in column_indices]
        for position, column in enumerate(hdu.columns[i] for i in column_indices):
            if isinstance(column.null, int):
                null = column.null * (column.bscale or 1) + (column.bzero or 0)
                columns[position] = unpack_values(columns[position], [null])
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)


def write(target: ArraySource, array: np.ndarray) -> None:
    fits = import_extra("astropy.io.fits", "astro")
    if np.iscomplexobj(array):
        raise ValueError("FITS images cannot hold complex numbers")
    array = np.atleast_1d(array.astype(np.uint8) if array.dtype == bool else array)
    hdus = (
        [fits.PrimaryHDU(), fits.ImageHDU(array, name=target.key)] if target.key else [fits.PrimaryHDU(array)]
    )
    fits.HDUList(hdus).writeto(target.file, overwrite=True)
