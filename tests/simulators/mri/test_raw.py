import re
from types import SimpleNamespace

import h5py
import ismrmrd
import numpy as np
import pytest
import torch

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, write_array
from zoapmc_simulators.mri import phase
from zoapmc_simulators.mri.coils import find_coil_axis, mix_coils
from zoapmc_simulators.mri.files import read_scan
from zoapmc_simulators.mri.fourier import to_image, to_kspace
from zoapmc_simulators.mri.masks import make_cartesian_mask

NOISE_STD = 0.01
HEADER = """<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>
<encodedSpace><matrixSize><x>{rows}</x><y>{columns}</y><z>1</z></matrixSize></encodedSpace>
<reconSpace><matrixSize><x>{kept}</x><y>{columns}</y><z>1</z></matrixSize></reconSpace>
<encodingLimits><kspace_encoding_step_1><center>{centre}</center></kspace_encoding_step_1></encodingLimits>
<trajectory>{trajectory}</trajectory></encoding></ismrmrdHeader>"""


@pytest.fixture(scope="module")
def scan(brain_image):
    """Four coils with correlated noise, an image with phase, odd and unequal sides, every other line."""
    image = np.pad(brain_image, ((6, 5), (0, 0)))[:, 3:-4]
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in image.shape), indexing="ij")
    corners = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j])[:, None, None]
    maps = 1 / (x + 1j * y - 1.2 * corners)
    maps /= np.linalg.norm(maps, axis=0)
    angle = 3 * x + 2 * y**2
    rng = np.random.default_rng(0)
    mixing = np.eye(4) + 0.5 * np.exp(2j * np.pi * rng.random((4, 4)))
    mixing *= 2 / np.linalg.norm(mixing)
    noise = mix_coils(mixing, rng.normal(0, NOISE_STD, (*maps.shape, 2)) @ [1, 1j])
    mask = make_cartesian_mask(image.shape, 2)
    kspace = mask * (to_kspace(maps * np.exp(1j * angle) * image) + noise)
    return SimpleNamespace(image=image, maps=maps, angle=angle, mask=mask, noise=noise, kspace=kspace)


def compute_chi2(simulator, output):
    observation = simulator.observation
    return np.nanmean(np.abs(output - observation.data) ** 2) / (2 * observation.noise_std**2)


def compute_max_correlation(noise):
    return np.abs(np.corrcoef(noise.reshape(len(noise), -1)) - np.eye(len(noise))).max()


def test_supplied_maps_and_phase_give_the_closed_form(build_simulator, evaluate_field, scan, device):
    simulator = build_simulator(
        "mri", shape=scan.image.shape, coil_maps=scan.maps, phase=scan.angle, mask=scan.mask, device=device
    )
    np.testing.assert_allclose(
        evaluate_field(simulator, scan.image, device), scan.kspace - scan.mask * scan.noise, atol=1e-12
    )


def test_correlated_noise_is_measured_and_whitened(build_simulator, evaluate_field, scan, tmp_path):
    simulator = build_simulator("mri", scan.kspace, coil_maps=scan.maps, phase=scan.angle)
    output = evaluate_field(simulator, scan.image)
    assert (
        compute_max_correlation(scan.noise) > 0.5
        and compute_max_correlation((output - simulator.observation.data)[:, scan.mask]) < 0.2
    )
    assert compute_chi2(simulator, output) == pytest.approx(1, abs=0.15)
    assert simulator.write_observation(scan.image, tmp_path / "y.npy", None)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), scan.kspace - scan.mask * scan.noise, atol=1e-12)


@pytest.mark.parametrize(("axis", "scale", "axis_name"), [(0, 1, "first"), (2, 1e-6, "last")])
def test_calibration_needs_only_the_kspace_data(
    build_simulator, evaluate_field, scan, axis, scale, axis_name
):
    simulator = build_simulator("mri", np.moveaxis(scan.kspace, 0, axis) * scale)
    assert simulator.shape == scan.image.shape and f"4 coils on the {axis_name} axis" in simulator.notes[0]
    assert simulator.value_range[1] == pytest.approx(scale, rel=0.1)
    assert compute_chi2(simulator, evaluate_field(simulator, scale * scan.image)) < 1.5


