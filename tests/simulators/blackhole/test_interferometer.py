import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.problem.measurement import view_as_real_rows
from zoapmc_simulators.blackhole import ring, sources
from zoapmc_simulators.blackhole import table as tables
from zoapmc_simulators.blackhole.closures import ClosureLikelihood, Closures
from zoapmc_simulators.blackhole.images import to_fits
from zoapmc_simulators.blackhole.synthetic import add_station_errors
from zoapmc_simulators.blackhole.units import MICROARCSECOND, TYPICAL_MEAN
from zoapmc_simulators.blackhole.visibilities import Visibilities


def to_real_rows(output):
    return view_as_real_rows(torch.as_tensor(output)[None])


def test_gaussian_visibilities_match_the_closed_form(build_telescope, evaluate_field, make_gaussian, device):
    simulator = build_telescope(device=device)
    u, v = np.vstack([simulator.fitted.uv, [0, 0]]).T * MICROARCSECOND
    expected = np.exp(-2 * (np.pi * 5) ** 2 * (u**2 + v**2) + 2j * np.pi * (12 * u - 7 * v))
    expected *= (np.sinc(2 * u) * np.sinc(2 * v)) ** 2
    np.testing.assert_allclose(evaluate_field(simulator, make_gaussian(12, -7), device), expected, atol=1e-10)
    assert evaluate_field(simulator, make_gaussian().astype("f4"), device).dtype == np.complex64


@pytest.mark.parametrize("count", range(3, 9))
def test_a_full_array_has_the_known_number_of_closures(count):
    pairs = np.transpose(np.triu_indices(count, 1))
    ones = np.ones(len(pairs))
    sigma = np.random.default_rng(0).lognormal(-3, 3, len(pairs))
    table = Visibilities(ones, ones, pairs.astype(str), pairs, ones + 0j, sigma)
    closures = Closures.select_independent(table, True, torch.device("cpu"))
    assert len(closures.triangles) == (count - 1) * (count - 2) // 2
    assert len(closures.quadrangles) == count * (count - 3) // 2
    assert (
        ClosureLikelihood(closures, table, 1)
        .compute_whitener(torch.ones(1 + 2 * len(closures.triangles)))
        .any()
    )


@pytest.mark.parametrize("outputs_closures", [False, True])
def test_the_whitener_is_the_residuals_jacobian(
    build_telescope, evaluate_field, truth, outputs_closures, device
):
    simulator = build_telescope(closures=outputs_closures, device=device)
    output = 1.1 * to_real_rows(evaluate_field(simulator, truth, device))[0].to(device)
    jacobian = torch.func.jacrev(lambda y: simulator.likelihood.compute_residual(y[None])[0])(output)
    torch.testing.assert_close(simulator.likelihood.compute_whitener(output), jacobian)
    assert simulator.likelihood.compute_misfit(
        to_real_rows(evaluate_field(simulator, 0 * truth, device)).to(device)
    ).isfinite()


def test_the_misfit_is_shift_invariant_and_equal_for_both_output_modes(
    build_telescope, evaluate_field, make_gaussian
):
    image = 0.4 * make_gaussian(5, 3) + 0.2 * make_gaussian(-20, 9)
    misfits = [
        float(simulator.likelihood.compute_misfit(to_real_rows(evaluate_field(simulator, x))))
        for simulator in (build_telescope(), build_telescope(closures=True))
        for x in (image, np.roll(image, (3, -2), (0, 1)))
    ]
    np.testing.assert_allclose(misfits, misfits[0], rtol=1e-6)


def test_residuals_are_white_under_station_errors(build_telescope, evaluate_field, truth):
    simulator = build_telescope()
    noiseless = replace(
        simulator.fitted, value=evaluate_field(simulator, truth)[:-1], sigma=simulator.fitted.sigma / 30
    )
    likelihood = ClosureLikelihood(simulator.closures, noiseless, 0.6)
    rng = np.random.default_rng(0)
    noisy = noiseless.value + noiseless.sigma * (rng.normal(size=(4000, len(noiseless), 2)) @ [1, 1j])
    noisy *= add_station_errors(replace(noiseless, sigma=0 * noiseless.sigma), rng) / noiseless.value
    outputs = np.column_stack([noisy, rng.normal(0.6, 0.012, len(noisy))])
    residuals = likelihood.compute_residual(view_as_real_rows(torch.as_tensor(outputs)))
    assert (residuals.T.cov() - torch.eye(residuals.shape[1])).abs().max() < 0.1


