"""The packing and missing-value attributes of the CF conventions, which netCDF and HDF5 files share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zoapmc.formats.array_utils import unpack_values


def unpack_variable(
    packed: np.ndarray, attributes: Mapping[str, Any], default_fill: float | None = None
) -> np.ndarray:
    """Return `packed` with the scale and offset in `attributes` applied, and NaN for its missing values.

    A value is missing if it equals `missing_value` or `_FillValue`, which defaults to `default_fill`, or if
    it is outside the valid range.
    """
    if packed.dtype.kind not in "iufc":
        return packed
    is_unsigned = packed.dtype.kind == "i" and "true" in str(attributes.get("_Unsigned")).lower()
    dtype = np.dtype(f"u{packed.itemsize}") if is_unsigned else packed.dtype

    def get_numbers(name: str, default: Any) -> np.ndarray:
        numbers = np.ravel(attributes.get(name, default))
        if numbers.dtype.kind == "i" and is_unsigned and name not in ("scale_factor", "add_offset"):
            return numbers.astype(dtype)
        return numbers if numbers.dtype.kind in "iuf" else numbers.astype(float)

    scale, offset = get_numbers("scale_factor", 1), get_numbers("add_offset", 0)
    if len(scale) != 1 or len(offset) != 1:
        raise ValueError("its scale_factor and add_offset should be one number each")
    fill_values = [
        *get_numbers("_FillValue", () if default_fill is None else default_fill).tolist(),
        *get_numbers("missing_value", ()).tolist(),
    ]
    packed = packed.astype(dtype, copy=False)
    values = unpack_values(packed, fill_values, float(scale[0]), float(offset[0]))
    limits = [*get_numbers("valid_range", ())] or [
        *get_numbers("valid_min", -np.inf),
        *get_numbers("valid_max", np.inf),
    ]
    is_invalid = _find_invalid_values(packed, values, limits)
    return np.where(is_invalid, np.nan, values) if is_invalid.any() else values


def _find_invalid_values(packed: np.ndarray, unpacked: np.ndarray, limits: list[Any]) -> np.ndarray:
    """Return a mask of the values outside `limits`, the valid minimum and maximum.

    CF gives the limits in the packed type and units. Files that give floating-point limits for packed
    integers may mean either units, so they are refused if the choice matters.
    """
    if len(limits) != 2:
        raise ValueError("its valid_range should be two numbers, and valid_min and valid_max one each")

    def is_outside(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            low, high = np.array(limits, values.dtype if values.dtype.kind == "f" else None)
        return np.asarray((values < low) | (values > high))

    is_invalid = is_outside(packed)
    float_limits = [limit for limit in limits if isinstance(limit, np.floating) and np.isfinite(limit)]
    if packed.dtype.kind not in "iu" or not float_limits:
        return is_invalid
    if not all(limit.is_integer() for limit in float_limits) or is_invalid.all():
        return is_outside(unpacked)
    if ((is_invalid != is_outside(unpacked)) & ~np.isnan(unpacked)).any():
        raise ValueError(
            f"its valid range, {limits[0]:g} to {limits[1]:g}, is floating-point but its values are packed "
            f"as {packed.dtype}, so the range could be in either units; store it as {packed.dtype}"
        )
    return is_invalid
