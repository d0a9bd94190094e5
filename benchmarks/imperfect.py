"""Simulators that fail, round, quantise or add noise, each beside the clean one."""

import zlib

import numpy as np
from brain_slices import load_slices, make_mri_case
from common import ResultTable, build_parser, collect_metrics
from scipy.ndimage import gaussian_filter

import zoapmc


def round_to_six_digits(values):
    if np.iscomplexobj(values):
        return round_to_six_digits(values.real) + 1j * round_to_six_digits(values.imag)
    unit = 10.0 ** (np.floor(np.log10(np.abs(values) + 1e-300)) - 5)
    return np.round(values / unit) * unit


def make_flaky(forward):
    """Wrap `forward` so that one input in ten always fails, and other outputs are rounded to six digits."""
    return lambda x: np.nan if zlib.crc32(x.tobytes()) % 10 == 0 else round_to_six_digits(forward(x))


def make_quantized(forward, low, high):
    """Return `forward` quantised to 256 levels, including zero, in [`low`, `high`], and the error's std."""
    step = (high - low) / 255

    def quantize(values):
        return step * np.round(np.clip(values, low, high) / step)

    def simulator(x):
        y = forward(x)
        return quantize(y.real) + 1j * quantize(y.imag) if np.iscomplexobj(y) else quantize(y)

    return simulator, step / 12**0.5


def make_smooth_field_case(seed):
    """Return a nonlinear case on a 24² Gaussian field: blurred exponentials at a quarter of the pixels."""
    prior = {"type": "gaussian-field", "mean": 0, "std": 0.5, "correlation_length": 5}
    truth = zoapmc.run({"unknown": {"shape": [24, 24]}, "prior": prior, "seed": 1000 + seed}).samples[0]
    return lambda x: gaussian_filter(np.exp(x), 2, truncate=20)[::2, ::2], truth, prior


def main():
    args = build_parser(__doc__, "data").parse_args()
    table = ResultTable(args.out, "imperfect")
    settings = {"device": args.device} | (
        {"samples": 2, "steps": 10, "max_queries": 300} if args.quick else {}
    )
    for seed, image in enumerate(load_slices(args.data, *((16, 1) if args.quick else (64, 2)))):
        cases = {
            "field": make_smooth_field_case(seed),
            "mri": (make_mri_case(image, seed)[0]["simulator"]["function"], image, "brain"),
            "blur": (lambda x: gaussian_filter(x, 1), image, "brain"),
        }
        for name, (forward, truth, prior) in cases.items():
            clean = forward(truth)
            clip_level = 1.2 * np.abs(clean).max()
            quantized, quantization_std = make_quantized(
                forward, -clip_level * np.iscomplexobj(clean), clip_level
            )
            noise = np.random.default_rng(seed).normal(size=(*clean.shape, 2)) @ [1, 1j]
            noise = noise if np.iscomplexobj(clean) else noise.real
            for variant, simulator, data, std in (
                ("clean", forward, clean + 0.01 * noise, 0.01),
                ("failing, six digits", make_flaky(forward), clean + 0.01 * noise, 0.01),
                (
                    "smooth, with the quantiser's noise",
                    forward,
                    clean + quantization_std * noise,
                    quantization_std,
                ),
                ("smooth, on the quantised data", forward, quantized(truth), quantization_std),
                ("8 bits", quantized, quantized(truth), quantization_std),
            ):
                result = zoapmc.solve(
                    simulator, data, noise_std=std, shape=truth.shape, prior=prior, truth=truth, **settings
                )
                table.add(
                    simulator=name,
                    case=seed,
                    variant=variant,
                    failed=result.failed_queries,
                    **collect_metrics(result),
                )


if __name__ == "__main__":
    main()
