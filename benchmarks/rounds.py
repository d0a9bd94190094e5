"""Rounds of queries for 32 workers, on nonlinear simulators of 40 unknowns under a standard normal prior."""

import math
from unittest.mock import patch

import numpy as np
from common import ResultTable, build_parser

import zoapmc
from zoapmc.blackbox.counted_simulator import CountedSimulator

SIZE = 40
WORKERS = 32
A, B, C = np.random.default_rng(0).normal(size=(3, SIZE, 60)) / SIZE**0.5
MIXING_MATRIX = np.random.default_rng(1).normal(size=(60, 60)) / 60**0.5
INDICES = np.arange(SIZE)
SCALED_DISTANCES = 3**0.5 * abs(INDICES[:, None] - INDICES) / 4
COVARIANCE_FACTOR = np.linalg.cholesky((1 + SCALED_DISTANCES) * np.exp(-SCALED_DISTANCES)).T / 2


def simulate_rod(x):
    """Return potentials along a rod of smooth log conductivity, under a fixed drop and a uniform source."""
    resistances = np.exp(-x @ COVARIANCE_FACTOR)
    drops, source_potentials = resistances.cumsum(), (resistances * (INDICES + 0.5) / SIZE**2).cumsum()
    return np.r_[drops[1:-1:3] / drops[-1], source_potentials[1::3]]


SIMULATORS = {
    "curves": (lambda x: np.tanh(x @ A), 0.1),
    "mixed sensors": (lambda x: (x + 0.8 * np.tanh(2 * x)) @ A, 0.3),
    "products": (lambda x: x @ A + 0.15 * (x @ B) * (x @ C), 0.05),
    "few products": (lambda x: (x @ A + 0.1 * (x @ B) * (x @ C))[:25], 0.1),
    "two layers": (lambda x: np.tanh(0.7 * x @ A) @ MIXING_MATRIX, 0.02),
    "rod": (simulate_rod, 0.01),
    "blurred exponential": (
        lambda x: np.exp(x / 2) @ np.exp(-((INDICES[:, None] - INDICES) ** 2) / 2) / 2.5,
        0.03,
    ),
}


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    table = ResultTable(args.out, "rounds")
    for name, (forward, noise) in SIMULATORS.items():
        for seed in args.seeds[: 1 if args.quick else None]:
            rng = np.random.default_rng(100 + seed)
            data = rng.normal(forward(rng.normal(size=SIZE)), noise)
            settings = {"prior": {"type": "normal", "mean": 0, "std": 1}, "seed": seed, "device": args.device}
            with patch.object(
                CountedSimulator,
                "evaluate_in_chunks",
                autospec=True,
                side_effect=CountedSimulator.evaluate_in_chunks,
            ) as chunks_mock:
                result = zoapmc.solve(forward, data, noise_std=noise, shape=[SIZE], **settings)
            rounds = sum(math.ceil(len(call.args[1]) / WORKERS) for call in chunks_mock.call_args_list)
            row = {"rounds": rounds, "queries": result.queries, "surrogate": result.diagnostics["surrogate"]}
            table.add(simulator=name, seed=seed, verdict=result.verdict, **row)


if __name__ == "__main__":
    main()
