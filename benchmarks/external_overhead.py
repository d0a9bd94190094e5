"""What zoapmc adds to each query of an external simulator, and how well workers overlap.

    python benchmarks/external_overhead.py [--quick]

The journal is on, as in a real run. Needs a C compiler.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from zoapmc.blackbox.simulator import Batch, SimulatorContext, SimulatorSpec
from zoapmc.jobs.examples import get_example_directory
from zoapmc.spec import validate_spec

SIZE = 16
REPEAT_COUNT = 1 if "--quick" in sys.argv else 7


@contextmanager
def open_simulator(section, output_size=SIZE):
    """Yield a function that evaluates a batch with a given row count on the simulator of `section`."""
    with tempfile.TemporaryDirectory() as name:
        directory, positions = Path(name), itertools.count(step=1 << 20)
        spec = validate_spec(SimulatorSpec.lookup(section["type"]), section, directory, "benchmark")
        context = SimulatorContext(
            {"x": (SIZE,)}, torch.device("cpu"), directory, directory, output_shape=(output_size,)
        )
        with closing(spec.build(context)) as simulator:

            def evaluate_rows(rows):
                batch_result = simulator.evaluate(
                    Batch({"x": torch.rand(rows, SIZE).double()}, next(positions))
                )
                assert not batch_result.failure_message, batch_result.failure_message

            evaluate_rows(simulator.workers)
            yield evaluate_rows


def measure_seconds_per_query(work, queries):
    """Return the wall and process CPU seconds per query of `work`, as medians of `REPEAT_COUNT` runs."""
    wall_times, cpu_times = [], []
    for _ in range(REPEAT_COUNT):
        wall, cpu = time.perf_counter(), time.process_time()
        work(queries)
        wall_times.append((time.perf_counter() - wall) / queries)
        cpu_times.append((time.process_time() - cpu) / queries)
    return statistics.median(wall_times), statistics.median(cpu_times)


def measure_command_overhead():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "x").write_text("0.5\n" * SIZE)
        names = map(str, itertools.count())
        launch_seconds = measure_seconds_per_query(
            lambda n: [subprocess.run(["cp", "x", next(names)], cwd=directory) for _ in range(n)], 200
        )
    print(
        f"bare launch of cp: {launch_seconds[0] * 1e3:.2f} ms ({launch_seconds[1] * 1e3:.2f} ms of own CPU)"
    )
    for extension in ("npy", "txt"):
        section = {"type": "command", "command": ["cp", "{input}", "{output}"], "timeout": 60}
        with open_simulator(
            section | {"input": f"x.{extension}", "output": f"y.{extension}"}
        ) as evaluate_rows:
            wall, cpu = measure_seconds_per_query(evaluate_rows, 200)
        print(
            f"command, {extension}: {(wall - launch_seconds[0]) * 1e3:.2f} ms above it "
            f"({(cpu - launch_seconds[1]) * 1e3:.2f} ms of own CPU); target 2 ms"
        )


def measure_worker_overhead():
    """Print the total time of a query, including the model's."""
    with tempfile.TemporaryDirectory() as directory:
        source = get_example_directory("worker")
        subprocess.run(["cc", "-O2", source / "serve.c", "-o", f"{directory}/serve", "-lm"], check=True)
        for name, command in {
            "C": [f"{directory}/serve"],
            "Python": ["{python}", f"{source}/serve.py"],
        }.items():
            for rows in (64, 1024):
                with open_simulator({"type": "worker", "command": command}, SIZE // 2 + 1) as evaluate_rows:
                    wall, cpu = measure_seconds_per_query(
                        lambda n, rows=rows: [evaluate_rows(rows) for _ in range(n // rows)], 4096
                    )
                print(
                    f"worker in {name}, batches of {rows}: {wall * 1e6:.1f} µs a query "
                    f"({cpu * 1e6:.1f} µs of own CPU); target 50 µs"
                )


def measure_worker_scaling(seconds=0.2):
    section = {"type": "command", "command": ["sh", "-c", f"sleep {seconds}; cp x.txt y.txt"]}
    seconds_per_query = {}
    for workers, rows in ((1, 16), (32, 512)):
        with open_simulator(
            section | {"input": "x.txt", "output": "y.txt", "workers": workers}
        ) as evaluate_rows:
            start = time.perf_counter()
            evaluate_rows(rows)
            seconds_per_query[workers] = (time.perf_counter() - start) / rows
    print(
        f"32 workers that sleep {seconds} s: "
        f"{seconds_per_query[1] / seconds_per_query[32]:.1f} times as fast as one; target 25"
    )


if __name__ == "__main__":
    measure_command_overhead()
    measure_worker_overhead()
    measure_worker_scaling()
