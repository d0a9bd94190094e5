"""Each archive holds files that the commit in its name wrote.

`COMMIT.zip` holds an interrupted run of each sampler and a finished run; the older two also a trained prior.
`COMMIT-default-sampler.zip` holds, for each job `JOB.yaml`, checkpoints `JOB/STAGE` of one run of the default
sampler, that run's `JOB/inputs.log` with a digest of each query, and its posterior's `JOB/moments.npz`.
"""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import zoapmc
from tests.runs.processes import count_calls, run_to_completion
from zoapmc.commands import main
from zoapmc.formats.state import load_state, save_state
from zoapmc.jobs.job import load_job
from zoapmc.runs.assembly import open_problem
from zoapmc.runs.loop import run_job
from zoapmc.samplers.surrogate.loop import SurrogateSampler
from zoapmc.samplers.surrogate.migration.chains import FORMS, migrate_form
from zoapmc_priors.diffusion import DiffusersSpec

CPU = torch.device("cpu")
TRUTH = [0.5, -1, 1.5]
COMMITS = ["8f39351", "ef0b0af", "1862600"]
CHECKPOINT_FILE = "run/checkpoint.safetensors"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def disable_report(monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, output_directory: [])


def extract_archive(name):
    with zipfile.ZipFile(Path(__file__).parent / f"archives/{name}.zip") as archive:
        archive.extractall()


def read_inputs(directory):
    return Path(directory, "inputs.log").read_text().split()


def assert_posterior_matches(result, job_name):
    """`tolerance` is a multiple of the expected squared difference of two means, larger for few elements."""
    expected = np.load(f"{job_name}/moments.npz")
    variance = np.mean(expected["std"] ** 2)
    tolerance = (2 + 14 / result.mean.size) * 2 * variance / len(result.samples)
    assert np.mean((result.mean - expected["mean"]) ** 2) < tolerance
    assert np.mean(result.std**2) == pytest.approx(variance, rel=0.5)


@pytest.mark.parametrize("commit", COMMITS)
def test_discrete_run_and_command_journal_resume(commit, tmp_path):
    extract_archive(commit)
    for name in ("discrete", "command"):
        run_to_completion(tmp_path / f"{name}.yaml", tmp_path / name)
    assert 0.7 < zoapmc.read_result("discrete").samples[:, 0].mean() < 0.9
    result = zoapmc.read_result("command")
    np.testing.assert_allclose(result.mean, [0.5, -1, 2], atol=0.06)
    assert result.queries == count_calls(tmp_path)


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", ["secant", "page", "fors"])
def test_python_function_run_resumes(commit, name, disable_report):
    extract_archive(commit)
    job = load_job(f"{name}.yaml")  # imports the sampler's stored classes
    paid_count, query_counts = load_state(Path(name, CHECKPOINT_FILE), CPU).counters.queries, []
    result = run_job(
        job,
        Path(name),
        device="cpu",
        resume=True,
        on_progress=lambda status, simulator: query_counts.append(simulator.queries),
    )
    assert query_counts[0] == paid_count > 0
    np.testing.assert_allclose(result.mean, TRUTH, atol=0.15)


