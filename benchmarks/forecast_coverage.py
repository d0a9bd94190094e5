"""How often a forecast's 90% interval holds the truth, over aquifers that are drawn from the prior.

python benchmarks/forecast_coverage.py [--truths 40] [--queries 600]

Steady confined flow on 32 × 32 cells, from a head of 10 in the west to 0 in the east, with recharge. The
unknown is log conductivity. The data are the heads in 25 wells at rest and under two pumping tests. The
forecasts are the drawdown beside a third well, and the inflow from the west.
"""

import csv
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from common import ResultTable, build_parser
from scipy.linalg import solveh_banded

import zoapmc
from zoapmc.formats.results import FORECASTS_FILE, write_result

SIDE = 32
NOISE_STD = 0.05
FORECAST_RUN_COUNT = 100
THICKNESS = 20
RECHARGE = 2
PUMPING = 1000
WEST_HEAD = 10
PUMPS = [(9, 10), (22, 21), (12, 25)]
PRIOR = {"type": "gaussian-field", "kernel": "exponential", "mean": 2.3, "std": 1.0, "correlation_length": 8}
FORECAST_NAMES = ("drawdown", "inflow")


def simulate_aquifer(log_conductivity):
    """Return 75 heads, followed by the forecasts."""
    resistance = 0.5 / (THICKNESS * np.exp(log_conductivity))  # from a cell's centre to its face
    east = np.pad(1 / (resistance[:, :-1] + resistance[:, 1:]), ((0, 0), (0, 1)))
    south = np.pad(1 / (resistance[:-1] + resistance[1:]), ((0, 1), (0, 0)))
    total = east + np.roll(east, 1, 1) + south + np.roll(south, 1, 0)
    total[:, [0, -1]] += 1 / resistance[:, [0, -1]]
    bands = np.zeros((SIDE + 1, SIDE**2))
    bands[[0, 1, SIDE]] = total.ravel(), -east.ravel(), -south.ravel()
    sources = np.full((1 + len(PUMPS), SIDE, SIDE), float(RECHARGE))
    sources[:, :, 0] += WEST_HEAD / resistance[:, 0]
    for source, cell in zip(sources[1:], PUMPS, strict=True):
        source[cell] -= PUMPING
    heads = solveh_banded(bands, sources.reshape(-1, SIDE**2).T, lower=True).T.reshape(sources.shape)
    drawdown, inflow = (heads[0] - heads[3])[14, 25], np.sum((WEST_HEAD - heads[0, :, 0]) / resistance[:, 0])
    return np.append(heads[:3, 4::6, 4::6], [drawdown, inflow])


def run_forecast(truth, seed, queries, device):
    """Invert the data of `truth`. Return the result and the rows of its forecasts.csv."""
    data = np.random.default_rng(seed).normal(simulate_aquifer(truth), NOISE_STD)
    data[-len(FORECAST_NAMES) :] = np.nan
    settings = {
        "max_queries": queries,
        "samples": FORECAST_RUN_COUNT,
        "verify": FORECAST_RUN_COUNT,
        "seed": seed,
        "device": device,
    }
    result = zoapmc.solve(
        simulate_aquifer, data, noise_std=NOISE_STD, shape=truth.shape, prior=PRIOR, **settings
    )
    with tempfile.TemporaryDirectory() as directory:
        write_result(result, Path(directory))
        return result, list(csv.DictReader(Path(directory, FORECASTS_FILE).read_text().splitlines()))


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--truths", type=int, default=40)
    parser.add_argument(
        "--queries", type=int, default=600, help=f"for each truth, with {FORECAST_RUN_COUNT} for forecasts"
    )
    args = parser.parse_args()
    count, table = 2 if args.quick else args.truths, ResultTable(args.out, "forecast_coverage")
    job = {"unknown": {"shape": [SIDE, SIDE]}, "prior": PRIOR, "sampler": {"samples": count}, "seed": 10**6}
    truths = zoapmc.run(job).samples
    prior_width = np.subtract(
        *np.quantile([simulate_aquifer(x)[-len(FORECAST_NAMES) :] for x in truths], [0.95, 0.05], axis=0)
    )
    covered, narrowing = [], []
    for seed, truth in enumerate(truths):
        result, rows = run_forecast(truth, seed, args.queries, args.device)
        low, high = (np.array([float(row[key]) for row in rows]) for key in ("q05", "q95"))
        actual = simulate_aquifer(truth)[-len(FORECAST_NAMES) :]
        covered.append((low <= actual) & (actual <= high))
        narrowing.append(prior_width / (high - low))
        table.add(truth=seed, chi2=result.chi2, verdict=result.verdict, covered=covered[-1].tolist())
    verdicts = Counter(row["verdict"] for row in table.rows)
    for name, hits, factor in zip(FORECAST_NAMES, np.sum(covered, 0), np.median(narrowing, 0), strict=True):
        table.add(forecast=name, covered=f"{hits} of {count}", median_narrowing=factor)
    table.add(forecast="both", covered=np.mean(covered), **verdicts)


if __name__ == "__main__":
    main()
