import csv
import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from distributed import LocalCluster

from zoapmc.commands import main
from zoapmc.formats.results import read_result
from zoapmc.samplers.surrogate.strategies.characterization import TAIL_POINT_COUNT

SIZE = 80
MODEL = """
import pathlib
import numpy as np

HERE = pathlib.Path(__file__).parent
MATRIX = np.random.default_rng(0).normal(size=(30, 80))

def forward(x):
    with (HERE / "calls").open("a") as file:
        file.write("." * len(x))
    if (stop := HERE / "stop").exists() and (HERE / "calls").stat().st_size > int(stop.read_text()):
        stop.unlink()
        raise KeyboardInterrupt
    return x @ MATRIX.T

def broken(x):
    raise OSError("no licence")
"""
DEFAULTS = """
defaults:
  unknown: {shape: [80]}
  simulator: {type: python, function: "model.py:forward", batched: true}
  measurement: {file: "y*.npy", noise_std: 0.1}
  prior: {type: gaussian-field, mean: 0, std: 1, correlation_length: 1}
  sampler: {samples: 4}
"""


class Project:
    def __init__(self, directory):
        self.directory, self.output = directory, directory / "out"
        (directory / "model.py").write_text(MODEL)
        for index in range(3):
            self.write_measurement(index, seed=index + 1)

    def write_measurement(self, index, seed):
        x = np.random.default_rng(seed).normal(size=SIZE)
        np.save(self.directory / f"x{index}.npy", x)
        np.save(self.directory / f"y{index}.npy", np.random.default_rng(0).normal(size=(30, SIZE)) @ x)

    def run(self, text="", *options, status=0):
        """Return the summary's rows by job, and set `calls` to the number of queries made."""
        (self.directory / "batch.yaml").write_text(DEFAULTS + text)
        (self.directory / "calls").write_text("")
        arguments = ["batch", str(self.directory / "batch.yaml"), "-o", str(self.output), *options]
        self.outcome = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert self.outcome.exit_code == status, self.outcome.output
        self.calls = (self.directory / "calls").stat().st_size
        with (self.output / "summary.csv").open() as file:
            return {row["job"]: row for row in csv.DictReader(file)}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    return Project(tmp_path)


def get_column(rows, key):
    return [row[key] for row in rows.values()]


def test_later_jobs_reuse_the_first_model_and_a_rerun_skips_them_all(project):
    rows = project.run()
    queries = list(map(int, get_column(rows, "queries")))
    assert sum(queries) == project.calls
    assert queries[0] > SIZE and max(queries[1:]) < SIZE / 2
    assert get_column(rows, "model_from") == ["", "y0", "y0"]
    assert all(0.3 < float(chi2) < 2 for chi2 in get_column(rows, "chi2"))
    assert queries[2] == json.loads((project.output / "y2/summary.json").read_text())["queries"]
    assert "3 done" in project.outcome.stdout

    rerun_rows = project.run()
    assert project.calls == 1  # the recheck of their simulator
    assert rerun_rows == {name: row | {"status": "skipped"} for name, row in rows.items()}


@pytest.mark.parametrize("text", ["reuse: false", "sweep: {sampler.max_queries: [200, 300]}"])
def test_no_reuse_when_it_is_off_or_would_bias_a_sweep(project, text):
    rows = project.run(f"jobs: [{{measurement.file: y0.npy}}, {{measurement.file: y1.npy}}]\n{text}")
    assert get_column(rows, "model_from")[:2] == ["", ""]


def test_a_changed_job_runs_again_and_its_earlier_result_is_kept(project):
    truth = "  truth: 'x{match}.npy'\n"
    project.run(truth)
    earlier = read_result(project.output / "y0").samples
    np.save(project.directory / "y0.npy", np.ones(30))
    np.save(project.directory / "x2.npy", np.ones(SIZE))
    rows = project.run(truth)
    assert get_column(rows, "status") == ["done", "skipped", "done"]
    assert get_column(rows, "model_from") == ["y1", "y0", "y1"]
    np.testing.assert_array_equal(read_result(project.output / "superseded/y0.1").samples, earlier)
    assert get_column(project.run(truth + "  seed: 1"), "status") == ["done"] * 3


def test_a_larger_budget_continues_and_a_smaller_one_restarts(project):
    def run(budget):
        return int(
            project.run(f"jobs: [{{measurement.file: y0.npy, sampler.max_queries: {budget}}}]")["y0"][
                "queries"
            ]
        )

    first = run(60)
    assert first <= 60 < SIZE < run(300)
    assert project.calls < SIZE
    assert not (project.output / "superseded").exists()
    assert run(60) == first == project.calls


def test_a_first_budget_continues_an_unverified_job(project):
    jobs = "jobs: [{measurement.file: y0.npy, sampler.verify: 0, sampler.max_queries: BUDGET}]"
    first = project.run(jobs.replace("BUDGET", "null"))["y0"]
    second = project.run(jobs.replace("BUDGET", "5000"))["y0"]
    assert (first["verdict"], second["status"]) == ("approximate", "done")
    assert int(second["queries"]) == int(first["queries"]) + project.calls
    assert not (project.output / "superseded").exists()


