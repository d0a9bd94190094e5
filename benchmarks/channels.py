"""A prior trained on channels of sand in clay, seen through the 75 heads of `large_field.py`.

python benchmarks/channels.py [--truths 5] [--queries 3000] [--steps 2000]

The prior is kept under --out, and trained only once. `beyond` is how far any sample lies outside the two
facies, and `between` the fraction of cells in the middle half of that range.
"""

import numpy as np
from common import HELD_OUT_SEED, ResultTable, build_parser
from large_field import NOISE_STD, SIDE, simulate_heads

import zoapmc
from zoapmc.commands import main as command

CLAY = 1.0
SAND = 4.0
"""Log conductivities."""


def draw_channels(rng):
    """Return a field with two or three sinusoidal channels from west to east."""
    rows, columns = np.indices((SIDE, SIDE))
    ranges = [0, 1, 16, 0, 1.5], [SIDE, 5, 48, 2 * np.pi, 2.5]
    is_sand = [
        abs(rows - middle - amplitude * np.sin(2 * np.pi * columns / length + phase)) < half_width
        for middle, amplitude, length, phase, half_width in rng.uniform(*ranges, (rng.integers(2, 4), 5))
    ]
    return np.where(np.any(is_sand, 0), SAND, CLAY)


def train_prior(args):
    steps = 20 if args.quick else args.steps
    prior_directory, recipe = args.out / f"channels-{steps}", args.out / "channels.yaml"
    if not (prior_directory / "zoapmc_prior.json").exists():
        rng = np.random.default_rng(0)
        np.save(args.out / "channels.npy", np.float32([draw_channels(rng) for _ in range(4000)]))
        recipe.write_text(f"{{data: channels.npy, widths: [16, 32, 48], batch_cells: 8192, steps: {steps}}}")
        arguments = [
            "prior",
            "train",
            str(recipe),
            "-o",
            str(prior_directory),
            "--device",
            args.device,
            "--overwrite",
        ]
        command(arguments, standalone_mode=False)
    return {"type": "diffusers", "model": str(prior_directory.resolve())}


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--truths", type=int, default=5)
    parser.add_argument("--queries", type=int, default=3000)
    parser.add_argument("--steps", type=int, default=2000, help="of training")
    args = parser.parse_args()
    table, prior = ResultTable(args.out, "channels"), train_prior(args)
    for seed in range(1 if args.quick else args.truths):
        rng = np.random.default_rng(HELD_OUT_SEED + seed)
        truth = draw_channels(rng)
        settings = (
            {"max_queries": 300, "samples": 2, "steps": 6} if args.quick else {"max_queries": args.queries}
        )
        settings |= {"noise_std": NOISE_STD, "shape": truth.shape, "seed": seed, "device": args.device}
        result = zoapmc.solve(
            simulate_heads, rng.normal(simulate_heads(truth), NOISE_STD), prior=prior, **settings
        )
        offsets = abs(result.samples - (SAND + CLAY) / 2) / (SAND - CLAY)
        table.add(
            truth=seed,
            queries=result.queries,
            chi2=result.chi2,
            beyond=offsets.max() - 0.5,
            between=np.mean(offsets < 0.25),
            cells_right=np.mean((result.mean > (SAND + CLAY) / 2) == (truth == SAND)),
            verdict=result.verdict,
            seconds=result.seconds,
        )


if __name__ == "__main__":
    main()
