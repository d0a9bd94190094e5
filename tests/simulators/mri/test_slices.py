"""Scans of several slices."""

import h5py
import ismrmrd
import numpy as np
import pytest
from numpy.testing import assert_allclose

import zoapmc
from tests.problems import assert_gaussian
from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.jobs.job import parse_job
from zoapmc.runs.loop import run_job
from zoapmc.runs.preflight import run_preflight
from zoapmc_simulators.mri.files import read_scan
from zoapmc_simulators.mri.fourier import to_image, to_kspace

NOISE_STD = 0.5
RNG = np.random.default_rng(0)
TRUTH = RNG.normal(size=(3, 8, 10))
KSPACE = to_kspace(TRUTH) + RNG.normal(0, NOISE_STD, (*TRUTH.shape, 2)) @ [1, 1j]
HEADER = """<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>
<encodedSpace><matrixSize><x>8</x><y>10</y><z>1</z></matrixSize></encodedSpace>
<trajectory>cartesian</trajectory></encoding></ismrmrdHeader>"""


def make_scan_job(file, unknown=None, **simulator):
    return {
        "unknown": unknown or {},
        "simulator": {"type": "mri", "phase": "none", **simulator},
        "measurement": {"file": file, "noise_std": NOISE_STD},
        "prior": {"type": "normal", "mean": 0, "std": 1},
        "sampler": {"samples": 200},
        "truth": TRUTH,
    }


@pytest.fixture
def fastmri_file(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["kspace"] = KSPACE[:, None]
    return tmp_path / "scan.h5"


def assert_closed_form(samples, part=np.real):
    assert_gaussian(samples, part(to_image(KSPACE)) / (1 + NOISE_STD**2), NOISE_STD / np.hypot(1, NOISE_STD))


def test_an_interrupted_run_resumes_from_its_last_slice(tmp_path, fastmri_file):
    job, stages = parse_job(make_scan_job(fastmri_file), tmp_path), []

    def interrupt(status, simulator):
        if status.stage == "slice 2":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_job(job, tmp_path / "out", on_progress=interrupt)
    result = run_job(
        job, tmp_path / "out", resume=True, on_progress=lambda status, _: stages.append(status.stage)
    )
    assert set(stages) == {"slice 2"}
    assert_closed_form(result.samples)
    assert result.verdict == "verified" and result.diagnostics["slices"] == 3
    assert_allclose(result.samples, run_job(job).samples, atol=1e-5)
    assert_allclose(zoapmc.read_result(tmp_path / "out").truth["x"], TRUTH, atol=1e-6)


@pytest.mark.parametrize(
    ("kspace", "unknown", "simulator"),
    [(KSPACE, {"shape": TRUTH.shape}, {}), (np.moveaxis(KSPACE, 0, -1), {}, {"slice_axis": -1})],
)
def test_an_array_of_slices(kspace, unknown, simulator):
    assert_closed_form(zoapmc.run(make_scan_job(kspace, unknown, **simulator)).samples)


def test_complex_slices(fastmri_file):
    samples = zoapmc.run(make_scan_job(fastmri_file, {"complex": True})).samples
    assert_closed_form(samples.real)
    assert_closed_form(samples.imag, np.imag)


def test_the_verdict_names_the_slice_that_failed():
    kspace = KSPACE.copy()
    kspace[1] *= 1j
    result = zoapmc.run(make_scan_job(kspace, slice_axis=0))
    assert result.verdict == "failed" and result.reason.startswith("Slice 1: ")


def test_check_counts_the_slices(tmp_path, fastmri_file):
    assert dict(run_preflight(parse_job(make_scan_job(fastmri_file), tmp_path), "cpu"))["slices"].startswith(
        "3,"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"unknown": {"shape": [4, 8, 10]}}, "has 3 slices"), ({"truth": TRUTH[0]}, "give simulator.slice")],
)
def test_a_mismatched_slice_count_is_rejected(fastmri_file, change, message):
    with pytest.raises(JobError, match=message):
        zoapmc.run(make_scan_job(fastmri_file) | change)


def test_interleaved_ismrmrd_slices_are_separated(tmp_path):
    with ismrmrd.Dataset(tmp_path / "scan.mrd") as dataset:
        dataset.write_xml_header(HEADER)
        for line, index in np.ndindex(10, 3):
            data = ismrmrd.Acquisition.from_array(KSPACE[index, None, :, line].astype("c8"), center_sample=4)
            data.idx.kspace_encode_step_1, data.idx.slice = line, index
            dataset.append_acquisition(data)
    for index in range(3):
        scan = read_scan(ArrayFile(file=tmp_path / "scan.mrd"), index)
        assert scan.slices == 3
        assert_allclose(scan.kspace[0], KSPACE[index], atol=1e-5)
