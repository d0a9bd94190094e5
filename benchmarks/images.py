"""The `brain` prior through each kind of imaging simulator, with default settings.

python benchmarks/images.py [--data DATA_DIRECTORY] [--only blur-64 jpeg] [--seeds 3] [--set samples=4]

Each seed has its own truth: a test subject's slice, or without --data a draw of the prior itself.
`--set` takes keys of the `sampler` section. `data_psnr` scores the measurement, where that is an image.
Phase retrieval is scored after the shift and half turn that its data cannot see, beside the best of 20 runs
of Fienup's hybrid input-output.
"""

from pathlib import Path

import numpy as np
from brain_slices import compute_image_psnr, load_slices
from common import HELD_OUT_SEED, ResultTable, build_parser
from image_cases import CASES
from scipy.signal import correlate
from skimage.transform import resize_local_mean

import zoapmc
from zoapmc.formats.yamlfile import parse_yaml
from zoapmc.report.metrics import compute_metrics

MIN_TRAINING_SIDE = 64
QUICK = ["blur-64", "true-radial", "ct-counts", "blind-blur", "phase-retrieval"]


def draw_from_prior(side, seed, device):
    job = {
        "unknown": {"shape": [side, side]},
        "prior": {"type": "diffusers", "model": "brain"},
        "sampler": {"samples": 1},
        "seed": HELD_OUT_SEED + seed,
    }
    return zoapmc.run(job, device=device).samples[0]


def get_true_image(data, side, seed, count, device):
    image = (
        load_slices(data, 256, count)[seed]
        if data
        else draw_from_prior(max(side, MIN_TRAINING_SIDE), seed, device)
    )
    return resize_local_mean(image.clip(0, 1), (side, side))


def align_image(image, truth):
    """Return `image`, shifted and possibly rotated by 180°, to best match `truth`."""
    views = image, image[::-1, ::-1]
    matches = np.stack([correlate(truth, view) for view in views])
    rotation_index, *peak = np.unravel_index(matches.argmax(), matches.shape)
    return np.roll(views[rotation_index], np.subtract(peak, image.shape) + 1, (0, 1))


def run_hybrid_input_output(magnitudes, side, rng, steps=1000, feedback=0.9):
    x, support = rng.random(magnitudes.shape), np.zeros(magnitudes.shape, bool)
    support[:side, :side] = True
    for _ in range(steps):
        fitted = np.fft.ifft2(magnitudes * np.exp(1j * np.angle(np.fft.fft2(x))), norm="ortho").real
        x = np.where(support & (fitted >= 0), fitted, x - feedback * fitted)
    return fitted[:side, :side].clip(0)


def measure_case(name, truth, seed, device, sampler):
    rng = np.random.default_rng(seed)
    job = CASES[name][0](truth, rng)
    result = zoapmc.run(job | {"sampler": sampler, "seed": seed}, device=device)
    samples, data, extra = result.parts["image" if result.has_parts else "x"], job["measurement"]["file"], {}
    if data.shape == truth.shape:
        extra["data_psnr"] = compute_image_psnr(data, truth)
    if "width" in result.parts:
        low, high = np.quantile(result.parts["width"], [0.05, 0.95], method="weibull")
        extra["width_error"] = (result.parts["width"].mean() - job["truth"]["width"]) / result.parts[
            "width"
        ].std()
        extra["width_covered"] = bool(low <= job["truth"]["width"] <= high)
    if name == "phase-retrieval":
        samples = np.stack([align_image(sample, truth) for sample in samples])
        runs = (run_hybrid_input_output(data, len(truth), rng) for _ in range(20))
        extra["hio_psnr"] = max(compute_image_psnr(align_image(image, truth), truth) for image in runs)
    scores = compute_metrics({"x": samples}, {"x": truth}, {"x": 1.0})
    return {
        "queries": result.queries,
        "psnr": scores["psnr"],
        "spread_over_error": scores["spread_over_error"],
        "chi2": result.chi2,
        "verdict": result.verdict,
        "seconds": result.seconds,
    } | extra


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    sampler = {"samples": 2, "steps": 10, "max_queries": 400} if args.quick else {}
    sampler |= {key: parse_yaml(text, key) for key, text in (pair.split("=") for pair in args.set)}
    seeds = 1 if args.quick else args.seeds
    for name in args.only or (QUICK if args.quick else CASES):
        table = ResultTable(
            args.out, "_".join(["images", name, "slices" if args.data else "draws", *args.set])
        )
        for seed in range(seeds):
            truth = get_true_image(args.data, 16 if args.quick else CASES[name][1], seed, seeds, args.device)
            table.add(case=name, seed=seed, **measure_case(name, truth, seed, args.device, sampler))


if __name__ == "__main__":
    main()
