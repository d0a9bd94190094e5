"""NIfTI and Analyze, with the voxel axes as stored and the header's scaling applied."""

from pathlib import Path

import numpy as np

from zoapmc.errors import import_extra
from zoapmc.formats.array_utils import check_size, get_max_content_bytes
from zoapmc.spec import ArraySource, Shape

KEYS = ()


def read(source: ArraySource, shape: Shape | None) -> np.ndarray:
    image = import_extra("nibabel", "medical").load(source.file, mmap=False)
    voxels = source.model_copy(update={"file": Path(image.file_map["image"].filename)})
    check_size(image.shape, image.get_data_dtype(), get_max_content_bytes(voxels))
    return np.asarray(image.dataobj)


def write(target: ArraySource, array: np.ndarray) -> None:
    nibabel = import_extra("nibabel", "medical")
    array = np.atleast_1d(array.astype(np.uint8) if array.dtype == bool else array)
    image_class = nibabel.Nifti1Image if max(array.shape) < 1 << 15 else nibabel.Nifti2Image
    image_class(array, np.eye(4), dtype=array.dtype).to_filename(target.file)
