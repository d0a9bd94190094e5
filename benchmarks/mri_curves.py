"""MRI quality against queries for the three estimators.

python benchmarks/mri_curves.py DATA_DIRECTORY [--side 64] [--slices 2]
"""

from common import ResultTable, build_parser
from matplotlib.figure import Figure
from mri import measure_slices


def list_runs(side):
    """Return each point's curve name and `sampler` section."""
    size = side**2
    return [
        *(("secant", {"max_queries": budget}) for budget in (40, size // 4)),
        *(("secant, sparse: false", {"sparse": False, "max_queries": size // n}) for n in (16, 4, 2)),
        ("secant, sparse: false", {"sparse": False}),
        ("exact", {"estimator": "exact"}),
        *(
            ("page", {"estimator": "page", "max_queries": 8 * queries_per_sample})
            for queries_per_sample in (30_000, 300_000)
        ),
    ]


def plot_curves(rows, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    styles = {"secant": "o-", "secant, sparse: false": "s-", "page": "^-", "exact": "*"}
    for name, style in styles.items():
        points = sorted((row["queries"], row["psnr"]) for row in rows if row["curve"] == name)
        label = "exact (needs gradients)" if name == "exact" else name
        axes.semilogx(*zip(*points, strict=True), style, label=label, markersize=11 if name == "exact" else 6)
    axes.axhline(rows[0]["zero_filled"], color="grey", linestyle=":", label="zero-filled")
    axes.set(xlabel="Simulator queries, for all 8 samples", ylabel="PSNR of the mean (dB)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    figure.legend(frameon=False, loc="outside upper center", ncols=5, fontsize=8.5, columnspacing=1)
    figure.savefig(path, dpi=130)


def main():
    parser = build_parser(__doc__, "data")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--slices", type=int, default=2)
    args = parser.parse_args()
    side, count = (32, 1) if args.quick else (args.side, args.slices)
    table = ResultTable(args.out, "mri_curves")
    for name, sampler in list_runs(side):
        sampler |= {"steps": 20} if args.quick else {}
        table.add(
            curve=name,
            budget=sampler.get("max_queries"),
            **measure_slices(args.data, side, count, args.device, **sampler),
        )
    plot_curves(table.rows, args.out / "mri_curves.png")


if __name__ == "__main__":
    main()
