"""Wall time and peak memory of each command and back end, at a usual size and at ten times that.

python benchmarks/scaling.py [--only NAME...] [--profile]

Each run is a process of its own, so its time includes the imports and the report. The simulator is a few
dense weighted sums of a field, which nothing was tuned on. `--profile` keeps each run's cProfile under --out.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from common import ResultTable, build_parser

MODEL = """
import numpy as np

weights = np.load(__file__.replace("model.py", "weights.npy"))

def linear(x):
    return x.reshape(len(x), -1) @ weights

def nonlinear(x):
    return np.tanh(linear(x))

def chain(x):
    return 0.4 * (x[:, 1:] == x[:, :-1]).sum(1) + 0.1 * x[:, 0]
"""
FIELD = {"type": "gaussian-field", "mean": 0.0, "std": 1.0, "correlation_length": 4}
BRAIN = {"type": "diffusers", "model": "brain"}


def write_job(directory, unknowns=900, outputs=100, function="linear", prior=FIELD, noise=0.05, **sampler):
    rng, side = np.random.default_rng(0), round(unknowns**0.5)
    weights = rng.normal(size=(side**2, outputs)) / side
    truth = np.sin(np.arange(side) / 5)[:, None] * np.cos(np.arange(side) / 7)
    sums = truth.ravel() @ weights
    data = rng.normal(np.tanh(sums) if function == "nonlinear" else sums, noise)
    for name, array in {"weights": weights, "truth": truth, "y": data}.items():
        np.save(directory / name, array)
    (directory / "model.py").write_text(MODEL)
    job = {
        "unknown": {"shape": [side, side]},
        "simulator": {"type": "python", "function": f"model.py:{function}", "batched": True},
        "measurement": {"file": "y.npy", "noise_std": noise},
        "prior": prior,
        "sampler": sampler,
    }
    return save_yaml(directory, job)


def save_yaml(directory, job, name="job.yaml"):
    (directory / name).write_text(yaml.safe_dump(job))
    return name


def prepare_solve(directory, **settings):
    return ["solve", write_job(directory, **settings), "-o", "out"]


def prepare_check(directory, **settings):
    return ["check", write_job(directory, **settings)]


def prepare_simulate(directory, **settings):
    return [
        "simulate",
        write_job(directory, **settings),
        "--input",
        "truth.npy",
        "--output",
        "z.csv",
        "--noise",
    ]


def prepare_report(directory, **settings):
    run_command(directory, prepare_solve(directory, **settings))
    return ["report", "out"]


def prepare_batch(directory, jobs):
    sweep = {"measurement.noise_std": np.linspace(0.05, 0.1, jobs).round(4).tolist()}
    file = {"defaults": {"job": write_job(directory)}, "jobs": [{"name": "noise", "sweep": sweep}]}
    return ["batch", save_yaml(directory, file, "batch.yaml"), "-o", "out"]


def prepare_sample(directory, unknowns):
    job = {"unknown": {"shape": [round(unknowns**0.5)] * 2}, "prior": BRAIN, "sampler": {"samples": 2}}
    return ["sample", save_yaml(directory, job), "-o", "out"]


def prepare_discrete(directory, unknowns):
    write_job(directory)
    target = {"type": "python", "function": "model.py:chain", "batched": True}
    job = {"unknown": {"shape": [unknowns], "categories": 2}, "target": target, "sampler": {"updates": 200}}
    return ["sample", save_yaml(directory, job), "-o", "out"]


PAGE = {"estimator": "page", "samples": 4, "max_queries": 200_000}
CASES = {
    "secant": (prepare_solve, {"unknowns": 900, "outputs": 100, "samples": 200}, {}),
    "secant, nonlinear": (prepare_solve, {"unknowns": 900}, {"function": "nonlinear"}),
    "secant, network": (prepare_solve, {"unknowns": 900}, {"prior": BRAIN, "samples": 4}),
    "page": (prepare_solve, {"unknowns": 100}, PAGE),
    "fors": (prepare_solve, {"samples": 50}, {"type": "fors", "unknowns": 4, "outputs": 3, "noise": 0.5}),
    "discrete": (prepare_discrete, {"unknowns": 16}, {}),
    "sample": (prepare_sample, {"unknowns": 4096}, {}),
    "check": (prepare_check, {"unknowns": 9000}, {}),
    "simulate": (prepare_simulate, {"outputs": 1000}, {}),
    "report": (prepare_report, {"samples": 200}, {}),
    "batch": (prepare_batch, {"jobs": 2}, {}),
}
"""Each case's command factory, the sizes that are multiplied in turn, and its other settings."""


def run_command(directory, arguments, profile=None):
    launcher = ["-m", "cProfile", "-o", profile] if profile else []
    command = [sys.executable, *launcher, Path(__file__).resolve().parents[1] / "cli.py", *arguments]
    started = time.perf_counter()
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit((directory / "log").read_text())
    return {"seconds": time.perf_counter() - started, "gigabytes": usage.ru_maxrss * 1024 / 1e9}


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="NAME")
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    table = ResultTable(args.out, "scaling")
    for name in args.only or (["secant"] if args.quick else CASES):
        prepare, sizes, settings = CASES[name]
        for scaled_key in [None] if args.quick else [None, *sizes]:
            case_sizes = sizes | ({scaled_key: 10 * sizes[scaled_key]} if scaled_key else {})
            profile = args.out.resolve() / f"{name.replace(', ', '-')}-{scaled_key or 'usual'}.prof"
            with tempfile.TemporaryDirectory() as directory:
                arguments = prepare(Path(directory), **case_sizes, **settings)
                table.add(
                    case=name,
                    **case_sizes,
                    **run_command(Path(directory), arguments, args.profile and profile),
                )


if __name__ == "__main__":
    main()
