"""Run every benchmark that the docs cite, in sequence.

python benchmarks/all.py [--data DATA] [--inversebench CHECKOUT] [--authors CHECKOUT]
                         [--pestpp CHECKOUT] [--quick]

A benchmark whose data, checkout, program or model is missing is skipped, and the summary says what it needs.
Each one's output is kept under --out. All take many hours on two cores. --quick runs small cases,
whose results are not those of the docs.
"""

import importlib.util
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from common import build_parser

from zoapmc.errors import JobError
from zoapmc_priors import models

ROOT = Path(__file__).resolve().parents[1]
COMMON_OPTIONS = "--out {out} --device {device}"
TRUE_GRADIENTS = (
    f"benchmarks/mri.py {{data}} {COMMON_OPTIONS} --set estimator=page true_gradients=true batch=299"
)


def make_standard_entry(script, arguments="", requirement=None):
    """Return the entry of a `script` that takes the options common to all benchmarks."""
    command = f"benchmarks/{script}.py {arguments} {COMMON_OPTIONS}"
    return [command], [f"{command} --quick"], requirement


def make_entry(full, quick=None, requirement=None):
    return [full], [quick or f"{full} --quick"], requirement


BENCHMARKS = {
    "mri": (
        [
            f"benchmarks/mri.py {{data}} --side {side} --slices {n} {COMMON_OPTIONS}"
            for side, n in ((64, 10), (128, 4))
        ],
        *make_standard_entry("mri", "{data}")[1:],
    ),
    "mri-peers": make_standard_entry("mri_peers", "{data}", "bart"),
    "mri-curves": make_standard_entry("mri_curves", "{data}"),
    "true-gradients": make_entry(
        f"{TRUE_GRADIENTS} steps=1000 max_queries=2400000 --slices 2",
        f"{TRUE_GRADIENTS} steps=10 max_queries=24000 --side 32 --quick",
    ),
    "raw-mri": make_standard_entry("raw_mri", "{data}", "bart"),
    "raw-mri-exact": make_standard_entry("raw_mri", "{data} --only coils --estimator exact", "bart"),
    "tomography": make_standard_entry("tomography", "{data}"),
    "images": make_standard_entry("images", "--data {data}"),
    "images-of-the-prior": make_standard_entry("images"),
    "calibration": make_standard_entry("calibration"),
    "page-speed": make_standard_entry("page_speed", "{authors}"),
    "known-posteriors": (
        make_standard_entry("known_posteriors", "--seeds 3")[0],
        *make_standard_entry("known_posteriors")[1:],
    ),
    "known-peers": make_standard_entry("known_posteriors", "--peers"),
    "uncertainty": make_standard_entry("uncertainty"),
    "large-field": make_standard_entry("large_field"),
    "rounds": make_standard_entry("rounds"),
    "channels": make_standard_entry("channels"),
    "small-budgets": (
        make_standard_entry("small_budgets", "--trials 40 1")[0],
        *make_standard_entry("small_budgets")[1:],
    ),
    "photograph": make_standard_entry("photograph", requirement="google/ddpm-cifar10-32"),
    "imperfect": make_standard_entry("imperfect", "{data}"),
    "scaling": make_standard_entry("scaling"),
    "m87": make_standard_entry("m87", "{data}"),
    "closures": make_standard_entry("closures_inside", "{data}"),
    "flow-solver": make_standard_entry("flow_solver", "{data} {inversebench} --size 64"),
    "flow": make_standard_entry("flow_inversion"),
    "flow-peers": make_standard_entry("flow_peers", "{inversebench}"),
    "foreign-flow": make_standard_entry("foreign_operators", "{data} {inversebench} --only flow"),
    "foreign-sky": make_standard_entry("foreign_operators", "{data} {inversebench} --only sky", "ehtim"),
    "denoising": make_entry("benchmarks/prior_denoising.py {data}"),
    "denoising-time": make_entry("benchmarks/prior_denoising.py"),
    "external": make_entry("benchmarks/external_overhead.py", requirement="cc"),
    "kill-and-resume": make_entry("benchmarks/kill_and_resume.py", "benchmarks/kill_and_resume.py 1"),
    "batch": make_entry("benchmarks/batch_slices.py {data}/brain/slices.h5"),
    "files": make_entry("benchmarks/file_speed.py"),
    "pest-files": make_entry(*["benchmarks/pest_files.py {pestpp}"] * 2, "mf6"),
    "pest-corpus": make_entry(*["benchmarks/pest_corpus.py {pestpp}"] * 2),
    "freyberg": make_standard_entry("freyberg", "{pestpp}", "mf6"),
    "forecast-coverage": make_standard_entry("forecast_coverage"),
    "own-priors": make_entry("benchmarks/own_priors.py"),
    "fors-error": make_entry("-m benchmarks.fors_error {out}/fors-error.png"),
    "fors-samplers": make_entry("-m benchmarks.fors_samplers", "-m benchmarks.fors_samplers logistic-2"),
    "fors-brain": make_entry("-m benchmarks.fors_brain {out}/fors-brain"),
    "discrete": make_entry("benchmarks/discrete.py all"),
    "mnist": make_entry("benchmarks/discrete.py mnist {data}/mnist.h5"),
}
"""Each benchmark's commands, its quick commands, and any program, package or hub model that it requires."""


def find_missing_requirements(commands, requirement, paths):
    missing = [
        f"--{name}" for name, path in paths.items() if not path and f"{{{name}}}" in " ".join(commands)
    ]
    return missing + [requirement] * bool(requirement and not is_available(requirement))


def is_available(name):
    if "/" not in name:
        return shutil.which(name) or importlib.util.find_spec(name)
    with suppress(JobError):
        return models.fetch_model(name)


def run_commands(commands, values, log):
    with log.open("w") as file:
        for command in commands:
            arguments = [sys.executable, *(word.format(**values) for word in command.split())]
            if subprocess.run(arguments, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT).returncode:
                return False
    return True


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--data", type=Path, help="the directory that docs/benchmarks.md describes")
    parser.add_argument("--inversebench", type=Path, help="a checkout of devzhk/InverseBench")
    parser.add_argument("--authors", type=Path, help="a checkout of mberk-sahin/zo-posterior-sampling")
    parser.add_argument("--pestpp", type=Path, help="a checkout of usgs/pestpp")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    args = parser.parse_args()
    paths = {name: getattr(args, name) for name in ("data", "inversebench", "authors", "pestpp", "out")}
    values = {name: path and path.resolve() for name, path in paths.items()} | {"device": args.device}
    args.out.mkdir(parents=True, exist_ok=True)

    outcomes = {}
    for name in args.only or BENCHMARKS:
        full, quick, requirement = BENCHMARKS[name]
        commands, started, log = quick if args.quick else full, time.perf_counter(), args.out / f"{name}.log"
        if missing := find_missing_requirements(commands, requirement, paths):
            outcomes[name] = f"skipped: it needs {' and '.join(missing)}"
        else:
            print(f"== {name}", flush=True)
            outcomes[name] = "done" if run_commands(commands, values, log) else "FAILED"
            outcomes[name] += f" in {time.perf_counter() - started:.0f} s"
            print(log.read_text(), flush=True)
    print(*(f"{name:<21}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
