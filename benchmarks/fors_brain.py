"""Samples of the `brain` prior by FORS: their cost, their clip rate and a picture.

python -m benchmarks.fors_brain OUTPUT_DIRECTORY [SAMPLES] [--quick]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import zoapmc

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("samples", type=int, nargs="?", default=2)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    output_directory, count = args.output_directory, 1 if args.quick else args.samples
    job = {
        "unknown": {"shape": [16, 16] if args.quick else [64, 64]},
        "prior": {"type": "diffusers", "model": "brain"},
        "sampler": {"type": "fors", "samples": count} | ({"steps": 20} if args.quick else {}),
    }
    result = zoapmc.run(job, output_directory, resume=output_directory.exists())
    (samples,) = result.parts.values()
    print(f"{result.prior_evaluations / count:,.0f} evaluations a sample, {result.diagnostics}")
    mosaic = np.hstack(samples).repeat(3, 0).repeat(3, 1)
    plt.imsave(output_directory / "fors-brain.png", mosaic, vmin=0, vmax=1, cmap="gray")
