"""Kill a `command` job with SIGKILL at random moments, resume it, and compare with an undisturbed run.

python benchmarks/kill_and_resume.py [TRIALS]
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

import zoapmc

WORKERS = 3
MODEL = """
{ x[NR] = $1; sum += $1 }
END {
    if (sum * 1e9 % 1 > 0.8) exit 1  # for one input in ten: half of the sums are negative
    for (i = 1; i <= NR; i++) printf "%.17g\\n", x[i] + 0.2 * sin(x[i % NR + 1])
}
"""
# The command line, with a checkpoint interval short enough for a short run.
ZOAPMC = "import zoapmc.runs.loop as r, zoapmc.commands as c; r.CHECKPOINT_SECONDS = 0.2; c.main()"


def write_job(directory, size, max_queries):
    """Write a job whose program appends a byte to `directory`/runs on each run."""
    directory.mkdir()
    (directory / "runs").touch()
    (directory / "model.awk").write_text(MODEL)
    np.savetxt(directory / "y.txt", np.cos(np.arange(size)))
    script = 'echo >> "$0/runs"; exec awk -f "$0/model.awk" x.txt > y.txt'
    job = {
        "unknown": {"shape": [size]},
        "simulator": {
            "type": "command",
            "command": ["sh", "-c", script, "{job_dir}"],
            "input": "x.txt",
            "output": "y.txt",
            "workers": WORKERS,
            "backoff": 0,
        },
        "measurement": {"file": "y.txt", "noise_std": 0.05},
        "prior": {"type": "normal", "mean": 0, "std": 1},
        "sampler": {"max_queries": max_queries},
    }
    (directory / "job.yaml").write_text(yaml.safe_dump(job))
    return directory


def count_runs(directory):
    return (directory / "runs").stat().st_size


def solve_job(directory):
    return zoapmc.run(directory / "job.yaml", directory / "out", device="cpu", resume=True)


def interrupt_job(directory, after_runs, delay=0.0, signal_number=signal.SIGKILL):
    """Start the job, signal it `delay` seconds after `after_runs` runs, and return its exit status."""
    arguments = ["solve", directory / "job.yaml", "-o", directory / "out", "--device", "cpu", "--resume"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", ZOAPMC, *arguments], **quiet) as process:
        while count_runs(directory) < after_runs and process.poll() is None:
            time.sleep(0.001)
        time.sleep(delay)
        process.send_signal(signal_number)
    return process.returncode


def have_equal_samples(a, b):
    return np.array_equal(a.parts["x"], b.parts["x"])


def main(trials=20):
    rng, repeats, identical = np.random.default_rng(0), [], 0
    with tempfile.TemporaryDirectory() as name:
        reference = solve_job(write_job(Path(name, "reference"), 24, 1000))
        print(f"undisturbed: {reference.queries} queries, of which {reference.failed_queries} failed")
        for trial in range(trials):
            directory = write_job(Path(name, str(trial)), 24, 1000)
            # One kill in five comes after the last query, while the result is being written.
            kill_after_runs = int(rng.integers(1, 1.25 * reference.queries))
            delay = rng.uniform(0, 0.005 if kill_after_runs < reference.queries else 1.0)
            status = interrupt_job(directory, min(kill_after_runs, reference.queries), delay)
            before, same = count_runs(directory), have_equal_samples(solve_job(directory), reference)
            identical += same
            repeats.append(count_runs(directory) - reference.queries)
            print(f"status {status} after {before} runs: identical {same}, {repeats[-1]} runs repeated")
    print(f"{identical} of {trials} identical; at most {max(repeats)} runs repeated, with {WORKERS} workers")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