def test_a_changed_program_runs_again(project):
    script = project.directory / "double.py"
    script.write_text("import sys; open('y.txt', 'w').write(str(2 * float(open('x.txt').read())))")
    (project.directory / "y.txt").write_text("1")
    text = f"""
jobs:
  - name: a
    simulator: {{type: command, input: x.txt, output: y.txt}}
    simulator.command: [{sys.executable}, -S, "{{job_dir}}/double.py"]
    unknown.shape: [1]
    measurement.file: y.txt
    sampler.max_queries: 30
"""
    assert [project.run(text)["a"]["status"] for _ in range(2)] == ["done", "skipped"]
    script.write_text(script.read_text().replace("2 *", "3 *"))
    assert project.run(text)["a"]["status"] == "done"


def test_jobs_run_again_if_a_file_that_their_simulator_reads_changed(project):
    (project.directory / "model.py").write_text(
        MODEL.replace("return x", 'return float((HERE / "gain").read_text()) * x')
    )
    (project.directory / "gain").write_text("1")
    (project.directory / "stop").write_text(str(SIZE + TAIL_POINT_COUNT + 34))
    assert get_column(project.run(status=130), "status")[::2] == ["done", "not run"]
    (project.directory / "gain").write_text("2")
    assert get_column(project.run(), "status") == ["done"] * 3
    assert sorted(path.name for path in (project.output / "superseded").iterdir()) == ["y0.1", "y1.1"]
    (project.directory / "gain").unlink()
    rows = project.run()
    assert get_column(rows, "status") == ["skipped"] * 3 and "could not be rechecked" in rows["y0"]["message"]


def test_jobs_in_different_directories_import_separate_modules(project):
    for name, gain in (("a", 1), ("b", 4)):
        (project.directory / name).mkdir()
        (project.directory / name / "site_settings.py").write_text(f"GAIN = {gain}")
        (project.directory / name / "model.py").write_text(
            "from site_settings import *\nf = lambda x: GAIN * x"
        )
    np.save(project.directory / "twos.npy", np.full(SIZE, 2.0))
    jobs = [{"name": name, "simulator.function": f"{name}/model.py:f"} for name in "ab"]
    project.run(f"  measurement.file: twos.npy\njobs: {jobs}")
    means = [read_result(project.output / name).mean.mean() for name in "ab"]
    assert means == pytest.approx([2, 0.5], abs=0.05)


def test_one_failure_does_not_stop_the_rest(project):
    (project.directory / "y1.npy").write_text("half a file")
    jobs = "jobs: [{name: =a, measurement.file: y0.npy, simulator.function: 'model.py:broken'}, {}]"
    rows = project.run(jobs, status=1)
    assert get_column(rows, "status") == ["failed", "done", "invalid", "done"]
    assert "no licence" in rows["'=a"]["message"] and "y1.npy" in rows["y1"]["message"]
    assert get_column(project.run(status=2), "status") == ["skipped", "invalid", "skipped"]
    project.write_measurement(1, seed=2)
    assert get_column(project.run(), "status") == ["skipped", "done", "skipped"]


def test_an_interrupted_batch_resumes_to_the_same_samples(project):
    uninterrupted = project.run()
    expected = [read_result(project.output / name).samples for name in uninterrupted]
    project.output = project.directory / "interrupted"
    (project.directory / "stop").write_text(
        str(int(uninterrupted["y0"]["queries"]) + int(uninterrupted["y1"]["queries"]) - 1)
    )
    assert get_column(project.run(status=130), "status") == ["done", "not run", "not run"]
    assert get_column(project.run(), "status") == ["skipped", "done", "done"]
    assert project.calls < int(uninterrupted["y1"]["queries"]) + int(uninterrupted["y2"]["queries"])
    np.testing.assert_array_equal(
        [read_result(project.output / name).samples for name in uninterrupted], expected
    )


def test_a_user_directory_is_not_modified(project):
    (project.output / "y1").mkdir(parents=True)
    (project.output / "y1/report.html").write_text("mine")
    assert "not created by a batch" in project.run(status=2)["y1"]["message"]
    assert (project.output / "y1/report.html").read_text() == "mine"


def test_a_cluster_gives_the_same_summary(project):
    local = project.run()
    project.output = project.directory / "cluster"
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        jobs = "jobs: [{}, {name: z, measurement.file: y0.npy, simulator.function: 'model.py:broken'}]"
        rows = project.run(jobs, "--scheduler", cluster.scheduler_address, status=1)
        rerun_rows = project.run("", "--scheduler", cluster.scheduler_address)
    assert (get_column(rerun_rows, "status"), project.calls) == (["skipped"] * 3, 1)
    assert "no licence" in rows.pop("z")["message"]
    for key in ("status", "queries", "chi2", "model_from"):
        assert get_column(rows, key) == get_column(local, key)