@given(st.floats(-np.pi, np.pi))
def test_the_residual_is_continuous_across_phase_wrapping(phase):
    pairs = np.array([["a", "b"], ["a", "c"], ["b", "c"]])
    table = Visibilities(np.ones(3), np.ones(3), pairs, pairs, np.exp([1j * phase, 0, 0]), np.full(3, 0.1))
    closures = Closures.select_independent(table, True, torch.device("cpu"))
    likelihood = ClosureLikelihood(closures, table, 1)
    output = closures.compute_output(torch.tensor(np.exp([[1j * (phase + 0.1), 0, 0, 0]])))
    assert (output - likelihood.data).abs().max() < 0.11
    assert float(likelihood.compute_residual(output)[0, 0]) == pytest.approx(3**-0.5)


def test_extra_flux_on_baselines_within_a_site_changes_nothing(tmp_path, build_telescope):
    baseline = build_telescope()
    is_short = np.hypot(*baseline.raw.uv.T) < 1e7
    assert is_short.any()
    tables.write_table(tmp_path / "a.csv", replace(baseline.raw, value=baseline.raw.value * (1 + is_short)))
    np.testing.assert_allclose(
        build_telescope(tmp_path / "a.csv").observation.data, baseline.observation.data
    )


def test_a_synthetic_observation_fits_its_source_and_no_other(
    tmp_path, build_telescope, evaluate_field, truth
):
    assert build_telescope().write_observation(truth, tmp_path / "a.txt", np.random.default_rng(5))
    simulator = build_telescope(tmp_path / "a.txt", noise_floor=0)
    correct, rotated = (
        simulator.compute_metrics(x[None], evaluate_field(simulator, x)[None])
        for x in (truth, truth[::-1, ::-1])
    )
    assert 0.7 < correct["chi2_closure_phase"] < 1.3 and 0.7 < correct["chi2_log_closure_amplitude"] < 1.3
    assert rotated["chi2_closure_phase"] > 50


def test_alignment_registers_samples_and_preserves_their_fit(build_telescope, evaluate_field, truth):
    simulator = build_telescope()
    samples = np.array([ndimage.shift(truth, s).clip(0) for s in ([2.3, 1], [-1.5, 4], [2.2, -2])])
    assert np.abs(simulator.align_samples(samples, truth) - truth).max() < 0.03 * truth.max()
    aligned = simulator.align_samples(samples)
    assert aligned.min() >= 0 and aligned.std(0).max() < 0.02 * truth.max()
    offset = np.subtract(ndimage.center_of_mass(aligned[0]), ndimage.center_of_mass(truth))
    np.testing.assert_allclose(offset, [1, 1], atol=0.1)  # Random phases do not determine position.
    assert simulator.likelihood.compute_chi2(to_real_rows(evaluate_field(simulator, aligned[0]))) < 1.2


def test_calibrated_phases_restore_the_source_position(tmp_path, build_telescope, make_gaussian):
    raw = build_telescope().raw
    u, v = raw.uv.T * MICROARCSECOND
    value = 0.6 * np.exp(-2 * (np.pi * 5) ** 2 * (u**2 + v**2) + 2j * np.pi * (20 * u + 14 * v))
    tables.write_table(tmp_path / "a.csv", replace(raw, value=value))
    (aligned,) = build_telescope(tmp_path / "a.csv").align_samples(0.6 * make_gaussian()[None])
    np.testing.assert_allclose(ndimage.center_of_mass(aligned), [31.5 - 7, 31.5 - 10], atol=0.1)


def test_fits_round_trip_preserves_orientation(tmp_path, build_telescope, make_gaussian):
    image = make_gaussian(21, 11)
    content = to_fits(image, 2.0, np.array([187.7, 0.0]))
    with fits.open(io.BytesIO(content)) as file:
        peak = np.unravel_index(file[0].data.argmax(), image.shape)
        position = WCS(file[0].header).array_index_to_world_values(*peak)
    np.testing.assert_allclose((np.array(position) - [187.7, 0]) * 3.6e9, [21, 11], atol=0.01)
    (tmp_path / "a.fits").write_bytes(content)
    np.testing.assert_allclose(
        build_telescope().read_field(ArrayFile(file=tmp_path / "a.fits"), (64, 64)), image, atol=1e-12
    )


