import pytest

from zoapmc.errors import JobError
from zoapmc.jobs.batch_file import load_batch
from zoapmc.jobs.examples import get_example_directory

JOB = """
unknown: {shape: [2]}
simulator: {type: python, function: "model.py:forward"}
measurement: {file: y.npy, noise_std: 0.1}
prior: {type: gaussian-field, mean: 0, std: 1, correlation_length: 2}
truth: x.npy
"""


@pytest.fixture
def load_entries(tmp_path):
    def load_entries(text, *files):
        for name in ("job.yaml", *files):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(JOB)
        (tmp_path / "batch.yaml").write_text(text)
        return {entry.name: entry for entry in load_batch(tmp_path / "batch.yaml").entries}

    return load_entries


def test_jobs_override_the_defaults_key_by_key(load_entries, tmp_path):
    entries = load_entries("""
defaults: {job: job.yaml, seed: 3, sampler: {samples: 4}}
jobs:
  - measurement: {file: data/north.csv, columns: head}
  - {name: other, sampler.max_queries: 50, truth: null, prior: {type: normal, mean: 0, std: 2}}
  - seed: 4
""")
    north, other, third = (entries[name].make_job() for name in ("north", "other", "job-3"))
    assert (north.measurement.file[0].file, north.measurement.noise_std) == (tmp_path / "data/north.csv", 0.1)
    assert (other.sampler.samples, other.sampler.max_queries, other.truth) == (4, 50, None)
    assert other.prior.type == "normal"
    assert (north.seed, third.seed, third.sampler.max_queries) == (3, 4, None)


def test_a_glob_makes_a_job_for_each_file(load_entries, tmp_path):
    entries = load_entries(
        "defaults: {job: job.yaml, measurement: {file: {file: 'in/y_*.h5', key: k}}, truth: 'x_{match}.npy'}",
        *(f"in/y_{n}.h5" for n in (10, 2, "b c")),
    )
    assert list(entries) == ["y_2", "y_10", "y_b_c"]
    job = entries["y_10"].make_job()
    assert (job.measurement.file[0].file, job.measurement.file[0].key) == (tmp_path / "in/y_10.h5", "k")
    assert job.truth.file == tmp_path / "x_10.npy"


def test_files_with_the_same_name_are_distinguished_by_directory(load_entries):
    text = "defaults: {job: job.yaml, measurement.file: 'scans/**/y.nii.gz'}"
    assert list(load_entries(text, "scans/a/y.nii.gz", "scans/b/1/y.nii.gz")) == ["a-y", "b-1-y"]


def test_a_glob_skips_batch_output(load_entries):
    outputs = ("out/summary.csv", "out/y/batch-job.json", "out/y/parameters.csv")
    assert list(
        load_entries("defaults: {job: job.yaml, measurement.file: '**/*.csv'}", "y.csv", *outputs)
    ) == ["y"]


def test_a_filename_with_brackets_is_not_a_glob(load_entries):
    assert list(load_entries("jobs: [{job: job.yaml, measurement.file: 'y[1].npy'}]", "y[1].npy")) == ["job"]


def test_paths_are_relative_to_each_job_file(load_entries, tmp_path):
    entries = load_entries(
        "jobs: [sites/*/job.yaml, 'example:batch']", "sites/a/job.yaml", "sites/b/job.yaml"
    )
    assert list(entries) == ["a", "b", "batch"]
    assert entries["b"].make_job().truth.file == tmp_path / "sites/b/x.npy"


def test_sweeps_multiply(load_entries):
    entries = load_entries("""
defaults: {job: job.yaml}
sweep: {seed: [0, 1]}
jobs: [{name: a, sweep: {measurement.noise_std: [1e-3, 0.5]}}, {name: ../b}]
""")
    assert list(entries) == [
        *(f"a,seed={seed},noise_std={noise}" for seed in (0, 1) for noise in (0.001, 0.5)),
        *("_b,seed=0", "_b,seed=1"),
    ]
    job = entries["a,seed=1,noise_std=0.001"].make_job()
    assert (job.seed, job.measurement.noise_std) == (1, 0.001)


def test_jobs_are_validated_lazily(load_entries):
    entries = load_entries("""
defaults: {job: job.yaml}
jobs: [{name: a, sed: 1}, {name: b, measurement.file: 'none/*.npy'}, {name: c, job: lost.yaml}]
""")
    for entry, message in zip(entries.values(), ("mean 'seed'", "No file matches", "lost.yaml"), strict=True):
        with pytest.raises(JobError, match=message):
            entry.make_job()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("default: {}", "did you mean 'defaults'"),
        (JOB, "put it under 'defaults'"),
        ("jobs: []", "jobs"),
        ("jobs: [{name: a}, {name: A}]", "two jobs are called 'A'"),
        ("jobs: [{name: superseded}]", "cannot be the name"),
        ("jobs: [{sweep: {seed: 1}}]", "a list for each key"),
        ("sweep: {" + ", ".join(f"k{n}: [0, 1]" for n in range(60)) + "}", "limit of 10,000 jobs"),
    ],
)
def test_an_invalid_batch_is_rejected(load_entries, text, message):
    with pytest.raises(JobError, match=message):
        load_entries(text)


def test_the_papers_method_is_run_beside_the_default():
    entries = load_batch(get_example_directory("paper") / "batch.yaml").entries
    settings = {
        entry.name: (entry.make_job().sampler.estimator, entry.make_job().sampler.p) for entry in entries
    }
    assert settings == {"default": (None, 1), "paper": ("page", 0.2)}