def test_no_phase_is_estimated_for_a_real_image_with_supplied_maps(build_simulator, scan):
    kspace = scan.mask * (to_kspace(scan.maps * scan.image) + scan.noise)
    simulator = build_simulator(
        "mri", kspace, coil_maps=np.moveaxis(scan.maps, 0, 2), measurement_spec={"noise_std": NOISE_STD}
    )
    np.testing.assert_array_equal(simulator.calibration.maps, scan.maps)


@pytest.mark.parametrize("phase_factor", [-1, 1j, "ramp"])
def test_one_coil_with_phase_is_fitted_to_the_noise(
    build_simulator, evaluate_field, brain_image, phase_factor
):
    noise = np.random.default_rng(0).normal(0, NOISE_STD, (64, 64, 2)) @ [1, 1j]
    kspace = (
        np.roll(to_kspace(brain_image), (1, -5), (0, 1))
        if phase_factor == "ramp"
        else phase_factor * to_kspace(brain_image)
    )
    simulator = build_simulator("mri", kspace + noise, measurement_spec={"noise_std": NOISE_STD})
    assert compute_chi2(simulator, evaluate_field(simulator, brain_image)) < 1.1


def test_calibration_ignores_held_out_and_masked_points(build_simulator, scan, monkeypatch):
    monkeypatch.setattr(phase, "MAX_LBFGS_ITERATIONS", 3)
    allowed = np.ones(scan.kspace.shape)
    allowed[:, :4] = 0
    section = {"holdout": 0.1, "mask": allowed}
    first = build_simulator("mri", scan.kspace, measurement_spec=section)
    is_held_out = first.observation.held_out
    assert (
        is_held_out.sum() / (scan.mask * allowed).sum() == pytest.approx(0.1, abs=0.001)
        and (is_held_out == is_held_out[0]).all()
    )
    second = build_simulator(
        "mri", np.where(is_held_out | (allowed == 0), 99, scan.kspace), measurement_spec=section
    )
    np.testing.assert_array_equal(first.calibration.maps, second.calibration.maps)
    noisy_output = mix_coils(first.calibration.whitening, scan.kspace + scan.noise)
    expected = np.linalg.norm(scan.noise[is_held_out]) / np.linalg.norm(scan.kspace[is_held_out])
    assert first.compute_metrics(None, np.array([noisy_output, noisy_output]))[
        "holdout_kspace_error"
    ] == pytest.approx(expected)


def test_the_real_one_coil_scan_is_fitted_to_its_noise(data_directory, build_simulator):
    simulator = build_simulator("mri", data_directory / "kspace/se_t1_sag_data.mat")
    assert simulator.observation.noise_std == pytest.approx(3.3, rel=0.15)
    image = to_image(np.nan_to_num(simulator.observation.data))
    imaginary = (image * simulator.calibration.maps[0].conj()).imag
    assert imaginary.std() < simulator.observation.noise_std < image.imag.std() / 5


@pytest.mark.parametrize(
    ("stored", "declared_axis", "image", "expected"),
    [
        ((8, 230, 180), None, None, 0),
        ((230, 180, 1, 8), None, None, 2),
        ((230, 180, 1, 8), 3, None, 2),
        ((1, 64, 64), 0, None, None),
        ((40, 48, 48), None, None, 0),
        ((30, 40, 50), None, (30, 40), 2),
        ((30, 40, 50), -2, None, 1),
    ],
)
def test_the_coil_axis_is_inferred(stored, declared_axis, image, expected):
    assert find_coil_axis(stored, declared_axis, image, "a") == expected


def test_ambiguous_and_invalid_layouts_are_rejected(build_simulator, scan):
    for files, keys, message in [
        ([np.ones((32, 32, 32), complex)], {}, "which axis holds the coils"),
        ([np.ones((2, 4, 32, 32), complex)], {}, "one slice has two axes"),
        ([scan.kspace], {"coil_axis": 3}, "coil_axis is 3"),
        ([scan.kspace], {"coil_maps": scan.maps[:3]}, "not 4 coil maps"),
        ([scan.kspace], {"coil_maps": scan.maps.swapaxes(1, 2)}, "not 4 coil maps"),
        ([scan.kspace], {"phase": False}, "must be estimated too"),
        ([np.fft.ifftshift(scan.kspace)], {}, "must be centred"),
        ([scan.kspace * (np.arange(57) % 3 == 1)], {}, "fully sampled centre"),
        ([scan.kspace], {"slice": 1}, "only to fastMRI"),
    ]:
        with pytest.raises(JobError, match=message):
            build_simulator("mri", *files, **keys)


