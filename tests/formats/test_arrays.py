import shutil
import subprocess
import sys

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.io
import scipy.sparse
import tifffile
import xarray
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, read_array, write_array
from zoapmc.formats.yamlfile import read_yaml

LOSSLESS_EXTENSIONS = [
    "npy",
    "npz",
    "h5",
    "mat",
    "bin",
    "txt",
    "csv",
    "tsv",
    "dat",
    "nii",
    "nii.gz",
    "tif",
    "fits",
    "NPY",
]
LOSSLESS_EXTENSIONS += ["csv.gz", "nc"]
SHAPE_PRESERVING_EXTENSIONS = ["npy", "npz", "h5", "mat", "cfl", "nii", "tif", "png", "fits", "nc"]
NAN = np.nan
CUBE = np.arange(60.0).reshape(3, 4, 5) * (1 - 2j)


def read_file(path, shape=None, **keys):
    return read_array(ArrayFile(file=path, **keys), shape)


@pytest.mark.parametrize("extension", LOSSLESS_EXTENSIONS)
@given(array=arrays(float, array_shapes(min_dims=0, max_dims=4, max_side=4), elements=st.floats()))
def test_round_trip_is_lossless(tmp_path_factory, extension, array):
    path = tmp_path_factory.getbasetemp() / f"x.{extension}"
    write_array(path, array)
    loaded = read_file(path, array.shape)
    assert_array_equal(loaded, array, strict=True)
    assert loaded.flags.c_contiguous and loaded.flags.writeable


@pytest.mark.parametrize("extension", ["npy", "npz", "h5", "mat", "cfl", "csv", "nii", "tif"])
def test_complex_round_trip(tmp_path, extension):
    write_array(tmp_path / f"x.{extension}", CUBE)
    assert_array_equal(read_file(tmp_path / f"x.{extension}", CUBE.shape), CUBE)


@pytest.mark.parametrize("extension", SHAPE_PRESERVING_EXTENSIONS)
def test_shapes_are_never_broadcast_or_transposed(tmp_path, extension):
    path = tmp_path / f"x.{extension}"
    write_array(path, np.arange(6).reshape(2, 3))
    assert read_file(path, (1, 2, 3, 1)).shape == (1, 2, 3, 1)
    for shape in [(3, 2), (6,), (4, 2, 3)]:
        with pytest.raises(JobError) as error:
            read_file(path, shape)
        assert all(str(fragment) in str(error.value) for fragment in (path, (2, 3), shape))


@pytest.mark.filterwarnings("ignore:Error validating header")
@pytest.mark.parametrize("extension", [*SHAPE_PRESERVING_EXTENSIONS, "nii.gz", "bin", "txt"])
def test_missing_empty_and_truncated_files_raise(tmp_path, extension):
    path = tmp_path / f"x.{extension}"
    write_array(path, np.random.default_rng(0).random((40, 50)))
    for corrupt in (
        lambda: path.write_bytes(path.read_bytes()[:2000]),
        lambda: path.write_text(""),
        path.unlink,
    ):
        corrupt()
        with pytest.raises(JobError, match=path.name):
            read_file(path, (40, 50))


@pytest.mark.parametrize(
    ("name", "keys"),
    [("x.npy", {"key": "a"}), ("x.h5", {"order": "F"}), ("x.csv", {"offset": 4}), ("x.bin", {"columns": 0})],
)
def test_key_of_another_format_is_rejected(tmp_path, name, keys):
    with pytest.raises(JobError, match=f"'{next(iter(keys))}' does not apply"):
        read_file(tmp_path / name, **keys)


def test_matlab_versions_agree(tmp_path):
    scipy.io.savemat(tmp_path / "5.mat", {"k": CUBE})
    with h5py.File(tmp_path / "73.mat", "w", userblock_size=512) as file:
        file["k"] = np.rec.fromarrays([CUBE.real.T, CUBE.imag.T], names="real,imag")
        file["k"].attrs["MATLAB_class"] = np.bytes_("double")
        file["#refs#/a"] = [0, 0]
    assert_array_equal(read_file(tmp_path / "5.mat"), CUBE, strict=True)
    assert_array_equal(read_file(tmp_path / "73.mat"), CUBE, strict=True)


