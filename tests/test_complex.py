"""Complex unknowns."""

import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import zoapmc
from tests.problems import WHITE_NOISE_PRIOR, assert_gaussian, make_job
from zoapmc.errors import JobError
from zoapmc.formats.exports import write_ensemble
from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.job import parse_job
from zoapmc.prior.paired import build_paired_prior
from zoapmc.report.metrics import compute_metrics
from zoapmc.runs.simulation import simulate
from zoapmc_priors.diffusion import DiffusersSpec

NOISE = 0.3


def draw_complex_normal(rng, *shape):
    return rng.normal(size=(*shape, 2)) @ [1, 1j]


def make_dense_job(**sampler):
    """Return a job, its posterior mean, and the posterior std of each component."""
    rng = np.random.default_rng(0)
    matrix, truth = draw_complex_normal(rng, 8, 12) / 4, draw_complex_normal(rng, 3, 4)
    data = matrix @ truth.ravel() + NOISE * draw_complex_normal(rng, 8)
    covariance = np.linalg.inv(np.eye(12) + matrix.conj().T @ matrix / NOISE**2)
    keys = make_job(lambda x: matrix @ x.ravel(), data, [3, 4], NOISE, **sampler) | {"truth": truth}
    keys["unknown"]["complex"] = True
    mean = covariance @ matrix.conj().T @ data / NOISE**2
    return keys, mean.reshape(3, 4), np.sqrt(covariance.diagonal().real).reshape(3, 4)


def test_posterior_matches_closed_form_and_is_stored(tmp_path, device):
    keys, mean, std = make_dense_job(samples=500)
    result = zoapmc.run(keys, tmp_path, device=device.type)
    assert result.verdict == "verified"
    assert_gaussian(result.samples.real, mean.real, std)
    assert_gaussian(result.samples.imag, mean.imag, std)
    assert_allclose(result.std, np.sqrt(2) * std, rtol=0.1)

    stored = zoapmc.read_result(tmp_path)
    assert_allclose(stored.samples, result.samples, atol=1e-6)
    assert_allclose(stored.truth["x"], keys["truth"], atol=1e-6)
    write_ensemble(stored, {}, tmp_path / "ensemble.csv")
    table = np.loadtxt(tmp_path / "ensemble.csv", delimiter=",", skiprows=1)
    assert_allclose(table[:, 1:13] + 1j * table[:, 13:], result.samples.reshape(-1, 12), atol=1e-6)


def test_complex_and_real_scalar_parts(tmp_path):
    def forward(parts):
        return np.array([parts["gain"], parts["gain"] + parts["shift"]])

    keys = make_job(forward, [1 - 2j, 1.5 - 2j], None, 0.01, samples=64)
    keys["unknown"] = {"parts": {"gain": {"complex": True}, "shift": {}}}
    mean = zoapmc.run(keys, tmp_path).mean
    assert_allclose([mean["gain"], mean["shift"]], [1 - 2j, 0.5], atol=0.01)
    names = [line.split(",")[0] for line in (tmp_path / "parameters.csv").read_text().splitlines()]
    assert names[1:] == ["gain.real", "gain.imag", "shift"]


def test_a_function_in_a_file_resumes_after_an_edit(tmp_path):
    (model := tmp_path / "model.py").write_text("def forward(x):\n    return 2j * x\n")
    keys = make_job(f"{model}:forward", [1j, 2], [2], samples=8) | {
        "unknown": {"shape": [2], "complex": True}
    }
    first = zoapmc.run(keys, tmp_path / "out")
    model.write_text("def forward(x):\n    return x * 2j\n")
    assert_allclose(zoapmc.run(keys, tmp_path / "out", resume=True).samples, first.samples, atol=1e-6)


def test_external_program_receives_complex_values(tmp_path):
    values = draw_complex_normal(np.random.default_rng(0), 3)
    np.save(tmp_path / "given.npy", values)
    program = "import numpy as np; np.save('y.npy', 1j * np.load('x.npy'))"
    command = {"command": [sys.executable, "-c", program], "input": "x.npy", "output": "y.npy"}
    keys = {"unknown": {"shape": [3], "complex": True}, "prior": WHITE_NOISE_PRIOR}
    keys |= {"simulator": {"type": "command", **command}, "measurement": {"file": values, "noise_std": 1}}
    simulate(parse_job(keys, tmp_path), tmp_path / "given.npy", tmp_path / "out.npy", False, "cpu")
    assert_allclose(np.load(tmp_path / "out.npy"), 1j * values)


@pytest.mark.parametrize(
    ("unknown", "message"),
    [
        ({"bounds": [0, 1]}, "takes no 'bounds'"),
        ({"transform": "log"}, "takes no 'transform'"),
        ({"complex": False}, "Add 'complex: true' to unknown"),
    ],
)
def test_incompatible_complex_keys_are_rejected(unknown, message):
    keys = make_dense_job()[0]
    keys["unknown"] |= unknown
    with pytest.raises(JobError, match=message):
        zoapmc.run(keys)


def test_metrics_use_complex_distance():
    truth = np.ones((16, 16), complex)
    scores = compute_metrics({"x": np.stack([truth + 0.06 + 0.08j] * 2)}, {"x": truth}, {"x": 1.0})
    assert scores["psnr"] == pytest.approx(20)


def test_magnitude_prior_denoises_under_smooth_phase(device):
    spec, rng = DiffusersSpec(type="diffusers", model="brain", precision="float32"), np.random.default_rng(0)
    magnitude_prior, paired_prior = (
        spec.build_complex((64, 64), None, device),
        build_paired_prior(spec.build((64, 64), None, device)),
    )
    rows, columns = np.mgrid[-1:1:64j, -1:1:64j]
    clean = np.load(get_example_directory("mri") / "truth.npy") * np.exp(1j * (3 * rows + 2 * columns**2))
    noisy = clean + 0.1 * draw_complex_normal(rng, 64, 64)

    def denoised(prior, image):
        values = torch.as_tensor(np.stack([image.real, image.imag]), device=device)[None]
        sigma = 0.1 / float(magnitude_prior.scale)
        real, imaginary = prior.decode(prior.denoise(prior.encode(values), sigma))[0].cpu().numpy()
        return real + 1j * imaginary

    estimate = denoised(magnitude_prior, noisy)
    errors = [np.linalg.norm(image - clean) for image in (estimate, denoised(paired_prior, noisy), noisy)]
    assert errors[0] < 0.6 * min(errors[1:])
    assert_allclose(denoised(magnitude_prior, np.exp(2j) * noisy), np.exp(2j) * estimate, atol=1e-3)
