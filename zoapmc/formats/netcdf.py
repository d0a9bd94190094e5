"""netCDF 3 and 4, with scaling and fill values applied. `key` is a variable, or `group/variable`."""

import numpy as np
import xarray as xr

from zoapmc.formats.array_utils import check_size, get_array_name, select_array_name
from zoapmc.formats.cf_packing import unpack_variable
from zoapmc.spec import ArraySource, Shape

KEYS = ("key",)
_DEFAULT_FILL_VALUES = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}
"""The netCDF library's values for unwritten entries. Its guide tells readers to assume none for bytes."""


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    group, _, key = (source.key or "").rpartition("/")
    with source.file.open("rb") as file:
        signature = file.read(4)
    if signature == b"CDF\x05":
        raise ValueError(
            "it is in the CDF-5 format, which is not read; convert it with: nccopy -k nc4 IN OUT"
        )
    with xr.open_dataset(
        source.file,
        engine="scipy" if signature.startswith(b"CDF") else "h5netcdf",
        mask_and_scale=False,
        decode_times=False,
        decode_timedelta=False,
        decode_coords="all",
        group=group or None,
    ) as dataset:
        # Coordinates describe the data, and the map projection is an empty number.
        names = dataset.variables if key else dataset.data_vars
        variable = dataset[select_array_name(key or None, list(map(str, names)))]
        check_size(variable.shape, variable.dtype)
        return unpack_variable(
            np.array(variable), variable.attrs, _DEFAULT_FILL_VALUES.get(variable.dtype.name)
        )


def write(target: ArraySource, array: np.ndarray) -> None:
    if np.iscomplexobj(array):
        raise ValueError("netCDF cannot hold complex numbers")
    xr.DataArray(array, name=get_array_name(target)).to_netcdf(target.file, engine="h5netcdf")
