"""MRI of the test subjects through an opaque function: 4x radial lines, noise 0.01, 8 samples.

python benchmarks/mri.py DATA_DIRECTORY --side 64 --slices 12
python benchmarks/mri.py DATA_DIRECTORY --set estimator=page max_queries=2400000

`--set` takes keys of the `sampler` section.
"""

import numpy as np
from brain_slices import load_slices, make_mri_case
from common import ResultTable, build_parser, collect_metrics

import zoapmc
from zoapmc.formats.yamlfile import parse_yaml


def measure_slices(data, side, count, device, **sampler):
    """Return the metrics averaged over `count` slices."""
    rows = []
    for seed, truth in enumerate(load_slices(data, side, count)):
        job, zero_filled = make_mri_case(truth, seed)
        job["simulator"]["tensors"] = device != "cpu"
        result = zoapmc.run(job | {"sampler": sampler}, device=device)
        rows.append(
            collect_metrics(result)
            | {"zero_filled": zero_filled, "gain": result.metrics["psnr"] - zero_filled}
        )
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def main():
    parser = build_parser(__doc__, "data")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--slices", type=int, default=12)
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    sampler = {key: parse_yaml(text, key) for key, text in (pair.split("=") for pair in args.set)}
    row = measure_slices(args.data, args.side, 1 if args.quick else args.slices, args.device, **sampler)
    ResultTable(args.out, "_".join(["mri", str(args.side), *args.set])).add(side=args.side, **sampler, **row)


if __name__ == "__main__":
    main()
