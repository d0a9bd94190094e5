"""The paper's variance-reduced zeroth-order gradient (Sahin, Sharif and Hashemi, arXiv 2605.30573).

One direction u ~ N(0, I) gives e(x, u) = u·(f(x + μu) − f(x))/μ. With probability p the estimate is the
mean of e over b directions. Otherwise it is the previous estimate, plus the mean of e(x, u) − e(x′, u) over
b′ directions, where x′ is the previous point. Each chain chooses separately, so they stay independent.
"""

import math
from dataclasses import dataclass

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from zoapmc.blackbox.problem import Problem
from zoapmc.formats.state import renamed_from, stored
from zoapmc.numerics.devices import compute_chunk_rows


class Directions:
    """`count` standard normal directions for each chain, from d + count random numbers.

    Direction j is a window, starting at j, into one normal vector, times one vector of random signs. Each is
    exactly N(0, I), and the signs decorrelate the derivatives along neighbouring windows. Drawing count × d
    numbers would take longer than a fast simulator does.
    """

    def __init__(self, like: Tensor, count: int, rng: torch.Generator) -> None:
        chains, self.size = like.shape
        self.count = count
        self.normals = like.new_empty(chains, self.size + count - 1).normal_(generator=rng)
        self.signs = like.new_empty(chains, 1, self.size).bernoulli_(0.5, generator=rng).mul_(2).sub_(1)

    def build_points(self, x: Tensor, step: float, chains: slice, directions: slice) -> Tensor:
        """Return x + step·u, of (chains, directions, d)."""
        windows = self.normals[chains].unfold(1, self.size, 1)[:, directions]
        return torch.addcmul(x[chains, None], self.signs[chains], windows, value=step)

    def average(self, derivatives: Tensor) -> Tensor:
        """Return the mean of derivative·u by FFT, for `derivatives` of (chains, count). NaN is ignored."""
        is_finite = derivatives.isfinite()
        weights = (derivatives.where(is_finite, 0) / is_finite.sum(1, keepdim=True).clamp(min=1)).to(
            self.normals.dtype
        )
        n = next_fast_len(self.normals.shape[1], real=True)
        product = torch.fft.rfft(self.normals, n) * torch.fft.rfft(weights, n).conj()
        return self.signs[:, 0] * torch.fft.irfft(product, n)[:, : self.size]  # type: ignore[no-any-return]


