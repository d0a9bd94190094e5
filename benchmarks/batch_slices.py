"""Queries per job in a batch of 20 brain slices through one linear simulator.

    python benchmarks/batch_slices.py SLICES.h5 [--quick]

The simulator is an opaque Python function: scikit-image's `radon` at 64², with 30 views.
The slices are spread over the file's test subjects.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
import yaml
from skimage.transform import downscale_local_mean, radon

from zoapmc.jobs.batch_file import load_batch
from zoapmc.runs.batch import BatchRun

NOISE_STD = 0.1


def compute_sinogram(image):
    return radon(image, np.linspace(0, 180, 30, endpoint=False), circle=False, preserve_range=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slices", type=Path)
    parser.add_argument("--quick", action="store_true", help="3 slices at 32²")
    arguments = parser.parse_args()
    count, side = (3, 32) if arguments.quick else (20, 64)
    with h5py.File(arguments.slices) as file:
        test_indices = np.flatnonzero(file["is_test"][()])
        images = (
            file["images"][test_indices[np.linspace(0, len(test_indices) - 1, count + 2).astype(int)[1:-1]]]
            / 255
        )
    defaults = {
        "unknown": {"shape": [side, side], "range": [0, 1]},
        "simulator": {"type": "python", "function": f"{Path(__file__).resolve()}:compute_sinogram"},
        "measurement": {"file": "slice*.npy", "noise_std": NOISE_STD},
        "prior": {"type": "diffusers", "model": "brain"},
        "sampler": {"samples": 8},
        "truth": "truth{match}.npy",
    }
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index, image in enumerate(downscale_local_mean(images, (1, 256 // side, 256 // side))):
            np.save(directory / f"truth{index}.npy", image)
            np.save(directory / f"slice{index}.npy", rng.normal(compute_sinogram(image), NOISE_STD))
        (directory / "batch.yaml").write_text(yaml.safe_dump({"defaults": defaults}))
        queries = []
        for row in BatchRun(load_batch(directory / "batch.yaml"), directory / "out").run():
            assert row["status"] == "done", row
            print("{job}: {queries} queries, chi2 {chi2:.2f}, PSNR {psnr:.1f} dB".format(**row), flush=True)
            queries.append(row["queries"])
    print(f"first job: {queries[0]:,} queries; each later job: {min(queries[1:])} to {max(queries[1:])}")


if __name__ == "__main__":
    main()
