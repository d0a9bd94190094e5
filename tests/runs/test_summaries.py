"""The mean and the standard deviation, written in the input's file format."""

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose

import zoapmc
from tests.problems import make_job
from zoapmc.errors import JobError

DATA = np.random.default_rng(0).normal(size=(2, 5, 6)).astype("f4")
AFFINE = np.array([[0, 2, 0, -10], [3, 0, 0, 5], [0, 0, 1.5, 7], [0, 0, 0, 1]])


def build_denoising_job(path):
    return make_job(lambda x: x, DATA, DATA.shape, samples=8) | {
        "measurement": {"file": path, "noise_std": 0.1}
    }


@pytest.fixture
def scan(tmp_path):
    """Return a NIfTI file of scaled integers, as scanners write them."""
    nibabel.Nifti1Image(DATA, AFFINE, dtype="i2").to_filename(tmp_path / "scan.nii.gz")
    return tmp_path / "scan.nii.gz"


def test_nifti_keeps_its_affine_and_a_changed_file_is_not_replaced(tmp_path, scan):
    result = zoapmc.run(build_denoising_job(scan), tmp_path / "out")
    for name in ("mean", "std"):
        image = nibabel.load(tmp_path / f"out/{name}.nii.gz")
        assert_allclose(image.affine, AFFINE)
        assert_allclose(image.get_fdata(), getattr(result, name), rtol=1e-6)
    (tmp_path / "out/mean.nii.gz").write_bytes(scan.read_bytes())
    with pytest.raises(JobError, match=r"mean\.nii\.gz has the name of"):
        zoapmc.run(build_denoising_job(scan), tmp_path / "out", overwrite=True)


def test_tiff_keeps_its_voxel_size_for_each_part_of_its_shape(tmp_path):
    depth = {"axes": "ZYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite(tmp_path / "cells.tif", DATA, imagej=True, resolution=(4, 8), metadata=depth)
    keys = build_denoising_job(tmp_path / "cells.tif")
    keys["unknown"] = {"parts": {"image": {"shape": DATA.shape}, "offset": {}}}
    keys["simulator"]["function"] = lambda parts: parts["image"] + parts["offset"]
    result = zoapmc.run(keys, tmp_path / "out")
    assert {path.name for path in tmp_path.glob("out/*.tif")} == {"image.mean.tif", "image.std.tif"}
    with tifffile.TiffFile(tmp_path / "out/image.std.tif") as file:
        assert file.pages.first.resolution == (4, 8)
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (2.5, "um")
        assert_allclose(file.asarray(), result.std["image"], rtol=1e-6)
