"""How far zoapmc's samples are from posteriors that are known, and whether its verdict says so.

python benchmarks/known_posteriors.py [--only NAME ...] [--seeds N] [--budget FACTOR] [--peers] [--denoiser]

The distance is Wasserstein-1, in the reference's deviations. `typical` is its mean over the coordinates, and
`worst` its largest over those, the reference's principal axes and the misfit. A run is right with at least
200 samples, typical at most 0.2 and worst at most 0.5. `exact` scores 256 of the reference's own samples.
References are computed on first use, which takes minutes for some, and kept under --out.
"""

import hashlib
import importlib.util
import inspect
import tempfile
import time
from functools import partial
from pathlib import Path

import known_problems
import numpy as np
import references
from common import ResultTable, build_parser
from known_peers import select_peers
from known_problems import PROBLEMS

import zoapmc
from zoapmc.inference import table as method_table
from zoapmc.inference.methods.guided_diffusion import GUIDED_DIFFUSION
from zoapmc.inference.methods.linear_diffusion import LINEAR_DIFFUSION
from zoapmc.prior.joint import JointPrior

SAMPLE_COUNT = 256
MIN_SAMPLES = 200
MAX_MEAN_DISTANCE = 0.2
MAX_DISTANCE = 0.5
QUICK = ["clipped-small", "half-seen"]


def load_reference(name, known, directory):
    """Return the reference samples, cached by a hash of the source of the problems and reference samplers."""
    source = inspect.getsource(known_problems) + inspect.getsource(references)
    path = directory / "references" / f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:8]}.npy"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        np.save(temporary := path.with_suffix(".part.npy"), rng.permutation(known.reference(rng)))
        temporary.replace(path)
    return np.load(path)


def compute_wasserstein_distances(samples, reference):
    """Return the Wasserstein-1 distance of each column, in standard deviations of `reference`."""
    matched = np.quantile(reference, (np.arange(len(samples)) + 0.5) / len(samples), axis=0)
    return np.abs(np.sort(samples, axis=0) - matched).mean(0) / reference.std(0)


def score_samples(known, samples, reference):
    # A sample's variance is biased upwards along its own principal axes, so one half gives the axes and the
    # other is compared.
    compared, other = np.array_split(reference, 2)
    axes = np.linalg.eigh(np.cov(other.T))[1]
    marginal_distances = compute_wasserstein_distances(samples, reference)
    other_distances = (
        compute_wasserstein_distances(samples @ axes, compared @ axes),
        compute_wasserstein_distances(known.compute_misfit(samples), known.compute_misfit(reference)),
    )
    typical, worst = marginal_distances.mean(), np.max(np.hstack([marginal_distances, *other_distances]))
    is_right = bool(len(samples) >= MIN_SAMPLES and typical <= MAX_MEAN_DISTANCE and worst <= MAX_DISTANCE)
    return {"right": is_right, "typical": typical, "worst": worst}


def solve(known, forward, seed, *, factor, device):
    sampler = {"samples": SAMPLE_COUNT, "max_queries": int(factor * known.budget)} if factor else {}
    with tempfile.TemporaryDirectory() as directory:
        result = zoapmc.run(
            known.make_job(Path(directory), forward) | {"sampler": sampler, "seed": seed}, device=device
        )
    return result.samples.reshape(len(result.samples), -1), result.verdict


def run_trial(method, known, reference, seed):
    """Run `method` and return its scores. Queries are counted here, outside the method."""
    queries, started = [], time.perf_counter()

    def counted_forward(x):
        queries.append(len(x))
        return known.forward(x)

    try:
        samples, verdict = method(known, counted_forward, seed)
    except Exception as error:  # a method's failure is recorded as its result
        return {"right": False, "queries": sum(queries), "verdict": "error", "error": repr(error)}
    seconds = time.perf_counter() - started
    return score_samples(known, samples, reference) | {
        "queries": sum(queries),
        "seconds": seconds,
        "verdict": verdict,
    }


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, metavar="NAME", help=", ".join(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=1, help="how many, from 0")
    parser.add_argument("--budget", type=float, default=1.0, help="a factor on each budget; 0 for defaults")
    parser.add_argument("--peers", action="store_true", help="also ES-MDA, nautilus and PyVBMC")
    parser.add_argument("--denoiser", action="store_true", help="hide the priors' densities from the sampler")
    args = parser.parse_args()
    if args.denoiser:
        JointPrior.has_density = False
        method_table.SAMPLING_METHODS = (LINEAR_DIFFUSION, GUIDED_DIFFUSION)
    table = ResultTable(
        args.out, f"known-posteriors-{args.budget:g}" + "-peers" * args.peers + "-denoiser" * args.denoiser
    )
    for name in args.only or (QUICK if args.quick else PROBLEMS):
        known = PROBLEMS[name]()
        try:
            reference = load_reference(name, known, args.out)
        except references.ConvergenceError as error:
            print(f"{name} is skipped: {error}")
            continue
        table.add(
            problem=name,
            method="exact",
            **score_samples(known, reference[:SAMPLE_COUNT], reference[SAMPLE_COUNT:]),
        )
        methods = {"zoapmc": partial(solve, factor=args.budget, device=args.device)}
        for label, (peer, package, keywords) in select_peers(known).items() if args.peers else ():
            if importlib.util.find_spec(package):
                methods[label] = partial(peer, **keywords)
            else:
                print(f"{label} is skipped: benchmarks/known_peers.py says how to install it")
        for label, method in methods.items():
            for seed in range(args.seeds):
                table.add(problem=name, method=label, seed=seed, **run_trial(method, known, reference, seed))
    zoapmc_rows = [row for row in table.rows if row["method"] == "zoapmc"]
    right, wrong = ([row["verdict"] for row in zoapmc_rows if row["right"] == side] for side in (True, False))
    print(f"Right: {len(right)} of {len(zoapmc_rows)}, of which {right.count('verified')} verified.")
    print(f"Wrong but verified: {wrong.count('verified')}.")


if __name__ == "__main__":
    main()
