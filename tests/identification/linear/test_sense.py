from dataclasses import is_dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zoapmc
from tests.identification.linear.maps import assert_operator_matches, assert_posterior_matches, generate_data
from tests.problems import make_job, make_smooth_field
from zoapmc.formats.state import load_state
from zoapmc.operators.sense import SenseOperator
from zoapmc.runs.assembly import MODEL_FILE


def build_coil_forward(shape, coil_count, seed=0, dtype=np.complex128):
    """Random sensitivity maps, each with its own frequencies and gains, and the outputs in random order."""
    rng, maps_shape = np.random.default_rng(seed), (coil_count, *shape)
    maps = (rng.uniform(0.2, 1, maps_shape) * np.exp(6j * rng.random(maps_shape))).astype(dtype)
    indices = rng.permutation(maps.size)[: maps.size // 4]
    gains = (rng.uniform(0.5, 1, len(indices)) * np.exp(6j * rng.random(len(indices)))).astype(dtype)

    def forward(x):
        library = torch if torch.is_tensor(x) else np
        images = library.asarray(maps) * (x if library is torch else x.astype(dtype))
        spectra = library.fft.fftn(images, None, tuple(range(1, maps.ndim)), "ortho")
        return spectra.reshape(-1)[indices] * library.asarray(gains)

    return forward


def run_job(forward, shape, output_directory=None, device="cpu", **sampler):
    settings = make_job(forward, generate_data(forward, shape), shape, 0.3, **sampler)
    return zoapmc.run(settings, output_directory, device=str(device))


def find_sense_operators(state):
    if isinstance(state, SenseOperator):
        yield state
    elif is_dataclass(state) or isinstance(state, tuple | list):
        for child in vars(state).values() if is_dataclass(state) else state:
            yield from find_sense_operators(child)


@settings(max_examples=8, deadline=None)
@given(
    st.sampled_from([(400,), (17, 23), (14, 28), (7, 8, 9)]),
    st.integers(1, 5),
    st.sampled_from([np.complex64, np.complex128]),
    st.integers(0, 99),
)
def test_job_saves_an_operator_that_matches_the_simulator(tmp_path_factory, shape, coil_count, dtype, seed):
    forward, directory = build_coil_forward(shape, coil_count, seed, dtype), tmp_path_factory.mktemp("sense")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("zoapmc.report.page.write_report", lambda *_: [])
        assert run_job(forward, shape, directory, samples=2, steps=4).queries < 80
    operator = next(find_sense_operators(load_state(directory / MODEL_FILE, torch.device("cpu"))))
    assert_operator_matches(operator, forward, shape, 1e-3)


def test_job_posterior_matches_the_closed_form(device):
    forward = build_coil_forward((18, 20), 2)
    result = run_job(forward, (18, 20), device=device)
    assert result.diagnostics["sparse_in"] == "windowed waves"
    assert_posterior_matches(result, forward, (18, 20), 0.3)


def test_job_identifies_regular_undersampling():
    sensitivity_map = np.exp(make_smooth_field(32) * (0.3 + 1j))
    result = run_job(lambda x: np.fft.fft2(sensitivity_map * x, norm="ortho")[::2], (32, 32), samples=2)
    assert result.diagnostics["sparse_in"] == "windowed waves" and result.queries < 60


def test_job_models_one_output_outside_the_structure():
    regular = build_coil_forward((18, 20), 2)

    def forward(x):
        outputs = regular(x)
        outputs[5] += 3 * x[0, 0]  # far from the impulses that estimate the frequencies
        return outputs

    result = run_job(forward, (18, 20), samples=8)
    assert result.diagnostics["sparse_in"] == "none" and result.chi2 < 1.5


def test_job_reuses_a_saved_operator(tmp_path):
    forward = build_coil_forward((18, 20), 3)
    run_job(forward, (18, 20), tmp_path, samples=4)
    second = run_job(forward, (18, 20), samples=4, reuse=tmp_path)
    assert second.diagnostics["model_reused"] and second.queries < 15 and second.chi2 < 1.5


def test_job_with_the_exact_estimator_identifies_the_operator_without_probing(monkeypatch):
    monkeypatch.setattr("zoapmc.designs.jacobian.MAX_TRACED_ENTRIES", 0)
    result = run_job(build_coil_forward((18, 20), 2), (18, 20), estimator="exact", samples=4)
    assert result.diagnostics["sparse_in"] == "windowed waves"
    assert result.queries < 24 and result.chi2 < 1.5
