"""Checkpoints and saved models, and the files of format 1 that every later release must open."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import zoapmc
from tests.problems import make_job
from zoapmc.formats.state import load_state, save_state

FIXTURE_DIRECTORY = Path(__file__).parent / "checkpoints-1"
DATA = np.linspace(0.1, 0.8, 40)
# A checkpoint holds the data's hash, and the last bit varies by processor.
SINH_DATA = np.sinh(DATA).round(9)


def sum_of_squares(x):  # The stored fingerprint holds this name.
    return np.sum((x - DATA[:2]) ** 2) / (2 * 0.02**2)


JOBS = {
    "linear": make_job(np.negative, -DATA, [40], 0.02, samples=8),
    "nonlinear": make_job(np.sinh, SINH_DATA, [40], 0.02, samples=8),
    "emulated": make_job(np.sinh, SINH_DATA[:2], [2], 0.02, samples=8),
    "page": make_job(np.negative, -DATA[:2], [2], 0.02, estimator="page", samples=8, steps=200),
    "misfit": make_job(sum_of_squares, [0], [2], samples=8) | {"measurement": {"likelihood": "misfit"}},
}


@pytest.mark.parametrize("name", JOBS)
def test_format_1_checkpoint_resumes(name, tmp_path, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, output_directory: [])
    (tmp_path / "run").mkdir()
    shutil.copy(FIXTURE_DIRECTORY / f"{name}.safetensors", tmp_path / "run/checkpoint.safetensors")
    result = zoapmc.run(JOBS[name], tmp_path, resume=True)
    np.testing.assert_allclose(result.mean, DATA[: len(result.mean)], atol=0.04)


def test_complex_tensors_round_trip(tmp_path, device):
    values = torch.tensor([1 / 3 + 2j, -1j], dtype=torch.complex128, device=device).conj()
    save_state([values], tmp_path / "state")
    assert torch.equal(load_state(tmp_path / "state", device)[0], values)


def test_format_1_emulator_queries_enter_the_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, output_directory: [])
    (tmp_path / "run").mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "emulated.safetensors", tmp_path / "run/checkpoint.safetensors")
    old = load_state(FIXTURE_DIRECTORY / "emulated.safetensors", torch.device("cpu"))
    old_points = old.state.fields["points"]
    result = zoapmc.run(
        JOBS["emulated"] | {"sampler": {"samples": 8, "max_queries": 500}}, tmp_path, resume=True
    )
    new = load_state(tmp_path / "run/checkpoint.safetensors", torch.device("cpu"))
    assert torch.equal(new.state.dataset.points[: len(old_points)], old_points)
    assert result.verdict == "verified"


def test_format_1_model_is_reused():
    result = zoapmc.run(JOBS["linear"] | {"sampler": {"reuse": FIXTURE_DIRECTORY}})
    assert result.diagnostics["model_reused"]
    np.testing.assert_allclose(result.mean, DATA, atol=0.01)


@pytest.mark.parametrize(
    ("metadata", "message"), [({"format_version": "3"}, "newer zoapmc"), (None, "not a readable")]
)
def test_newer_or_foreign_file_is_rejected(metadata, message, tmp_path):
    save_file({"0": np.zeros(1)}, tmp_path / "file", metadata)
    with pytest.raises(zoapmc.JobError, match=message):
        load_state(tmp_path / "file", torch.device("cpu"))
