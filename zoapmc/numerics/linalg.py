"""Linear algebra on batches of rows: products with dense or sparse matrices, and conjugate gradients."""

import warnings
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor


class Matrix:
    """A dense or sparse matrix M. Products keep the dtype of their argument."""

    def __init__(self, values: Tensor) -> None:
        self.values = values.coalesce() if values.is_sparse else values

    @classmethod
    def from_sparse(cls, index: Tensor, entries: Tensor, shape: tuple[int, int]) -> "Matrix":
        with torch.sparse.check_sparse_tensor_invariants():  # torch 2.11 warns despite check_invariants=True
            return cls(torch.sparse_coo_tensor(index, entries, shape, device=entries.device))

    def multiply(self, rows: Tensor) -> Tensor:
        """rows · M."""
        cast = rows.to(self.values.dtype)
        return ((self._compressed[1] @ cast.T).T if self.values.is_sparse else cast @ self.values).to(
            rows.dtype
        )

    def multiply_transposed(self, rows: Tensor) -> Tensor:
        """rows · Mᵀ."""
        cast = rows.to(self.values.dtype)
        return ((self._compressed[0] @ cast.T).T if self.values.is_sparse else cast @ self.values.T).to(
            rows.dtype
        )

    @cached_property
    def _compressed(self) -> tuple[Tensor, Tensor]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return self.values.to_sparse_csr(), self.values.t().coalesce().to_sparse_csr()


def solve_cg(
    product: Callable[[Tensor], Tensor],
    rhs: Tensor,
    tolerance: float,
    max_iterations: int,
    diagonal: Tensor | float = 1.0,
) -> Tensor:
    """Solve product(x) = `rhs` for each row by conjugate gradients, in up to `max_iterations` iterations.

    `diagonal` is the preconditioner. It stops once the RMS of every residual is below `tolerance`.
    """
    x, residual = torch.zeros_like(rhs), rhs
    direction = residual / diagonal
    inner_product = (residual * direction).sum(1, keepdim=True)
    for iteration in range(max_iterations):
        image = product(direction)
        length = inner_product / (direction * image).sum(1, keepdim=True).clamp(min=1e-30)
        x, residual = x + length * direction, residual - length * image
        is_test_due = not rhs.is_cuda or iteration % 8 == 7  # a test synchronises the GPU
        if is_test_due and float(residual.square().mean(1).max()) < tolerance**2:
            break
        preconditioned = residual / diagonal
        previous, inner_product = inner_product, (residual * preconditioned).sum(1, keepdim=True)
        direction = preconditioned + inner_product / previous.clamp(min=1e-30) * direction
    return x


def sum_by_index(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Sum `values` of (…, n) into `size` bins by `index`, in a deterministic order.

    In torch, `scatter_add` and `bincount` race on CUDA, and `index_put` races on a CPU.
    """
    sums = values.new_zeros(*values.shape[:-1], size)
    if not values.is_cuda:
        return sums.scatter_add_(-1, index.expand_as(values), values)
    sums.movedim(-1, 0).index_put_((index,), values.movedim(-1, 0), accumulate=True)
    return sums


def draw_normal(like: Tensor, rng: torch.Generator) -> Tensor:
    """Return standard normal noise like `like`. It is drawn in float32, which is several times quicker."""
    return torch.randn(like.shape, generator=rng, device=like.device).to(like.dtype)


def draw_uniform(like: Tensor, rng: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=rng, dtype=like.dtype, device=like.device)


def resample(log_weights: Tensor, rng: torch.Generator, count: int | None = None) -> Tensor:
    """Return `count` ancestor indices by systematic resampling, in random order."""
    count, device = count or len(log_weights), log_weights.device
    quantiles = (
        torch.arange(count, device=device) + torch.rand((), generator=rng, device=device).double()
    ) / count
    # A cumulative sum on CUDA rounds differently from run to run.
    cdf = log_weights.double().softmax(0).cpu().cumsum(0).to(device)
    indices = torch.searchsorted(cdf, quantiles).clamp(max=len(log_weights) - 1)
    return indices[torch.randperm(count, generator=rng, device=device)]


def compute_relative_ess(log_weights: Tensor) -> float:
    """Return the effective sample size as a fraction of the sample count."""
    return 1 / float(log_weights.softmax(0).square().sum()) / len(log_weights)


def normalize_peak(directions: Tensor) -> Tensor:
    """Scale each row so that its largest magnitude is 1."""
    return directions / directions.abs().amax(-1, keepdim=True).clamp(min=1e-300)


def compute_rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
