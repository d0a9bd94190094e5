import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import zoapmc
from zoapmc.commands import main
from zoapmc.errors import JobError
from zoapmc.jobs.examples import get_example_directory
from zoapmc_simulators.mri import MRISpec
from zoapmc_simulators.mri.fourier import MaskedFourier, to_kspace
from zoapmc_simulators.mri.masks import make_cartesian_mask, make_radial_mask

EXAMPLE = get_example_directory("mri") / "kspace.npy"


def test_a_centred_impulse_of_odd_size_has_a_flat_real_spectrum(build_simulator, evaluate_field, device):
    impulse = np.zeros((5, 7))
    impulse[2, 3] = 1
    output = evaluate_field(
        build_simulator("mri", shape=(5, 7), undersample=1, device=device), impulse, device
    )
    np.testing.assert_allclose(output, np.full((5, 7), 35**-0.5), atol=1e-14)


@given(st.integers(2, 12), st.integers(2, 12), st.booleans())
def test_masked_fourier_matches_the_centered_dft(rows, columns, is_complex):
    rng = np.random.default_rng(rows * columns)
    mask, image = rng.random((rows, columns)) < 0.6, rng.normal(size=(2, rows, columns))
    image = image * 1j**0.3 if is_complex else image
    row_dft, column_dft = (
        np.exp(-2j * np.pi * np.outer(*[np.arange(n) - n // 2] * 2) / n) / n**0.5 for n in (rows, columns)
    )
    actual = MaskedFourier(mask, torch.device("cpu"))(torch.tensor(image))
    np.testing.assert_allclose(actual, (row_dft @ image @ column_dft)[:, mask], atol=1e-12)
    np.testing.assert_allclose(actual, to_kspace(image)[:, mask], atol=1e-12)


@pytest.mark.parametrize("pattern", [make_radial_mask, make_cartesian_mask])
@given(st.integers(48, 200), st.integers(48, 200), st.floats(3, 8))
def test_masks_include_the_center_and_match_the_undersampling_factor(pattern, rows, columns, factor):
    mask = pattern((rows, columns), factor)
    assert mask[rows // 2, columns // 2] and 1 / mask.mean() == pytest.approx(factor, rel=0.25)
    assert pattern((rows, columns), 1).all()


def test_mask_shape_noise_and_scale_are_inferred_from_the_data(build_simulator, evaluate_field, brain_image):
    simulator = build_simulator("mri", EXAMPLE)
    observed = ~np.isnan(simulator.observation.data)
    assert simulator.shape == (64, 64) and (observed == make_radial_mask((64, 64), 4)).all()
    assert simulator.observation.noise_std == pytest.approx(0.01, rel=0.07)
    assert simulator.value_range == pytest.approx((0, 1), abs=0.15)
    np.testing.assert_allclose(
        evaluate_field(simulator, brain_image), to_kspace(brain_image) * observed, atol=1e-12
    )


def test_a_mask_undersamples_full_data(build_simulator, brain_image):
    mask = np.random.default_rng(0).random(brain_image.shape) < 0.3
    for keys, expected in [
        ({"mask": mask}, mask),
        ({"mask": "cartesian", "undersample": 3}, make_cartesian_mask(brain_image.shape, 3)),
    ]:
        assert (
            np.isnan(build_simulator("mri", to_kspace(brain_image), **keys).observation.data) == ~expected
        ).all()


def test_simulated_noise_stays_on_the_mask(tmp_path, brain_image):
    np.save(tmp_path / "x.npy", brain_image)
    (tmp_path / "job.yaml").write_text("simulator: {type: mri}\nmeasurement: {file: y.npy, noise_std: 0.01}")
    job, x, y = (str(tmp_path / name) for name in ("job.yaml", "x.npy", "y.npy"))
    for factor in (8, 4):  # The second run finds the first one's file, and must not keep its mask.
        options = [
            "--input",
            x,
            "--output",
            y,
            "--noise",
            "--overwrite",
            "--set",
            f"simulator.undersample={factor}",
        ]
        run = CliRunner().invoke(main, ["simulate", job, *options])
        assert run.exit_code == 0, run.output
        assert ((np.load(y) != 0) == make_radial_mask(brain_image.shape, factor)).all()


def test_a_run_improves_on_zero_filling_and_plots_the_comparison(brain_image):
    small = brain_image.reshape(16, 4, 16, 4).mean((1, 3))
    noise = np.random.default_rng(0).normal(0, 0.01, (16, 16, 2)) @ [1, 1j]
    job = {
        "simulator": {"type": "mri", "mask": "cartesian", "undersample": 2},
        "measurement": {"file": to_kspace(small) + noise, "noise_std": 0.01},
        "prior": {"type": "gaussian-field", "mean": 0.3, "std": 0.3, "correlation_length": 1.5},
        "truth": small,
    }
    result = zoapmc.run(job)
    assert 0.7 < result.chi2 < 1.4
    assert np.linalg.norm(result.mean - small) < 0.8 * np.linalg.norm(result.details["zero_filled"] - small)
    (figure,) = MRISpec.build_figures(result).values()
    assert figure.axes[1].get_title().startswith("Zero-filled")


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ([], {}, "needs unknown.shape"),
        ([np.ones((8, 8))], {}, "k-space is complex"),
        ([np.zeros((8, 8), complex)], {}, "no data on the mask"),
        ([EXAMPLE], {"shape": (32, 32)}, "but unknown.shape is"),
        ([EXAMPLE], {"mask": np.ones((32, 32))}, "shape"),
        ([EXAMPLE], {"mask": np.full((64, 64), 0.5)}, "a mask holds 1"),
        ([EXAMPLE], {"mask": np.ones((64, 64)), "undersample": 2}, "not to a file"),
        ([EXAMPLE], {"undersample": 0.25}, "undersample"),
        ([EXAMPLE, EXAMPLE], {}, "one measurement file"),
    ],
)
def test_invalid_input_raises_job_error(build_simulator, files, keys, message):
    with pytest.raises(JobError, match=message):
        build_simulator("mri", *files, **keys)
