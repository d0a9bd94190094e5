"""The Freyberg model of usgs/pestpp, with its solver as shipped: fit, and coverage of log K and forecasts.

python benchmarks/freyberg.py CHECKOUT_OF_usgs/pestpp [--truths 0 1 2] [--queries 250] [--tight] [--unbounded]

Needs mf6 on PATH. The prior is an ensemble that is drawn here: bounds span four deviations, arrays are
correlated in space, and each well's rate and the recharge in time. Truths are further draws, and their data
have the noise that the control file's weights state. The forecasts are the observations of no weight.
--tight and --unbounded show what the loose solver and the parameters' bounds each cost.
"""

import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from common import ResultTable, build_parser
from scipy.spatial.distance import cdist

import zoapmc
from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.jobs.job import parse_job
from zoapmc.runs.simulation import simulate

MEMBER_COUNT = 300
SAMPLE_COUNT = 32
RANGE_IN_CELLS = 4
RANGE_IN_MONTHS = 2
"""The ranges of the exponential correlations. A cell is 250 m wide."""


def draw_log_parameters(table, count, rng):
    """Draw log10 parameters, whose names in `table` end in a row and a column, or in a stress period."""
    low, start, high = np.log10([table.get_numbers(name) for name in ("parlbnd", "parval1", "parubnd")])
    blocks = {}
    for index, name in enumerate(table.names):
        axes, length = (2, RANGE_IN_CELLS) if name.startswith(("npf", "sto")) else (1, RANGE_IN_MONTHS)
        block, *position = name.rsplit("_", axes)
        blocks.setdefault(block, {})[index] = np.array(position, float) / length
    normal = rng.normal(size=(count, len(table)))
    for block in blocks.values():
        indices, positions = list(block), list(block.values())
        normal[:, indices] = normal[:, indices] @ np.linalg.cholesky(np.exp(-cdist(positions, positions))).T
    return (start + normal * (high - low) / 4).clip(low + 1e-9, high - 1e-9)


def compute_coverage(samples, truth):
    low, high = np.quantile(samples, [0.05, 0.95], axis=0)
    return float(np.mean((low <= truth) & (truth <= high)))


def run_inversion(control, seed, args):
    queries, device = 40 if args.quick else args.queries, args.device
    directory, table = control.parents[1], PestParameters(PestControlFile(control)).adjustable
    prior = draw_log_parameters(table, MEMBER_COUNT, np.random.default_rng(0))
    truth = draw_log_parameters(table, 1, np.random.default_rng([1, seed]))[0]
    job = {
        "simulator": {"type": "pest", "control": control, "workers": 1},
        "unknown": {"bounds": [0, np.inf] if args.unbounded else None},
        "prior": {"type": "ensemble", "file": prior},
        "sampler": {
            "max_queries": queries,
            "samples": SAMPLE_COUNT,
            "verify": min(SAMPLE_COUNT, queries // 5),
        },
        "seed": seed,
    }
    np.save(directory / "truth.npy", 10**truth)
    for name, is_noisy in (("clean.npy", False), ("data.npy", True)):
        simulate(parse_job(job, directory), directory / "truth.npy", directory / name, is_noisy, device)
    result = zoapmc.run(job | {"measurement": {"file": directory / "data.npy"}}, device=device)

    weights = PestControlFile(control).observations.get_numbers("weight")
    noise = (np.load(directory / "data.npy") - np.load(directory / "clean.npy")) * weights
    is_k, logs = np.char.startswith(table.names, "npf_k_"), np.log10(result.samples)
    forecasts, clean = result.outputs.forecasts, np.load(directory / "clean.npy")
    forecasts = forecasts[result.outputs.values[:, forecasts].std(0) > 0]
    return {
        "queries": result.queries,
        "median_chi2": np.median(np.square(result.fit.residuals).mean(1)),
        "truths_chi2": np.mean(noise[weights > 0] ** 2),
        "log_k_covered": compute_coverage(logs[:, is_k], truth[is_k]),
        "by_prior_members": compute_coverage(prior[:SAMPLE_COUNT, is_k], truth[is_k]),
        "spread_over_prior": np.mean(logs.std(0)[is_k] / prior.std(0)[is_k]),
        "forecasts_covered": compute_coverage(result.outputs.values[:, forecasts], clean[forecasts]),
        "verdict": result.verdict,
        "missed": {check.name: round(check.value, 2) for check in result.checks if not check.passed},
        "seconds": result.seconds,
    }


def main():
    parser = build_parser(__doc__, "checkout")
    parser.add_argument("--truths", type=int, nargs="+", default=[0, 1, 2], help="their seeds")
    parser.add_argument("--queries", type=int, default=250)
    parser.add_argument("--tight", action="store_true", help="solve for heads to 1e-6 m")
    parser.add_argument("--unbounded", action="store_true", help="ignore the control file's bounds")
    args = parser.parse_args()
    table = ResultTable(args.out, "freyberg")
    with tempfile.TemporaryDirectory() as name:
        model = shutil.copytree(args.checkout / "benchmarks/mf6_freyberg/template", Path(name, "model"))
        solver = model / "freyberg6.ims"  # Current MODFLOW has renamed these keywords.
        text = solver.read_text().replace("_HCLOSE", "_DVCLOSE")
        solver.write_text(re.sub(r"CLOSE +\S+", "CLOSE 1e-6", text) if args.tight else text)
        for seed in args.truths[: 1 if args.quick else None]:
            table.add(truth=seed, **run_inversion(model / "freyberg6_run.pst", seed, args))


if __name__ == "__main__":
    main()
