"""A field of 1,024 unknowns from 75 heads on a small budget: the samples' true χ², and their coverage.

python benchmarks/large_field.py [--budgets 300 1000] [--truths 10]
"""

import numpy as np
from common import ResultTable, build_parser
from scipy.sparse import diags_array, eye_array, kron
from scipy.sparse.linalg import splu
from small_budgets import compute_coverage

import zoapmc

SIDE = 32
NOISE_STD = 0.05
PRIOR = {"type": "gaussian-field", "kernel": "exponential", "mean": 2.3, "std": 1.0, "correlation_length": 8}
CELL_INDICES = np.arange(SIDE**2).reshape(SIDE, SIDE)
_LINE = diags_array([-1.0, 1.0], offsets=[0, 1], shape=(SIDE - 1, SIDE))
DIFFERENCES = [kron(*pair, format="csr") for pair in ((eye_array(SIDE), _LINE), (_LINE, eye_array(SIDE)))]


def simulate_heads(log_conductivity):
    """Return steady heads between 10 in the west and 0 in the east: unpumped, and with each of two wells."""
    transmissivity = 20 * np.exp(log_conductivity).ravel()
    edges = 2 * transmissivity * np.isin(CELL_INDICES.ravel() % SIDE, (0, SIDE - 1))
    faces = (d.T @ diags_array(2 / (abs(d) @ (1 / transmissivity))) @ d for d in DIFFERENCES)
    sources = np.full((SIDE**2, 3), 2.0)
    sources[CELL_INDICES[:, 0]] += 10 * edges[CELL_INDICES[:, 0], None]
    sources[[CELL_INDICES[9, 10], CELL_INDICES[22, 21]], [1, 2]] -= 1000
    return (
        splu(sum(faces, diags_array(edges)).tocsc())
        .solve(sources)[CELL_INDICES[4::6, 4::6].ravel()]
        .T.ravel()
    )


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--budgets", type=int, nargs="+", default=[300, 1000])
    parser.add_argument("--truths", type=int, default=10)
    args = parser.parse_args()
    table = ResultTable(args.out, "large_field")
    field = {"unknown": {"shape": [SIDE, SIDE]}, "prior": PRIOR}
    truths = zoapmc.run(field | {"sampler": {"samples": 1 if args.quick else args.truths}}).samples
    for budget in args.budgets:
        for seed, truth in enumerate(truths):
            data = np.random.default_rng(seed).normal(simulate_heads(truth), NOISE_STD)
            settings = {"max_queries": budget, "seed": seed, "device": args.device}
            result = zoapmc.solve(
                simulate_heads, data, noise_std=NOISE_STD, shape=truth.shape, prior=PRIOR, **settings
            )
            chi2 = np.median([np.mean(((simulate_heads(x) - data) / NOISE_STD) ** 2) for x in result.samples])
            row = {
                "queries": result.queries,
                "chi2": chi2,
                "coverage": compute_coverage(result, {"x": truth}),
            }
            table.add(budget=budget, truth=seed, verdict=result.verdict, **row)
        table.add(all=budget, **{f"mean_{key}": np.mean(table.get_column(key, budget=budget)) for key in row})


if __name__ == "__main__":
    main()
