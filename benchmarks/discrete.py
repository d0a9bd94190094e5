"""The discrete samplers' figures: python benchmarks/discrete.py PART [SEED | mnist.h5] [--quick]

PART is a row of TABLE, or own-ising, glass, ablation, bridge, facies or mnist; or `all` but mnist.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mnist_vq import read_mnist, train_classifier
from scipy.special import logsumexp
from torch import nn

from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.job import load_job, parse_job
from zoapmc.runs.loop import run_job

TABLE = {
    "ising-0.6": ({"type": "ising", "beta": 0.6}, [16, 16], 2),
    "ising-1.2": ({"type": "ising", "beta": 1.2}, [16, 16], 2),
    "potts": ({"type": "potts", "beta": 1.2}, [16, 16], 3),
    "gmm40": ({"type": "gmm40"}, [32], 2),
    "manywell": ({"type": "manywell"}, [80], 2),
}
QUICK = {"updates": 8, "batch": 16, "chains": 16, "samples": 64} if "--quick" in sys.argv else {}


def run_timed(name, job):
    """Run `job`, and print its metrics and the time of the whole run, scoring included."""
    job = job.model_copy(update={"sampler": job.sampler.model_copy(update=QUICK)})
    cpu, wall = time.process_time(), time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        result = run_job(job, Path(directory) if job.simulator and job.simulator.type == "command" else None)
    cpu, wall = time.process_time() - cpu, time.monotonic() - wall
    metrics = result.metrics | ({"chi2": result.chi2} if result.chi2 else {})
    text = ", ".join(f"{key} {value:.3f}" for key, value in metrics.items())
    print(
        f"{name}: {cpu:.0f} s CPU, {wall:.0f} s wall, {result.queries:,} queries; {text}",
        *result.warnings,
        flush=True,
    )
    return result


def make_target_job(target, shape, categories, seed, **sampler):
    job = {
        "target": target,
        "unknown": {"shape": shape, "categories": categories},
        "sampler": sampler,
        "seed": seed,
    }
    return parse_job(job, Path.cwd())


def run_table_row(name, seed=0):
    """Run the target `name` with uncorrected samples from the network, as in the paper."""
    run_timed(name, make_target_job(*TABLE[name], int(seed), samples=16_384, correct=False))


def own_ising(seed=0):
    def log_density(x):
        spins = 2 * x - 1
        return 0.6 * (spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))).sum((1, 2))

    target = {"type": "python", "function": log_density, "batched": True}
    samples = run_timed("own-ising", make_target_job(target, [16, 16], 2, int(seed))).samples
    print(f"  {np.mean(samples.mean((1, 2)) > 0.5):.1%} of the samples are in one mode")


def ablation(seed=0):
    generic = {"network": "masked", "loss": "trajectory-balance", "reveal": 4, "updates": 3000, "warmup": 0}
    for name, settings in {
        "on-policy": {"buffer": False, "mcmc": "none"},
        "buffer": {"mcmc": "none"},
        "buffer and MCMC": {},
    }.items():
        run_timed(
            name,
            make_target_job(*TABLE["gmm40"], int(seed), samples=4096, correct=False, **generic, **settings),
        )


def glass(seed=0):
    """Compare with exact enumeration. Triples of spins make a log-density that is not pairwise."""
    rng = np.random.default_rng(int(seed))
    couplings, fields = np.triu(rng.normal(0, 0.5, (20, 20)), 1), rng.normal(0, 0.5, 20)
    triples = rng.normal(0, 0.5, 18)

    def pairwise(x):
        spins = 2.0 * x - 1
        return ((spins @ couplings) * spins).sum(1) + spins @ fields

    def with_triples(x):
        spins = 2.0 * x - 1
        return pairwise(x) + (spins[:, 2:] * spins[:, 1:-1] * spins[:, :-2]) @ triples

    states = (np.arange(1 << 20)[:, None] >> np.arange(20) & 1).astype(np.int8)
    for function, budget in (
        (pairwise, None),
        (with_triples, None),
        (with_triples, 20_000),
        (with_triples, 5000),
    ):
        target = {"type": "python", "function": function, "batched": True}
        result = run_timed(function.__name__, make_target_job(target, [20], 2, int(seed), max_queries=budget))
        values = function(states)
        log_z = logsumexp(values)
        error = np.abs(result.mean - np.exp(values - log_z) @ states).max()
        print(f"  worst marginal error {error:.3f}, log Z error {result.metrics['log_z'] - log_z:.3f}")


def bridge(seed=0):
    for name, settings in {"off-policy": [], "on-policy": ["sampler.mcmc=none"]}.items():
        run_timed(name, load_job("example:bridge", [f"seed={seed}", *settings]))


def facies(seed=0):
    result = run_timed("facies", load_job("example:facies", [f"seed={seed}"]))
    expected = np.maximum(result.mean, 1 - result.mean).mean()
    data, truth = (
        np.loadtxt(get_example_directory("facies") / name) for name in ("impedance.txt", "truth.txt")
    )
    print(f"  expected accuracy {expected:.3f}; of a threshold {np.mean((data < 6.25) == truth):.3f}")


def mnist(data):
    """Score the samples with a convolutional classifier trained here. The example's likelihood is an MLP."""
    torch.manual_seed(1)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()]
    classifier = train_classifier(
        nn.Sequential(*layers, nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10)),
        *read_mnist(data),
        20 if QUICK else 1500,
    )
    for name, digits in {"odd": [1, 3, 5, 7, 9], "even": [0, 2, 4, 6, 8], "seven": [7]}.items():
        images = run_timed(
            name, load_job("example:mnist", [f"simulator.function=classifier.py:{name}"])
        ).samples
        labels = classifier(torch.from_numpy(images).float()[:, None]).argmax(1).numpy()
        fractions = np.bincount(labels, minlength=10)[digits] / len(labels)
        distinct = len(np.unique(images.round(2), axis=0))
        print(
            f"  {fractions.sum():.1%} right, shares {fractions.round(2)}, "
            f"{distinct} of {len(images)} distinct"
        )


if __name__ == "__main__":
    part, *rest = (word for word in sys.argv[1:] if word != "--quick")
    parts = {name: partial(run_table_row, name) for name in TABLE}
    parts |= {f.__name__.replace("_", "-"): f for f in (own_ising, glass, ablation, bridge, facies, mnist)}
    for name in list(parts)[:-1] if part == "all" else [part]:
        parts[name](*rest)
