"""How often 90% intervals cover a truth drawn from the prior, for two users with few runs to spend."""

import numpy as np
from common import ResultTable, build_parser

import zoapmc

TIMES = np.linspace(0.1, 10, 40)
PARAMETERS = {
    "fast_amplitude": (3e4, 6e3, None),
    "fast_rate": (0.3, 0.3, "log"),
    "slow_amplitude": (9.5, 0.3, "log"),
    "slow_rate": (-2.0, 0.4, "log"),
    "wave_height": (2e-3, 4e-4, None),
    "wave_frequency": (1.5, 0.08, None),
    "wave_phase": (0.5, 0.3, None),
    "peak_height": (-13.0, 0.3, "log"),
    "peak_time": (5.0, 0.4, None),
    "peak_width": (0.0, 0.2, "log"),
    "saturation": (18.0, 0.3, "log"),
    "drift": (0.0, 5e-9, None),
}
"""Each parameter's prior mean, standard deviation and transform."""


def simulate_curve(p):
    decay = p["fast_amplitude"] * np.exp(-p["fast_rate"] * TIMES) + p["slow_amplitude"] * np.exp(
        -p["slow_rate"] * TIMES
    )
    wave = 2e6 * p["wave_height"] * np.sin(p["wave_frequency"] * TIMES + p["wave_phase"])
    peak = 4e9 * p["peak_height"] * np.exp(-(((TIMES - p["peak_time"]) / p["peak_width"]) ** 2))
    signal = 1e-4 * (decay + wave + peak)
    return signal / (1 + 1e7 * signal / p["saturation"]) + 4e6 * p["drift"] * TIMES


def twelve_parameters(seed, queries=500):
    rng, parts, truth = np.random.default_rng(seed), {}, {}
    for name, (mean, std, transform) in PARAMETERS.items():
        parts[name] = {"transform": transform, "prior": {"type": "normal", "mean": mean, "std": std}}
        truth[name] = (np.exp if transform else float)(rng.normal(mean, std))
    job = {
        "unknown": {"parts": parts},
        "simulator": {"type": "python", "function": simulate_curve},
        "measurement": {"file": rng.normal(simulate_curve(truth), 0.02), "noise_std": "estimate"},
        "sampler": {"max_queries": queries},
        "seed": seed,
    }
    return job, truth


def large_field(seed, shape=(100, 100, 20), count=200, queries=1000):
    """Return a job and its truth. Each datum is a weighted mean of the whole field, so no row is sparse."""
    rng = np.random.default_rng(seed)
    prior = {"type": "gaussian-field", "mean": 0, "std": 1, "correlation_length": [n / 7 for n in shape]}
    field = {"unknown": {"shape": shape}, "prior": prior}
    truth = zoapmc.run(field | {"sampler": {"samples": 1}, "seed": 1000 + seed}).samples[0]
    weights = [1 / (1 + (np.arange(n) - rng.uniform(0, n, (count, 1))) ** 2 / 2) for n in shape]
    a, b, c = (w / w.sum(1, keepdims=True) for w in weights)

    def forward(x):
        return np.einsum("mjk,mj,mk->m", np.tensordot(a, x, 1), b, c, optimize=True)

    return field | {
        "simulator": {"type": "python", "function": forward},
        "measurement": {"file": rng.normal(forward(truth), 0.05), "noise_std": 0.05},
        "sampler": {"max_queries": queries},
        "truth": truth,
        "seed": seed,
    }, {"x": truth}


def compute_coverage(result, truth):
    intervals = {name: np.quantile(result.parts[name], [0.05, 0.95], axis=0) for name in truth}
    return float(
        np.mean(
            [np.mean((low < truth[name]) & (truth[name] < high)) for name, (low, high) in intervals.items()]
        )
    )


def main():
    parser = build_parser(__doc__)
    parser.add_argument(
        "--trials", type=int, nargs=2, default=[40, 3], help="for the parameters, and for the field"
    )
    args = parser.parse_args()
    table = ResultTable(args.out, "small_budgets")
    for make_case, trials in zip(
        (twelve_parameters, large_field), (2, 1) if args.quick else args.trials, strict=True
    ):
        for seed in range(trials):
            job, truth = make_case(seed)
            result = zoapmc.run(job, device=args.device)
            row = {"queries": result.queries, "seconds": result.seconds, "chi2": result.chi2} | result.metrics
            table.add(
                case=make_case.__name__,
                coverage=compute_coverage(result, truth),
                verdict=result.verdict,
                **row,
            )
        if trials:
            table.add(
                all=make_case.__name__,
                mean_coverage=np.mean(table.get_column("coverage", case=make_case.__name__)),
            )


if __name__ == "__main__":
    main()