def measure_misfit_changes(
    problem: Problem, x: Tensor, base: Tensor, directions: Directions, step: float
) -> Tensor:
    """Return f(x + step·u) − f(x), of (chains, count), in chunks whose size is independent of the count."""
    rows = max(compute_chunk_rows(x.shape[1], x.device), 8 * problem.simulator.backend.workers)
    chains_per_chunk = max(1, rows // directions.count)
    changes = x.new_empty(len(x), directions.count)
    for chain in range(0, len(x), chains_per_chunk):
        chains = slice(chain, chain + chains_per_chunk)
        for first in range(0, directions.count, rows):
            span = slice(first, first + rows)
            points = directions.build_points(x, step, chains, span)
            bases = base[chains] if len(points) == 1 else base[chains].repeat_interleave(points.shape[1], 0)
            change = problem.likelihood.compute_misfit_difference(
                problem.simulator(points.flatten(0, 1)), bases
            )
            changes[chains, span] = change.view(points.shape[:2])
    return changes


@renamed_from("Estimate")
@stored
class GradientEstimate:
    """A gradient for each chain, with the points and the outputs that it belongs to."""

    gradient: Tensor
    point: Tensor
    output: Tensor


@dataclass(frozen=True)
class PageEstimator:
    problem: Problem
    p: float
    batch: int
    small_batch: int
    probe_size: float

    def __call__(
        self, x: Tensor, output: Tensor, previous: GradientEstimate | None, rng: torch.Generator
    ) -> GradientEstimate:
        """Return the next estimate at `x`, given its `output`, for up to `max_queries_per_chain` queries."""
        if previous is None or self.p == 1:
            return GradientEstimate(self._estimate_from_scratch(x, output, rng), x, output)
        is_reset = torch.rand(len(x), generator=rng, device=rng.device) < self.p
        gradient = previous.gradient.clone()
        if len(reset_rows := is_reset.nonzero()[:, 0]):
            gradient[reset_rows] = self._estimate_from_scratch(x[reset_rows], output[reset_rows], rng)
        if len(updated_rows := (~is_reset).nonzero()[:, 0]):
            directions = Directions(x[updated_rows], self.small_batch, rng)
            current = self._measure_derivatives(x[updated_rows], output[updated_rows], directions)
            before = self._measure_derivatives(
                previous.point[updated_rows], previous.output[updated_rows], directions
            )
            gradient[updated_rows] += directions.average(current - before)
        return GradientEstimate(gradient, x, output)

    def _estimate_from_scratch(self, x: Tensor, output: Tensor, rng: torch.Generator) -> Tensor:
        directions = Directions(x, self.batch, rng)
        return directions.average(self._measure_derivatives(x, output, directions))

    @property
    def max_queries_per_chain(self) -> int:
        return self.batch if self.p == 1 else max(self.batch, 2 * self.small_batch)

    def _measure_derivatives(self, x: Tensor, output: Tensor, directions: Directions) -> Tensor:
        return measure_misfit_changes(self.problem, x, output, directions, self.probe_size) / self.probe_size


def compute_true_gradient(problem: Problem, x: Tensor) -> Tensor:
    """Return the misfit's gradient by autograd, as a reference."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(
            problem.likelihood.compute_misfit(problem.simulator.evaluate_with_grad(x)).sum(), x
        )[0]


@renamed_from("Curvature", largest="max_eigenvalue", slope="squared_gradient_norm")
@stored
class Curvature:
    """Estimates of the misfit's Hessian H and gradient near the chains."""

    max_eigenvalue: float
    trace: float
    squared_gradient_norm: float
    probe_size: float


MIN_CURVATURE_QUERIES = 40
"""The minimum query count per point that `measure_curvature` needs."""


def measure_curvature(
    problem: Problem, x: Tensor, queries: int, scale: float, rng: torch.Generator
) -> Curvature:
    """Estimate the curvature by about `queries` queries at each row of `x`, with steps of length `scale`."""
    x = x.double()
    if problem.unknown.bounds:
        lower, upper = problem.unknown.bounds
        scale = min(scale, float((upper - lower).min()) / 16)
        margin = 8 * scale / math.sqrt(x.shape[1])
        x = x.clamp(lower + margin, upper - margin)
    base, step = problem.simulator(x), scale / math.sqrt(x.shape[1])

    def measure_second_derivatives(directions: Directions, size: float) -> Tensor:
        """Return uᵀHu."""
        return sum(measure_misfit_changes(problem, x, base, directions, s) for s in (size, -size)) / size**2  # type: ignore[return-value]

    def compute_upper_quartile(values: Tensor) -> float:
        return max(float(values.nan_to_num(math.nan, math.nan).nanquantile(0.75).nan_to_num(0)), 1e-12)

    directions = Directions(x, 3, rng)
    curvatures = measure_second_derivatives(directions, step)
    trace = compute_upper_quartile(curvatures.abs().nanmean(1))

    # Forward differences need μ²·tr H well below 1, unless rounding or noise in the output dominates.
    probe_size = min(0.1 / math.sqrt(trace), step)
    for _ in range(3):
        if (
            compute_upper_quartile(
                (measure_second_derivatives(directions, probe_size) - curvatures).abs().nanmean(1)
            )
            < 3 * trace
        ):
            break
        probe_size *= 4

    # Power iteration. Noise in v lowers vᵀHv and |Hv|² alike, so their ratio stays near the top eigenvalue.
    count = max(2, (queries - 25) // 6 - 1)
    v = torch.empty_like(x).normal_(generator=rng)
    for _ in range(3):
        v = torch.nn.functional.normalize(v, dim=1)
        directions, moved = Directions(x, count, rng), x + scale * v
        current, shifted = (
            measure_misfit_changes(problem, point, output, directions, step)
            for point, output in ((x, base), (moved, problem.simulator(moved)))
        )
        derivatives = (shifted - current) / (step * scale)
        product = directions.average(derivatives)
        rayleigh, v = (product * v).sum(1).abs(), product
    mean_square = derivatives.square().nanmean(1)
    max_eigenvalue = compute_upper_quartile(
        (mean_square / rayleigh.maximum(mean_square.sqrt() / 4)).maximum(mean_square.sqrt())
    )
    return Curvature(
        max_eigenvalue,
        max(trace, max_eigenvalue),
        compute_upper_quartile((current / step).square().nanmean(1)),
        probe_size,
    )