def test_bart_files_are_read(tmp_path, build_simulator, scan):
    for name, array in (("k.cfl", scan.kspace), ("s.cfl", scan.maps)):
        write_array(tmp_path / name, np.moveaxis(array, 0, 2)[:, :, None])
    simulator = build_simulator(
        "mri",
        tmp_path / "k.cfl",
        coil_maps=tmp_path / "s.cfl",
        phase="none",
        measurement_spec={"noise_std": 1},
    )
    np.testing.assert_allclose(
        np.nan_to_num(simulator.observation.data), np.moveaxis(scan.kspace, 0, 2), atol=1e-6
    )
    torch.testing.assert_close(simulator.maps, torch.tensor(scan.maps), atol=1e-6, rtol=0)


def oversample_readout(scan, trajectory="cartesian"):
    rows, columns = scan.image.shape
    kspace = scan.mask[0] * to_kspace(
        np.pad(to_image(scan.kspace), ((0, 0), (rows - rows // 2, rows // 2), (0, 0)))
    )
    header = HEADER.format(
        rows=2 * rows, columns=columns, kept=rows, centre=columns // 2 + 3, trajectory=trajectory
    )
    return kspace.astype("c8"), header


def test_fastmri_files_are_read(tmp_path, scan):
    kspace, header = oversample_readout(scan)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(kspace=[2 * kspace, kspace, 3 * kspace], mask=scan.mask[0], ismrmrd_header=header)
    source = ArrayFile(file=tmp_path / "a.h5")
    middle = read_scan(source, None)
    np.testing.assert_allclose(middle.kspace, scan.kspace, atol=1e-5)
    assert (middle.kspace.any(0) == scan.mask).all() and (middle.slice, middle.slices) == (1, 3)
    np.testing.assert_allclose(read_scan(source, 2).kspace, 3 * scan.kspace, atol=1e-5)
    with pytest.raises(JobError, match="numbered 0 to 2"):
        read_scan(source, 3)


def write_ismrmrd(
    path, scan, trajectory="cartesian", edit=lambda header: header, extra_lines=(), gain=1, flags=None
):
    """Write `scan` as ISMRMRD, followed by `extra_lines` of (data, step, flag).

    `flags` maps an encoding step to its flag, or to False to omit the line.
    """
    kspace, header = oversample_readout(scan, trajectory)
    with ismrmrd.Dataset(path) as dataset:
        dataset.write_xml_header(edit(header))

        def append(data, line=0, flag=None, **fields):
            acquisition = ismrmrd.Acquisition.from_array(
                data.astype("c8"), center_sample=len(data[0]) // 2, **fields
            )
            acquisition.idx.kspace_encode_step_1 = line
            if flag:
                acquisition.set_flag(flag)
            dataset.append_acquisition(acquisition)

        append(gain * scan.noise.reshape(4, -1) / 2, flag=ismrmrd.ACQ_IS_NOISE_MEASUREMENT, sample_time_us=10)
        append(np.full(kspace.shape[:2], 99), 30, ismrmrd.ACQ_IS_NAVIGATION_DATA)
        for line in np.flatnonzero(scan.mask[0])[::-1]:
            if (flag := (flags or {}).get(line + 3)) is not False:
                append(kspace[:, :, line], line + 3, flag, sample_time_us=2.5)
        for line in extra_lines:
            append(*line)
    return path


def make_header_edit(element):
    return lambda header: header.replace("<trajectory>", element + "<trajectory>")


def test_ismrmrd_files_are_read_with_their_noise_scan(tmp_path, build_simulator, evaluate_field, scan):
    path = write_ismrmrd(tmp_path / "a.h5", scan)
    np.testing.assert_allclose(read_scan(ArrayFile(file=path), None).kspace, scan.kspace, atol=1e-5)
    simulator = build_simulator("mri", path, coil_maps=scan.maps, phase=scan.angle)
    assert compute_chi2(simulator, evaluate_field(simulator, scan.image)) == pytest.approx(1, abs=0.03)
    with pytest.raises(JobError, match="only 2-D Cartesian"):
        build_simulator("mri", write_ismrmrd(tmp_path / "b.mrd", scan, "spiral"))


@pytest.mark.parametrize(
    ("encoded", "recon", "views"), [(1, 1, None), (2, 2, (440, 220)), (1, 1, (440, 220))]
)
def test_oversampling_is_cropped_however_the_header_shows_it(tmp_path, scan, encoded, recon, views):
    def edit(header):
        for space, factor, view in zip(
            ("encoded", "recon"), (encoded, recon), views or (220, 220), strict=True
        ):
            sizes = (
                f"<fieldOfView_mm><x>{view}.0</x></fieldOfView_mm><matrixSize><x>{factor * len(scan.image)}"
            )
            header = re.sub(rf"(?<=<{space}Space>)<matrixSize><x>\d+", sizes, header)
        return header

    actual = read_scan(ArrayFile(file=write_ismrmrd(tmp_path / "a.h5", scan, edit=edit)), None)
    np.testing.assert_allclose(actual.kspace, scan.kspace, atol=1e-5)


@pytest.mark.parametrize(
    ("flag", "mode"),
    [
        ("PHASE_STABILIZATION", "embedded"),
        ("PHASE_STABILIZATION_REFERENCE", "embedded"),
        ("PARALLEL_CALIBRATION", "separate"),
        ("PARALLEL_CALIBRATION", "other"),
    ],
)
def test_only_imaging_lines_are_averaged(tmp_path, scan, flag, mode):
    center = scan.image.shape[1] // 2 + 3
    path = write_ismrmrd(
        tmp_path / "a.h5",
        scan,
        edit=make_header_edit(f"<calibrationMode>{mode}</calibrationMode>"),
        extra_lines=[(np.full((4, 40), 9), center, getattr(ismrmrd, f"ACQ_IS_{flag}"))],
        flags={center + 1: ismrmrd.ACQ_IS_PARALLEL_CALIBRATION} if mode == "embedded" else None,
    )
    np.testing.assert_allclose(read_scan(ArrayFile(file=path), None).kspace, scan.kspace, atol=1e-5)


def test_coil_maps_come_from_a_separate_reference_scan(tmp_path, build_simulator, scan):
    rows, columns = scan.image.shape
    other = to_kspace(
        np.pad(scan.maps * np.sqrt(scan.image.clip(0)), ((0, 0), (rows - rows // 2, rows // 2), (0, 0)))
    )
    flag = ismrmrd.ACQ_IS_PARALLEL_CALIBRATION
    path = write_ismrmrd(
        tmp_path / "a.h5",
        scan,
        edit=make_header_edit("<calibrationMode>separate</calibrationMode>"),
        extra_lines=[(other[:, :, columns // 2 - 12 + step], step, flag) for step in range(24)],
        flags={columns // 2 + 3 + step: False for step in (-3, -1, 1, 3)},
    )
    actual = build_simulator("mri", path).calibration
    maps = mix_coils(np.linalg.inv(actual.whitening), actual.maps)
    assert np.abs((maps * scan.maps.conj()).sum(0))[scan.image > 0.2].mean() > 0.99


@pytest.mark.parametrize(
    ("gain", "bandwidth_fraction", "is_used"), [(0.01, 1, False), (5, 1, False), (0.8, 0.64, True)]
)
def test_the_noise_estimate_is_robust_to_an_inconsistent_noise_scan(
    tmp_path, build_simulator, evaluate_field, scan, gain, bandwidth_fraction, is_used
):
    edit = make_header_edit(
        f"<relativeReceiverNoiseBandwidth>{bandwidth_fraction}</relativeReceiverNoiseBandwidth>"
    )
    path = write_ismrmrd(tmp_path / "a.h5", scan, edit=edit, gain=gain)
    simulator = build_simulator("mri", path, coil_maps=scan.maps, phase=scan.angle)
    assert compute_chi2(simulator, evaluate_field(simulator, scan.image)) == pytest.approx(
        1, abs=0.03 if is_used else 0.25
    )
    assert any("not used" in note for note in simulator.notes) != is_used
