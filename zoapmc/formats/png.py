"""PNG. Values are the stored integers; with `dtype: float`, fractions of full scale."""

import math

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from zoapmc.formats.array_utils import (
    MAX_DEFLATE_RATIO,
    check_size,
    get_max_content_bytes,
    move_channel_axis,
    select_array_name,
)
from zoapmc.spec import ArraySource, Shape

KEYS = ("dtype", "key")
_NORMALIZED_TAG = "zoapmc:fractions"
"""The text chunk that marks an image written from values in [0, 1], so that it is read back as such."""


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    with PngImageFile(source.file) as image:
        check_size(
            [image.height, image.width // 8], "uint8", get_max_content_bytes(source) * MAX_DEFLATE_RATIO
        )
        check_size([image.height, image.width, len(image.getbands())], "float64")
        if image.mode != "I;16" and ";16" in str(image.tile[0][3]):
            raise ValueError("16-bit colour PNG would lose its low 8 bits; save it as TIFF")
        is_normalized = np.dtype(source.dtype).kind == "f" if source.dtype else _NORMALIZED_TAG in image.info
        if source.key and image.mode != "P":
            raise ValueError("'key' applies only to an image with a palette")
        pixels = (
            _decode_palette(image, source.key, shape, is_normalized)
            if image.mode == "P"
            else np.asarray(image)
        )
    if pixels.ndim == 3:
        pixels = move_channel_axis(pixels, shape)
    return pixels / np.iinfo(pixels.dtype).max if is_normalized and pixels.dtype != bool else pixels


def _decode_palette(
    image: Image.Image, key: str | None, shape: Shape | None, is_normalized: bool
) -> np.ndarray:
    """Return the palette indices of `image` as labels, or the colours that they index, according to `key`."""
    labels, colors = np.asarray(image), np.asarray(image.convert("RGBA"))
    if key is None and (is_normalized or math.prod(shape or ()) > labels.size):
        key = "colours"
    is_gray = (colors[..., :3] == colors[..., :1]).all()
    if key is None and is_gray and (colors[..., 0] != labels).any():
        raise ValueError(
            "its palette could stand for labels or for grey levels; give 'key: labels' or 'key: colours'"
        )
    if select_array_name(key or "labels", ["labels", "colours"]) == "labels":
        return labels
    return colors[..., 0] if is_gray and shape is None else colors


def write(target: ArraySource, array: np.ndarray) -> None:
    if array.ndim == 3 and len(array) in (3, 4):
        array = np.moveaxis(array, 0, -1)
    is_color = array.ndim == 3 and array.shape[-1] in (3, 4)
    if np.iscomplexobj(array) or not (array.ndim == 2 or is_color):
        raise ValueError(f"PNG holds real grey or colour images, not {array.dtype} of shape {array.shape}")
    full_scale, info = 255 if is_color else 65535, PngInfo()
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * full_scale).astype(np.min_scalar_type(full_scale))
        info.add_text(_NORMALIZED_TAG, "values in [0, 1]")
    elif array.min() >= 0 and array.max() <= full_scale and (array == np.rint(array)).all():
        is_16_bit = array.dtype == np.uint16 and not is_color
        array = array.astype(np.uint16 if is_16_bit or array.max() > 255 else np.uint8)
    else:
        raise ValueError(f"PNG holds values in [0, 1], or integers up to {full_scale}; use TIFF or npy")
    Image.fromarray(array).save(target.file, "PNG", pnginfo=info)