def test_matlab_vectors_structs_and_sparse_matrices(tmp_path):
    path = tmp_path / "a.mat"
    scipy.io.savemat(
        path, {"s": {"y": [1.0, 2.0], "note": "text"}, "m": scipy.sparse.eye(2), "b": [True, False]}
    )
    assert_array_equal(read_file(path, key="s.y"), np.array([1.0, 2.0]), strict=True)
    assert_array_equal(read_file(path, key="m"), np.eye(2))
    assert read_file(path, key="b").dtype == bool
    for key, message in [
        (None, "s, m, b"),
        ("s", "s.y, s.note"),
        ("s.note", "not numbers"),
        ("m.x", "struct"),
    ]:
        with pytest.raises(JobError, match=message):
            read_file(path, key=key)


def test_named_arrays(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", heads=[1, 2], noise=[3])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["heads"], file["run/noise"] = [1, 2], [3]
    for path in (tmp_path / "a.npz", tmp_path / "a.h5"):
        assert_array_equal(read_file(path, key="heads"), [1, 2])
        with pytest.raises(JobError, match=r"several arrays.*heads.*noise"):
            read_file(path)
        with pytest.raises(JobError, match="did you mean 'heads'"):
            read_file(path, key="head")
    assert read_file(tmp_path / "a.h5", (), key="/run/noise") == 3


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    np.savez(tmp_path / "a.npz", np.array([{}]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(JobError, match="never loaded"):
            read_file(tmp_path / name)


def test_header_size_beyond_file_size_is_rejected(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**8,)}
        )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (10**6, 10**6), "f8", chunks=(8, 8))
    write_array(tmp_path / "a.cfl", CUBE)
    (tmp_path / "a.hdr").write_text("# Dimensions\n100000 100000 1\n")
    header = nibabel.Nifti1Header()
    header.set_data_shape((1000, 1000, 500))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    for name in ("a.npy", "a.h5", "a.cfl", "a.nii"):
        with pytest.raises(JobError, match=r"declares|the limit is 4 GiB"):
            read_file(tmp_path / name)


def test_raw_binary(tmp_path):
    path, values = tmp_path / "heads.hds", np.arange(6, dtype=">f4")
    path.write_bytes(b"header" + values.tobytes())
    assert_array_equal(read_file(path, (2, 3), dtype=">f4", offset=6, order="F"), [[0, 2, 4], [1, 3, 5]])
    with pytest.raises(JobError, match="30 bytes"):
        read_file(path, dtype=">f4")
    with scipy.io.FortranFile(tmp_path / "a.bin", "w") as file:
        file.write_record(values.astype("f4"))
    assert_array_equal(read_file(tmp_path / "a.bin", dtype="float32", offset=4), values)
    with pytest.raises(JobError, match="give its 'dtype'"):
        read_file(tmp_path / "a.bin")


def test_write_rejects_lossy_dtype_conversion(tmp_path):
    write_array(ArrayFile(file=tmp_path / "a.txt", dtype="int32", order="F"), np.array([[1.0, 2], [3, 4]]))
    assert (tmp_path / "a.txt").read_text() == "1 3\n2 4\n"
    for dtype, array in [("uint8", np.array([300])), ("int32", np.array([0.5])), ("float32", CUBE)]:
        with pytest.raises(JobError, match="cannot hold"):
            write_array(ArrayFile(file=tmp_path / "a.bin", dtype=dtype), array)


@pytest.mark.skipif(not shutil.which("bart"), reason="BART is not installed")
def test_cfl_axis_order_matches_bart(tmp_path):
    write_array(tmp_path / "a.cfl", CUBE)
    subprocess.run(["bart", "slice", "1", "2", "a", "b"], cwd=tmp_path, check=True)
    assert_array_equal(read_file(tmp_path / "b.cfl"), CUBE[:, 2:3])