@pytest.mark.parametrize(
    "cards",
    [
        {"CDELT1": -4e-6, "CDELT2": 4e-6, "CUNIT1": "arcsec", "CUNIT2": "arcsec"},
        {"CD1_1": -0.004, "CD2_2": 0.004, "CUNIT1": "mas", "CUNIT2": "mas"},
        {"CD1_1": 4 / 3.6e9, "CD2_2": -4 / 3.6e9},
        {"CD1_2": -4 / 3.6e9, "CD2_1": 4 / 3.6e9},
        {"CDELT1": -4 / 3.6e9, "CDELT2": 4 / 3.6e9, "CROTA2": 30},
        {"CDELT1": -2 / 3.6e9, "CDELT2": 4 / 3.6e9, "PC1_1": 1.6, "PC1_2": 1.2, "PC2_1": -0.6, "PC2_2": 0.8},
    ],
)
def test_a_fits_image_is_regridded_by_its_wcs_header(tmp_path, build_telescope, cards):
    hdu = fits.ImageHDU(np.zeros((21, 25)))
    hdu.data[13, 7] = 1
    hdu.header.update(cards, CTYPE1="RA---SIN", CTYPE2="DEC--SIN", CRPIX1=13, CRPIX2=11, CRVAL1=1, CRVAL2=0)
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(tmp_path / "a.fits")
    center, position = (
        np.array(WCS(hdu.header).array_index_to_world_values(*at)) for at in ((10, 12), (13, 7))
    )
    east, north = (position - center) * 3.6e9
    image = build_telescope().read_field(ArrayFile(file=tmp_path / "a.fits"), (64, 64))
    assert image.sum() == pytest.approx(1)
    np.testing.assert_allclose(ndimage.center_of_mass(image), [31.5 - north / 2, 31.5 - east / 2], atol=0.1)


def test_another_programs_observation_fits_its_own_image(data_directory, build_telescope, evaluate_field):
    simulator = build_telescope(
        data_directory / "eht/simulated_observation.uvfits", field_of_view_uas=158, flux_jy=2, noise_floor=0
    )
    image = simulator.read_field(ArrayFile(file=data_directory / "eht/simulated_truth.fits"), (64, 64))
    assert 0.9 < simulator.likelihood.compute_chi2(to_real_rows(evaluate_field(simulator, image))) < 1.2


def test_a_ring_is_measured_and_other_shapes_are_not(make_gaussian):
    axis = (31.5 - np.arange(64)) * 2
    z = (axis[:, None] - 6) + 1j * (axis + 9)
    image = np.exp(-4 * np.log(2) * (np.abs(z) - 21) ** 2 / 12**2) * (
        1 + 0.6 * np.cos(np.angle(z) - np.radians(150))
    )
    scores = ring.measure_ring(image, 2.0)
    assert scores["ring_diameter_uas"] == pytest.approx(42, abs=0.3)
    assert "ring_width_uas" not in scores
    assert scores["ring_angle_deg"] == pytest.approx(150, abs=1)
    assert scores["ring_centre_brightness"] < 0.01
    for other in (
        ndimage.gaussian_filter(1.0 * (np.abs(z) < 30), 1),
        make_gaussian(std=15),
        make_gaussian(20) + make_gaussian(-20),
        0 * image,
    ):
        assert not ring.measure_ring(other, 2.0)


@pytest.mark.parametrize(
    ("kind", "min_count", "max_count"), [("jet", 0, 0), ("double", 0, 0), ("ring", 140, 150)]
)
def test_only_rings_get_ring_scores(kind, min_count, max_count):
    images = sources.generate_kind(kind, 150, 64, torch.Generator().manual_seed(2)).double().numpy()
    assert min_count <= sum(bool(ring.measure_ring(image, 2.2)) for image in images) <= max_count


def test_generated_sources_span_the_range_and_are_isotropic(device, build_telescope):
    images = sources.generate_sources(400, 32, torch.Generator(device).manual_seed(0)).cpu()
    assert images.min() >= 0 and images.max() <= 1 and images.amax((1, 2)).median() > 0.4
    assert float(images.mean((1, 2)).median()) == pytest.approx(TYPICAL_MEAN, rel=0.15)
    assert float(images[:, :16].sum() / images.sum()) == pytest.approx(0.5, abs=0.03)
    assert build_telescope().value_range[1] * TYPICAL_MEAN * 64**2 == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"uv_min": 0.1}, "in wavelengths"),
        ({"uv_min": 1e11}, "Every baseline is shorter"),
        ({"field_of_view_uas": 0.128}, "finest fringe"),
        ({"shape": (8, 8)}, "finest fringe"),
        ({"shape": (3, 64, 64)}, "2-D field"),
        ({"flux_jy": 0}, "flux_jy"),
        ({"average": "daily"}, "average"),
    ],
)
def test_invalid_keys_raise_job_error(build_telescope, keys, message):
    with pytest.raises(JobError, match=message):
        build_telescope(**keys)
