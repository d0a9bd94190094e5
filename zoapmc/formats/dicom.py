"""A DICOM image, in the units of its modality (scaling and palette applied). Frames come first."""

from typing import Any

import numpy as np

from zoapmc.errors import import_extra
from zoapmc.formats.array_utils import check_size, move_channel_axis
from zoapmc.spec import ArraySource, Shape

KEYS = ()


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    pydicom = import_extra("pydicom", "medical")
    image = pydicom.dcmread(source.file, defer_size="1 MB", force=True)
    if "Rows" not in image:
        raise ValueError("it holds no image")
    channels = image.get("SamplesPerPixel", 1)
    check_size([image.get("NumberOfFrames") or 1, image.Rows, image.Columns, channels], "float64")
    if channels > 1:
        return move_channel_axis(image.pixel_array, shape)
    if image.get("PhotometricInterpretation") == "PALETTE COLOR":
        return move_channel_axis(pydicom.pixels.apply_color_lut(image.pixel_array, image), shape)
    values, is_padding = _apply_scaling(pydicom, image), _find_padding(image)
    return np.where(is_padding, np.nan, values) if is_padding.any() else values


def _find_padding(image: Any) -> np.ndarray:
    """Return a mask of the pixels whose stored value is the padding value, or within the padding range."""
    pixels = image.pixel_array
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(pixels.dtype.name, "")
    limits = [image.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if limits[0] is None:
        return np.zeros(pixels.shape, bool)
    # The cast restores the sign of a negative value that was stored as unsigned.
    stored_limits = np.array([limit for limit in limits if limit is not None]).astype(pixels.dtype)
    return np.asarray((pixels >= stored_limits.min()) & (pixels <= stored_limits.max()))


def _apply_scaling(pydicom: Any, image: Any) -> np.ndarray:
    if image.get("DoseGridScaling") is not None:
        return np.asarray(image.pixel_array * float(image.DoseGridScaling))
    # Enhanced images keep their scaling in functional groups, for all frames or for each.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        transforms = [group.get("PixelValueTransformationSequence") for group in image.get(groups, [])]
        if transforms and all(transforms):
            frames = image.pixel_array.reshape(len(transforms), -1)
            scaled = [
                pydicom.pixels.apply_modality_lut(f, s[0]) for f, s in zip(frames, transforms, strict=True)
            ]
            return np.reshape(scaled, image.pixel_array.shape)
    return np.asarray(pydicom.pixels.apply_modality_lut(image.pixel_array, image))
