"""CPU time to read and write arrays, to draw a report, and to skip a batch's finished jobs.

python benchmarks/file_speed.py [--quick]
"""

import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from zoapmc.formats.arrays import ArrayFile, read_array, write_array
from zoapmc.jobs.batch_file import load_batch
from zoapmc.jobs.examples import get_example_directory
from zoapmc.report.page import write_report
from zoapmc.result import Fit, Result
from zoapmc.runs.batch import BatchRun

SCALE = 10 if "--quick" in sys.argv else 1
RNG = np.random.default_rng(0)


def measure_cpu_seconds(function, repeats=1):
    start = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - start) / repeats


def time_small_arrays(directory):
    array = RNG.normal(size=(32, 32))
    for extension in ("npy", "bin", "cfl", "txt", "mat", "h5"):
        file = ArrayFile(file=directory / f"x.{extension}")
        calls = partial(write_array, file, array), partial(read_array, file, array.shape)
        _, _, write, read = (1e3 * measure_cpu_seconds(call, 200 // SCALE) for call in calls * 2)
        print(f"32 x 32 {extension}: write {write:.2f} ms, read {read:.2f} ms")


def time_large_text(directory):
    path = directory / "large.csv"
    for columns in (1, 100):
        np.savetxt(path, RNG.normal(size=(2_000_000 // SCALE // columns, columns)), "%.8e", ",")
        text, reference = path.read_text(), measure_cpu_seconds(partial(np.loadtxt, path, delimiter=","))
        print(f"{2_000_000 // SCALE:,} numbers in {columns} columns: numpy.loadtxt {reference:.2f} s", end="")
        last = text.rindex("\n", 0, -1) + 1
        text_with_blank = f'{text[:last]}""{text[last:].lstrip("-+.e0123456789")}'
        for label, content in {
            "plain": text,
            "Fortran D": text.replace("e", "D"),
            "a blank cell": text_with_blank,
        }.items():
            path.write_text(content)
            print(f", {label} {measure_cpu_seconds(partial(read_array, path)):.2f} s", end="")
        print()


def time_reports(directory):
    for shape in [(8, 64, 64), (8, 256, 256), (4000, 12), (100 // SCALE, 100, 100, 20)]:
        samples, outputs = RNG.normal(size=shape), RNG.normal(size=(8, 30_000))
        fit, history = Fit(outputs[0], outputs, outputs), np.array([[1, 100], [1000, 1]])
        result = Result(
            {"x": samples},
            False,
            {},
            0,
            {},
            1000,
            0,
            0,
            1.0,
            history=history,
            fit=fit,
            truth={"x": samples[0]},
        )
        print(
            f"report of samples {shape}: "
            f"{measure_cpu_seconds(partial(write_report, result, directory)):.2f} s"
        )


def time_skipped_jobs(directory):
    job = get_example_directory("batch") / "job.yaml"

    def run_batch(count):
        (directory / "batch.yaml").write_text(
            f"defaults: {{job: {job}}}\njobs: {[{'name': n} for n in range(count)]}"
        )
        return [
            row["status"] for row in BatchRun(load_batch(directory / "batch.yaml"), directory / "out").run()
        ]

    run_batch(1)
    for index in range(1, 1000 // SCALE):
        shutil.copytree(
            directory / "out/0", directory / f"out/{index}", copy_function=lambda a, b: Path(b).hardlink_to(a)
        )
    assert run_batch(2) == ["skipped"] * 2, (directory / "out/summary.csv").read_text()
    for count in (100 // SCALE, 1000 // SCALE):
        print(f"skipping {count:,} finished jobs: {measure_cpu_seconds(partial(run_batch, count)):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for benchmark in (time_small_arrays, time_large_text, time_reports, time_skipped_jobs):
            benchmark(Path(name))
