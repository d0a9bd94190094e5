"""M87 from each of the EHT's files, then a disc and a double on the same coverage.

python benchmarks/m87.py DATA_DIRECTORY

Each output directory, with its report, is kept under --out.
"""

import numpy as np
from common import ResultTable, build_parser, collect_metrics, make_blackhole_job, write_observation
from scipy.ndimage import gaussian_filter
from skimage.feature import peak_local_max

import zoapmc


def make_test_sources():
    """Return a disc of 70 µas, and two Gaussians of 20 µas that lie 45 µas apart."""
    north, east = (31.5 - np.mgrid[:64, :64]) * 2
    z = east + 1j * north
    double = sum(
        fraction * 16 ** -(np.abs(z - center) ** 2 / 400)
        for fraction, center in ((0.55, 18 + 10j), (0.45, -21 - 12j))
    )
    images = {"disc": gaussian_filter(1.0 * (np.abs(z) < 35), 2), "double": double}
    return {name: 0.6 * image / image.sum() for name, image in images.items()}


def main():
    args = build_parser(__doc__, "data").parse_args()
    table = ResultTable(args.out, "m87")
    files = sorted((args.data / "eht").glob("SR1_M87_*.uvfits"))
    jobs = {file.name[13:19]: make_blackhole_job(file) for file in files[: 1 if args.quick else None]}
    for seed, (name, image) in enumerate(make_test_sources().items()):
        jobs[name] = make_blackhole_job(write_observation(image, files[-1], args.out, seed), image)
    for name, job in jobs.items():
        sampler = {"samples": 2, "steps": 12, "max_queries": 400} if args.quick else {}
        result = zoapmc.run(
            job | {"sampler": sampler}, args.out / f"m87_{name}", device=args.device, overwrite=True
        )
        row = collect_metrics(result)
        if name == "double":
            peaks = peak_local_max(gaussian_filter(result.mean, 1.5), min_distance=5, threshold_rel=0.2)
            row |= {"peaks": len(peaks), "gap_uas": 2 * np.linalg.norm(peaks[0] - peaks[-1])}
        table.add(source=name, is_ring="ring_diameter_uas" in row, **row)


if __name__ == "__main__":
    main()
