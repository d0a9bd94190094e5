"""Error against denoiser evaluations on a one-dimensional mixture, for FORS and its two baselines.

python -m benchmarks.fors_error [PLOT.png] [--quick]

Errors this small are beyond Monte Carlo, so each sampler's density is carried from level to level by
quadrature. The real sampler is run for its cost, and to check the quadrature where the error is large.
"""

import argparse
from itertools import pairwise

import numpy as np
import torch
from numpy.polynomial.hermite_e import hermegauss
from numpy.polynomial.legendre import leggauss
from scipy.stats import kstest, norm

from zoapmc.prior.joint import JointPrior
from zoapmc.samplers.fors.core import PATHS, BernoulliFactory
from zoapmc.samplers.fors.diffusion import Diffusion, ReverseDiffusionSteps
from zoapmc_priors.gaussian_mixture import GaussianMixture

WEIGHTS = np.array([0.3, 0.7])
MEANS = np.array([-1.5, 1.0])
STDS = np.array([0.3, 0.5])
INITIAL_SIGMA = 10.0
TERMINAL_SIGMA = 0.05
BUDGETS = (50, 100, 200, 400, 800)
KERNEL_HALF_WIDTH = 6
"""The half-width of a step's kernel, in standard deviations."""


class Mixture:
    """A mixture in latent units. Every sampler runs from exactly `initial_sigma` to `terminal_sigma`."""

    def __init__(self):
        arrays = (WEIGHTS, MEANS[:, None], STDS[:, None, None] ** 2)
        prior = GaussianMixture(*map(torch.tensor, arrays), (1,))
        scale = float(prior.scale)
        self.means, self.stds = (MEANS - float(prior.offset)) / scale, STDS / scale
        self.initial_sigma, self.terminal_sigma, self.rng = (
            INITIAL_SIGMA / scale,
            TERMINAL_SIGMA / scale,
            torch.Generator().manual_seed(0),
        )
        self.diffusion = Diffusion(JointPrior([prior]), BernoulliFactory(), self.terminal_sigma)
        self.schedule = self.diffusion.build_schedule(self.rng)

    def get_sigmas(self, steps):
        return self.schedule.get_sigmas(self.schedule.interpolate_step_count(self.initial_sigma), 0, steps)

    def compute_density(self, x, sigma):
        return norm.pdf(x[:, None], self.means, np.hypot(self.stds, sigma)) @ WEIGHTS

    def compute_score(self, x, sigma):
        x = torch.tensor(x)[:, None]
        return self.diffusion.compute_score(x, torch.full_like(x, sigma))[:, 0].numpy()

    def make_grid(self, sigma, spacing):
        margin = KERNEL_HALF_WIDTH * np.hypot(self.stds, sigma)
        return np.arange((self.means - margin).min(), (self.means + margin).max(), spacing)

    def compute_initial_mass(self, spacing):
        x = self.make_grid(self.initial_sigma, spacing)
        return x, self.compute_density(x, self.initial_sigma) * spacing

    def compute_total_variation(self, x, mass):
        return np.abs(mass - self.compute_density(x, self.terminal_sigma) * (x[1] - x[0])).sum() / 2

    def run(self, sigmas, count):
        """Run the actual sampler. Return its samples, its evaluations per sample and its clip rate."""
        rng = np.random.default_rng(0)
        mode = rng.choice(2, count, p=WEIGHTS)
        x = torch.tensor(rng.normal(self.means[mode], np.hypot(self.stds[mode], self.initial_sigma)))
        self.diffusion.prior.evaluations = 0
        x, clip_statistics = self.diffusion.run_reverse_diffusion(x[:, None], sigmas, self.rng)
        return x[:, 0].numpy(), self.diffusion.prior.evaluations / count, clip_statistics.clip_rate


