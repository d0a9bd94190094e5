"""Which files in an output directory a run may replace."""

import os
import stat

import numpy as np
import pytest

import zoapmc
from tests.problems import make_job
from zoapmc.formats.atomic import replace_atomically
from zoapmc.runs.manifest import MANIFEST_FILE

LINEAR = make_job(np.negative, np.ones(40), [40], samples=8)
SCALAR = make_job(lambda p: [p["k"], 2 * p["k"]], [1.0, 2.0], [], samples=8) | {
    "unknown": {"parts": {"k": {}}}
}
TARGET = {
    "unknown": {"shape": [2]},
    "target": {"type": "python", "function": lambda x: -(x**2).sum(1), "batched": True},
    "sampler": {"steps": 20, "samples": 8},
}


@pytest.fixture(autouse=True)
def stub_report(monkeypatch):
    def write_report(result, directory):
        (directory / "extra.fits").write_text("ours")

    monkeypatch.setattr("zoapmc.report.page.write_report", write_report)


@pytest.mark.parametrize("name", ["parameters.csv", "model.safetensors"])
@pytest.mark.parametrize("earlier", [None, TARGET, LINEAR, SCALAR], ids=range(4))
def test_overwrite_refuses_a_file_that_no_run_wrote(tmp_path, name, earlier):
    if earlier:
        zoapmc.run(earlier, tmp_path)
    (tmp_path / name).write_text("mine")
    with pytest.raises(zoapmc.JobError, match=name):
        zoapmc.run(LINEAR, tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


def test_overwrite_replaces_the_earlier_result_and_nothing_else(tmp_path):
    zoapmc.run(SCALAR, tmp_path)
    assert (tmp_path / "parameters.csv").exists()
    user_files = [tmp_path / name for name in ("notes.txt", "run/notes.txt", "run/failed/why/notes.txt")]
    for path in user_files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    zoapmc.run(TARGET, tmp_path, overwrite=True)
    assert all(path.read_text() == "mine" for path in user_files)
    assert not (tmp_path / "parameters.csv").exists() and not (tmp_path / "model.safetensors").exists()


def test_a_name_collision_at_the_end_preserves_the_file_and_the_run(tmp_path):
    (tmp_path / "extra.fits").write_text("mine")
    with pytest.raises(zoapmc.JobError, match=r"extra\.fits"):
        zoapmc.run(LINEAR, tmp_path)
    assert (tmp_path / "extra.fits").rename(tmp_path / "mine.fits").read_text() == "mine"
    assert zoapmc.run(LINEAR, tmp_path, resume=True).queries == zoapmc.run(LINEAR).queries + 1  # the recheck


def test_a_user_directory_named_run_is_not_modified(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoint.safetensors").write_text("mine")
    with pytest.raises(zoapmc.JobError, match="not created by zoapmc"):
        zoapmc.run(LINEAR, tmp_path, overwrite=True)


def test_a_result_without_a_manifest_is_recognized_by_its_contents(tmp_path):
    zoapmc.run(LINEAR, tmp_path)
    (tmp_path / MANIFEST_FILE).unlink()
    (tmp_path / "extra.fits").unlink()
    (tmp_path / "parameters.csv").write_text("mine")
    with pytest.raises(zoapmc.JobError, match=r"parameters\.csv"):
        zoapmc.run(LINEAR, tmp_path, overwrite=True)
    (tmp_path / "parameters.csv").unlink()
    assert zoapmc.run(LINEAR | {"seed": 1}, tmp_path, overwrite=True).seed == 1


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_have_the_users_umask(tmp_path, umask):
    previous_umask = os.umask(umask)
    try:
        zoapmc.run(LINEAR, tmp_path)
    finally:
        os.umask(previous_umask)
    for name in ("run/checkpoint.safetensors", "model.safetensors", "result.h5"):
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o666 & ~umask


def test_only_descriptors_open_for_writing_are_synced(tmp_path, monkeypatch):
    def fsync_as_on_windows(descriptor):
        synced.append(os.write(descriptor, b""))

    synced, target = [], tmp_path / "file"
    monkeypatch.setattr(os, "fsync", fsync_as_on_windows)
    monkeypatch.setattr("zoapmc.formats.atomic.os", type("os", (), vars(os) | {"name": "nt"}))
    with replace_atomically(target) as path:
        path.write_text("new")
    assert synced and target.read_text() == "new"