@pytest.mark.parametrize("extension", ["png", "tif"])
def test_color_axis_is_first(tmp_path, extension):
    path, pixels = tmp_path / f"a.{extension}", np.arange(90, dtype=np.uint8).reshape(5, 6, 3)
    Image.fromarray(pixels).convert("RGBA").save(path)
    assert_array_equal(read_file(path), pixels.transpose(2, 0, 1))
    assert_array_equal(read_file(path, (5, 6, 3)), pixels)
    Image.fromarray(pixels[..., 0]).convert("RGB").save(path)
    assert_array_equal(read_file(path, (5, 6)), pixels[..., 0])


def test_png_scale(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(np.array([[0, 13107, 65535]], np.uint16)).save(path)
    assert_array_equal(read_file(path), [[0, 13107, 65535]])
    assert_array_equal(read_file(path, dtype="float"), [[0, 0.2, 1]])
    for shape, step in [((5, 6), 1 / 65535), ((3, 5, 6), 1 / 255)]:
        rgb_image = np.random.default_rng(0).random(shape)
        write_array(path, rgb_image)
        assert_allclose(read_file(path), rgb_image, atol=step / 2)
    with pytest.raises(JobError, match="use TIFF"):
        write_array(path, np.array([[-0.5, 2]]))


def test_tiff_pages_are_a_stack(tmp_path):
    for page in CUBE.real:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    assert_array_equal(read_file(tmp_path / "a.tif"), CUBE.real)


def test_stored_integers_are_scaled(tmp_path):
    stored = np.arange(6, dtype=np.int16).reshape(2, 3)
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.CTImageStorage
    dicom.set_pixel_data(stored, "MONOCHROME2", 16)
    dicom.RescaleSlope, dicom.RescaleIntercept = 2, -1000
    dicom.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    nifti = nibabel.Nifti1Image(stored, np.eye(4))
    nifti.header.set_slope_inter(2, -1000)
    nifti.to_filename(tmp_path / "a.nii")
    unit = fits.PrimaryHDU(stored)
    unit.header.update(BSCALE=2, BZERO=-1000)
    unit.writeto(tmp_path / "a.fits")
    for name in ("a.dcm", "a.nii", "a.fits"):
        assert_array_equal(read_file(tmp_path / name), 2 * stored - 1000)
    with pytest.raises(JobError, match="only be read"):
        write_array(tmp_path / "a.dcm", stored)


def test_packed_values_and_fill_values(tmp_path):
    stored, expected = np.array([[0, 10, -9999]], np.int16), [[5, 10, np.nan]]
    attributes = {"scale_factor": 0.5, "add_offset": 5.0, "_FillValue": np.int16(-9999)}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("head", data=stored).attrs.update(attributes)
    dataset = xarray.Dataset({"head": (("y", "x"), expected)}, {"x": [1.0, 2, 3]})
    for name, engine in (("3.nc", "scipy"), ("4.nc", "h5netcdf")):
        dataset.to_netcdf(tmp_path / name, engine=engine, encoding={"head": attributes | {"dtype": "int16"}})
    items = '<Item sample="0" role="scale">0.5</Item><Item sample="0" role="offset">5</Item>'
    tags = [(42113, "s", 0, "-9999"), (42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")]
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=tags)
    column = fits.Column("head", "I", null=-9999, array=[5, 10, -9999])
    fits.BinTableHDU.from_columns([column]).writeto(tmp_path / "a.fits")
    for name in ("a.h5", "3.nc", "4.nc", "a.tif", "a.fits"):
        assert_array_equal(read_file(tmp_path / name, (1, 3)), expected)
    assert_array_equal(read_file(tmp_path / "4.nc", key="x"), [1, 2, 3])

    min_float32 = np.finfo("f4").min
    tifffile.imwrite(
        tmp_path / "b.tif", np.array([[1, min_float32]], "f4"), extratags=[(42113, "s", 0, "-3.4028235e+38")]
    )
    assert_array_equal(read_file(tmp_path / "b.tif"), [[1, np.nan]])


def test_netcdf_groups_and_default_fill_values(tmp_path):
    dataset = xarray.Dataset({"head": ("t", np.array([1, 9.96921e36], "f4")), "flow": ("t", [3, 4])})
    dataset.to_netcdf(
        tmp_path / "a.nc", group="run", engine="h5netcdf", encoding={"head": {"_FillValue": None}}
    )
    assert_array_equal(read_file(tmp_path / "a.nc", key="run/head"), [1, np.nan])
    with pytest.raises(JobError, match="did you mean 'head'"):
        read_file(tmp_path / "a.nc", key="run/heads")


@pytest.mark.parametrize(
    ("stored", "dtype", "attributes", "expected"),
    [
        ([0, 1500, 1501], "i2", {"valid_range": np.int16([0, 1500]), "scale_factor": 0.5}, [0, 750, NAN]),
        ([-1, 2, -32767], "i2", {"add_offset": 5.0}, [4, 7, NAN]),
        ([-1, 2, -2147483647], "i4", {"missing_value": np.int32(-1)}, [NAN, 2, NAN]),
        ([-1, 2, -32767], "i2", {"_FillValue": np.int16(2)}, [-1, NAN, -32767]),
        ([-127, 0, 1], "i1", {}, [-127, 0, 1]),
        ([-1, -2, -6], "i1", {"_Unsigned": "true", "valid_max": np.int8(-2)}, [NAN, 254, 250]),
        ([-1, 0.1, 0.2], "f4", {"valid_min": 0, "valid_max": 0.1}, [NAN, np.float32(0.1), NAN]),
        ([0, 3, 4], "i2", {"valid_range": [0, 1.5], "scale_factor": 0.5}, [0, 1.5, NAN]),
        ([0, 3, 4], "i2", {"valid_range": [200.0, 203.0], "add_offset": 200.0}, [200, 203, NAN]),
    ],
)
@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_netcdf_missing_values(tmp_path, engine, stored, dtype, attributes, expected):
    xarray.DataArray(np.array(stored, dtype), attrs=attributes, name="y").to_netcdf(
        tmp_path / "a.nc", engine=engine
    )
    assert_array_equal(read_file(tmp_path / "a.nc"), expected)


def test_hdf5_valid_range_is_applied_unless_its_units_are_ambiguous(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, limits in {"packed": [0, 3], "ambiguous": [0.0, 3.0]}.items():
            file.create_dataset(name, data=[2, 4]).attrs.update(scale_factor=0.5, valid_range=limits)
    assert_array_equal(read_file(tmp_path / "a.h5", key="packed"), [1, NAN])
    with pytest.raises(JobError, match="could be in either units"):
        read_file(tmp_path / "a.h5", key="ambiguous")


def test_cdf5_is_named(tmp_path):
    (tmp_path / "a.nc").write_bytes(b"CDF\x05" + bytes(44))
    with pytest.raises(JobError, match=r"CDF-5.*nccopy"):
        read_file(tmp_path / "a.nc")


@pytest.mark.parametrize("planar_config", ["separate", "contig"])
def test_each_geotiff_band_has_its_own_scale(tmp_path, planar_config):
    stored = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    items = '<Item sample="0" role="scale">0.5</Item><Item sample="2" role="scale">3</Item>'
    items += '<Item sample="1" role="offset">7</Item><Item sample="1" role="description">head</Item>'
    tifffile.imwrite(
        tmp_path / "a.tif",
        stored if planar_config == "separate" else stored.transpose(1, 2, 0),
        photometric="minisblack",
        planarconfig=planar_config,
        metadata=None,
        extratags=[(42113, "s", 0, "21"), (42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>")],
    )
    expected = np.stack([stored[0] / 2, stored[1] + 7, stored[2] * 3])
    assert_array_equal(read_file(tmp_path / "a.tif"), np.where(stored == 21, NAN, expected))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ([("PixelPaddingValue", "SS", -2000)], [NAN, -3998, 10]),
        ([("PixelPaddingValue", "US", 63536)], [NAN, -3998, 10]),
        ([("PixelPaddingValue", "SS", -1500), ("PixelPaddingRangeLimit", "SS", -2000)], [NAN, NAN, 10]),
    ],
)
def test_dicom_padding_is_not_observed(tmp_path, tags, expected):
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.CTImageStorage
    dicom.set_pixel_data(np.array([[-2000, -1999, 5]], np.int16), "MONOCHROME2", 16)
    dicom.RescaleSlope, dicom.RescaleIntercept = 2, 0
    for tag in tags:
        dicom.add_new(*tag)
    dicom.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert_array_equal(read_file(tmp_path / "a.dcm"), [expected])


def test_dicom_doses_and_palettes(tmp_path):
    stored = np.array([[0, 1, 2], [2, 1, 0]], np.uint8)
    dose, rgb_image = pydicom.Dataset(), pydicom.Dataset()
    dose.set_pixel_data(stored, "MONOCHROME2", 8)
    dose.DoseGridScaling = 0.25
    rgb_image.set_pixel_data(stored, "PALETTE COLOR", 8)
    palette = np.arange(9, dtype="<u2").reshape(3, 3) * 1000
    for color, levels in zip(("Red", "Green", "Blue"), palette, strict=True):
        rgb_image.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [3, 0, 16])
        rgb_image.add_new(f"{color}PaletteColorLookupTableData", "OW", levels.tobytes())
    for dicom, expected in ((dose, stored / 4), (rgb_image, palette[:, stored])):
        dicom.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        dicom.save_as(tmp_path / "a.dcm", enforce_file_format=True)
        assert_array_equal(read_file(tmp_path / "a.dcm"), expected)


def test_palette_reads_as_labels_unless_colors_are_requested(tmp_path):
    path, labels = tmp_path / "a.png", np.array([[0, 1], [2, 1]], np.uint8)
    image, palette = Image.fromarray(labels), np.array([[0, 0, 0], [200, 0, 0], [0, 90, 30]], np.uint8)
    image.putpalette(palette.tobytes())
    image.save(path)
    assert_array_equal(read_file(path), labels)
    assert_array_equal(read_file(path, (2, 2)), labels)
    assert_array_equal(read_file(path, (3, 2, 2)), palette.T[:, labels])
    assert_array_equal(read_file(path, key="colours"), palette.T[:, labels])
    image.putpalette([0, 0, 0, 100, 100, 100, 200, 200, 200])
    image.save(path)
    with pytest.raises(JobError, match="'key: labels' or 'key: colours'"):
        read_file(path)
    assert_array_equal(read_file(path, key="labels"), labels)
    assert_array_equal(read_file(path, key="colours"), 100 * labels)


@pytest.mark.parametrize("kind", [nibabel.AnalyzeImage, nibabel.Nifti1Pair])
def test_analyze_header_is_not_detected_as_cfl(tmp_path, kind):
    kind(CUBE.real, np.eye(4)).to_filename(tmp_path / "a.img")
    for name in ("a.hdr", "a.img"):
        assert_array_equal(read_file(tmp_path / name), CUBE.real)


def test_yaml_in_another_encoding(tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1  # 20 °C\n", encoding="utf-16")
    assert read_yaml(tmp_path / "a.yaml") == {"seed": 1}
    (tmp_path / "a.yaml").write_text("seed: 1  # 20 °C\n", encoding="cp1252")
    with pytest.raises(JobError, match="save it as UTF-8"):
        read_yaml(tmp_path / "a.yaml")


def test_fits_extensions(tmp_path):
    table = fits.BinTableHDU(np.rec.fromarrays([[1.0, 2.0], [3.0, 4.0]], names="TIME,FLUX"))
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(np.eye(2), name="SCI"), table]).writeto(
        tmp_path / "a.fits"
    )
    for key in (None, "sci", "1"):
        assert_array_equal(read_file(tmp_path / "a.fits", key=key), np.eye(2))
    assert_array_equal(read_file(tmp_path / "a.fits", columns="flux"), [3, 4])


def test_query_formats_import_no_slow_modules(tmp_path):
    (tmp_path / "y.csv").write_text("time,head\n1,2.5D+00\n")
    modules = ", ".join(f"zoapmc.formats.{name}" for name in ("arrays", "npy", "text", "raw", "cfl"))
    code = (
        f"import sys, {modules}; zoapmc.formats.arrays.read_array('y.csv');"
        "print(*{'torch', 'scipy', 'h5py', 'PIL', 'pandas'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).strip() == ""