def find_kernel_nodes(grid, means, std):
    """Return the `make_grid` indices within each mean's kernel, and their offsets in units of `std`."""
    spacing = grid[1] - grid[0]
    half = min(int(KERNEL_HALF_WIDTH * std / spacing) + 1, (len(grid) - 1) // 2)
    middle = np.rint((means - grid[0]) / spacing).astype(int).clip(half, len(grid) - 1 - half)
    nodes = middle[:, None] + np.arange(-half, half + 1)
    return nodes, (grid[nodes] - means[:, None]) / std


def normalize_kernel(log_kernel):
    return torch.tensor(log_kernel).softmax(1).numpy()


def compute_fors_distribution(mixture, sigmas):
    """Return the grid and its masses. A step accepts x with probability proportional to exp E[clip W | x]."""
    factory, sequence = mixture.diffusion.factory, ReverseDiffusionSteps(mixture.diffusion, sigmas)
    etas, curvatures = (
        values[:, 0].numpy() for values in sequence.get_proposal_variances(torch.arange(sequence.steps))
    )
    stds = (1 / etas + curvatures) ** -0.5
    spacings = 0.8 * np.minimum.reduce([np.r_[stds, 0.05], np.r_[np.inf, stds]])
    spacings = np.minimum(spacings, 0.3 * np.hypot(STDS.min(), sigmas))
    (along, along_weights), (starts, start_weights) = leggauss(6), hermegauss(16)
    weights = np.outer(along_weights / 2, start_weights / start_weights.sum()).ravel()
    along, starts = (torch.tensor(a.ravel()) for a in np.meshgrid((along + 1) / 2, starts, indexing="ij"))
    x, mass = mixture.compute_initial_mass(spacings[0])
    for step, (high, low) in enumerate(pairwise(sigmas)):
        grid, std = mixture.make_grid(low, spacings[step + 1]), stds[step]
        means, pull = sequence.compute_proposal_mean(x, mixture.compute_score(x, high), etas[step])
        nodes, ends = find_kernel_nodes(grid, means, std)
        path = PATHS[factory.path](torch.tensor(ends)[..., None], starts, along)
        offset, velocity = (std * values.numpy() for values in path)
        table = np.linspace(2 * grid[0], 2 * grid[-1], 20_001)
        score = np.interp(means[:, None, None] + offset, table, mixture.compute_score(table, low))
        estimate = velocity * (score - pull[:, None, None] + curvatures[step] * offset)
        kernel = normalize_kernel(estimate.clip(-factory.bound, factory.bound) @ weights - ends**2 / 2)
        x, mass = grid, np.bincount(nodes.ravel(), (mass[:, None] * kernel).ravel(), len(grid))
    return x, mass


def compute_fors_error(mixture, sigmas):
    return mixture.compute_total_variation(*compute_fors_distribution(mixture, sigmas))


def compute_baseline_error(mixture, steps, extrapolation):
    """Return the error of the annealing update, tracking the mass of each (node, previous node) pair."""
    sigmas = np.geomspace(mixture.initial_sigma, mixture.terminal_sigma, steps + 1)
    variance_ratio = (sigmas[1] / sigmas[0]) ** 2
    stds = sigmas * np.sqrt(1 - variance_ratio)
    x, mass = mixture.compute_initial_mass(stds[0])
    node, previous = np.arange(len(x)), None
    for sigma, lower, std in zip(sigmas, sigmas[1:], stds[1:], strict=False):
        grid, denoised = mixture.make_grid(lower, std), x + sigma**2 * mixture.compute_score(x, sigma)
        target = (
            denoised[node]
            if previous is None
            else denoised[node] + extrapolation * (denoised[node] - previous)
        )
        nodes, _ = find_kernel_nodes(grid, denoised + variance_ratio * (x - denoised), std)
        offsets = (grid[nodes[node]] - (target + variance_ratio * (x[node] - target))[:, None]) / std
        pairs = torch.zeros(nodes.shape, dtype=torch.float64)
        pairs.index_add_(
            0, torch.tensor(node), torch.tensor(mass[:, None] * normalize_kernel(-(offsets**2) / 2))
        )
        x, node, previous, mass = grid, nodes.ravel(), denoised.repeat(nodes.shape[1]), pairs.numpy().ravel()
        if not extrapolation:
            node, previous, mass = np.arange(len(x)), None, np.bincount(node, mass, len(x))
    return mixture.compute_total_variation(x, np.bincount(node, mass, len(x)))


def check_quadrature(mixture):
    sigmas = mixture.get_sigmas(4)
    (x, mass), (samples, _, _) = compute_fors_distribution(mixture, sigmas), mixture.run(sigmas, 100_000)
    edges = x + (x[1] - x[0]) / 2
    for name, distribution in (
        ("quadrature", mass),
        ("truth", mixture.compute_density(x, mixture.terminal_sigma) * (x[1] - x[0])),
    ):
        distance = kstest(
            samples, lambda at, distribution=distribution: np.interp(at, edges, distribution.cumsum())
        ).statistic
        print(f"100,000 draws in 4 steps: Kolmogorov distance {distance:.4f} from the {name}")


def plot_errors(budgets, errors, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    for (name, values), marker in zip(errors.items(), "os^", strict=True):
        axes.loglog(budgets, values, marker=marker, label=name)
    axes.set(xlabel="denoiser evaluations for each sample", ylabel="total variation")
    axes.set_xticks(budgets, map(str, budgets))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", nargs="?")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    budgets = BUDGETS[: 1 if args.quick else None]
    mixture, errors = Mixture(), {"FORS": [], "DDPM": [], "multistep": []}
    check_quadrature(mixture)
    for budget in budgets:
        sigmas = mixture.get_sigmas(int(budget / BernoulliFactory().cost) - budget // 200)
        _, cost, clip_rate = mixture.run(sigmas, 2000)
        errors["FORS"].append(compute_fors_error(mixture, sigmas))
        errors["DDPM"].append(compute_baseline_error(mixture, budget, 0.0))
        errors["multistep"].append(compute_baseline_error(mixture, budget, 0.5))
        summary = ", ".join(f"{name} {values[-1]:.1e}" for name, values in errors.items())
        print(f"{budget}: {summary}; FORS took {cost:.0f} and clipped {clip_rate:.1e}", flush=True)
    if args.plot:
        plot_errors(budgets, errors, args.plot)