@pytest.mark.parametrize(
    ("commit", "checkpoint", "max_queries", "verdict", "repeat_count"),
    [
        ("ef0b0af", "linear/probing", 110, "verified", 0),
        ("ef0b0af", "sparse/identified", 56, "verified", 0),
        ("ef0b0af", "emulation/emulating", 140, "verified", 0),
        ("ef0b0af", "diffusion-linear/probing", 86, "verified", 0),
        ("ef0b0af", "diffusion-gauss-newton/searching", 800, "verified", 0),
        ("1862600", "linear/probing", 110, "verified", 0),
        ("1862600", "convolution/identified", 27, "verified", 0),
        ("1862600", "single-index/learning", 145, "verified", 0),
        ("1862600", "multi-start/searching", 195, "verified", 0),
        ("1862600", "misfit/searching", 210, "verified", 0),
        ("1862600", "misfit/learning", 200, "verified", 0),
        ("1862600", "ensemble/probing", 330, "approximate", 0),
        ("1862600", "diffusion-linear/probing", 86, "verified", 0),
        ("1862600", "diffusion-contest/second-start", 790, "verified", 0),
        ("1862600", "diffusion-modulus/finding", 190, "approximate", 0),
        # An uninterrupted run makes these repeats too. The mirrored-mode check queries the prior's mean,
        ("ef0b0af", "gauss-newton/searching", 500, "verified", 1),
        ("1862600", "gauss-newton/searching", 500, "verified", 1),
        # and the final verification queries the samples that the sampler has validated.
        ("1862600", "diffusion-modulus/done", 184, "approximate", 4),
        # These have format 2. Resuming repeats one stored query, to detect a changed simulator.
        ("aa026e3", "multi-start/searching", 260, "verified", 1),
        ("aa026e3", "multi-start/learning", 260, "verified", 1),
        ("aa026e3", "gauss-newton/optimizing", 500, "verified", 2),
    ],
)
def test_default_sampler_resumes_with_its_paid_queries(
    commit, checkpoint, max_queries, verdict, repeat_count, disable_report
):
    """`max_queries` is near the total of an uninterrupted run, and below that of a restart."""
    extract_archive(f"{commit}-default-sampler")
    job_name, path = checkpoint.split("/")[0], Path(checkpoint, CHECKPOINT_FILE)
    job, loaded = load_job(f"{job_name}.yaml"), load_state(path, CPU)
    if "prior.model" in loaded.job:  # the fingerprint holds the absolute path of the prior's directory
        loaded.job["prior.model"] = repr(job.prior.model)
    save_state(loaded, path)  # as a session does that is interrupted before its first step
    paid_inputs = read_inputs(job_name)[: loaded.counters.queries]
    result = run_job(job, Path(checkpoint), device="cpu", resume=True)
    new_inputs = read_inputs(".")
    assert sum(digest in paid_inputs for digest in new_inputs) <= repeat_count
    assert result.queries == len(paid_inputs) + len(new_inputs) <= max_queries
    assert result.verdict == verdict
    assert_posterior_matches(result, job_name)


@pytest.mark.parametrize("name", FORMS)
def test_migrated_form_predicts_its_stored_output(name):
    extract_archive("1862600-default-sampler")
    record, points, expected = load_state(Path(f"forms/{name}.safetensors"), CPU)
    job = load_job(f"{name}.yaml")
    with open_problem(job, CPU) as problem, torch.no_grad():
        model = migrate_form(record, SurrogateSampler(problem, job.sampler).problem)
        torch.testing.assert_close(model.predict(points), expected, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("commit", ["ef0b0af", "1862600"])
@pytest.mark.parametrize("job_name", ["linear", "diffusion-linear"])
def test_result_opens_and_saved_model_replaces_probing(commit, job_name):
    extract_archive(f"{commit}-default-sampler")
    assert_posterior_matches(zoapmc.read_result(f"{job_name}/finished"), job_name)
    result = run_job(load_job(f"{job_name}.yaml", [f"sampler.reuse={job_name}/finished"]), device="cpu")
    assert result.diagnostics["model_reused"] and result.queries < 20
    assert_posterior_matches(result, job_name)


@pytest.mark.parametrize("commit", COMMITS)
def test_result_is_reported_and_its_model_reused(commit):
    extract_archive(commit)
    np.testing.assert_allclose(zoapmc.read_result("finished").mean, TRUTH, atol=0.05)
    assert CliRunner().invoke(main, ["report", "finished"]).exit_code == 0
    result = run_job(load_job("finished.yaml", ["sampler.reuse=finished"]), device="cpu")
    assert result.diagnostics["model_reused"]
    np.testing.assert_allclose(result.mean, TRUTH, atol=0.05)


@pytest.mark.parametrize("commit", ["8f39351", "ef0b0af"])
def test_trained_prior_denoises_identically_and_resumes_training(commit):
    extract_archive(commit)
    prior = DiffusersSpec(type="diffusers", model="prior", precision="float32").build((8, 8), None, CPU)
    with torch.no_grad():
        np.testing.assert_allclose(prior.denoise(torch.eye(8)[None], 0.5), np.load("denoised.npy"), atol=1e-5)
    recipe = Path("recipe.yaml")
    recipe.write_text(recipe.read_text().replace("steps: 4", "steps: 6"))
    arguments = ["prior", "train", "recipe.yaml", "-o", "prior", "--resume", "--device", "cpu"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert load_state(Path("prior/checkpoint.safetensors"), CPU).status["step"] == 6
