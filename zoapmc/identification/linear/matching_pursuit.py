"""Greedy sparse recovery of many outputs from shared probes: orthogonal matching pursuit with pruning.

An output counts as solved only if it predicts the first HELD_OUT_COUNT probes, which the fit does not use.
"""

import math

import torch
from torch import Tensor

from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.operators.matrix import MatrixBlock

HELD_OUT_COUNT = 6
MAX_ITERATIONS = 40


class MatchingPursuit:
    """Fits `responses` of (probes, m) to the columns of `dictionary`, of (probes, d), within `tolerance`."""

    def __init__(self, dictionary: Tensor, responses: Tensor, tolerance: Tensor) -> None:
        self.atoms = torch.cat([dictionary.T, dictionary.new_zeros(1, len(dictionary))])
        self.normalized_dictionary = torch.nn.functional.normalize(dictionary[HELD_OUT_COUNT:], dim=0)
        self.responses, self.tolerance = responses, tolerance
        self.padding_index = dictionary.shape[1]
        self.max_support_size = int(0.8 * (len(dictionary) - HELD_OUT_COUNT))

    def solve_outputs(self, outputs: Tensor, support: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Grow and prune each output's `support`. Return batches of solved outputs, supports and values."""
        solved, support = [], support[:, : self.max_support_size]
        for _ in range(MAX_ITERATIONS):
            targets, tolerance, size = self.responses.T[outputs], self.tolerance[outputs], support.shape[1]
            values, residual = self._solve_least_squares(support, targets, HELD_OUT_COUNT)
            is_solved = residual[:, :HELD_OUT_COUNT].square().mean(1).sqrt() <= tolerance
            is_solved &= residual[:, HELD_OUT_COUNT:].square().mean(1).sqrt() <= tolerance / 2
            is_significant = (
                values.abs() > min(0.15, 1.5 / math.sqrt(len(self.responses))) * tolerance[:, None]
            )
            if bool(is_solved.any()):
                pruned = support.where(is_significant, self.padding_index)[is_solved]
                solved.append(
                    (outputs[is_solved], pruned, self._solve_least_squares(pruned, targets[is_solved], 0)[0])
                )
            if bool(is_solved.all()) or size >= self.max_support_size:
                break
            outputs, support, values, residual = (t[~is_solved] for t in (outputs, support, values, residual))
            next_size = min(size + max(2, size // 4), self.max_support_size)
            kept = values.abs().topk(size - size // 6, dim=1).indices
            correlation = (residual[:, HELD_OUT_COUNT:].float() @ self.normalized_dictionary).abs_()
            added = correlation.topk(next_size - kept.shape[1], dim=1, sorted=False).indices
            support = torch.cat([support.gather(1, kept), added], 1)
        return solved

    def _solve_least_squares(
        self, support: Tensor, targets: Tensor, first_probe: int
    ) -> tuple[Tensor, Tensor]:
        """Return values fitted to the probes from `first_probe` on, and the residual at every probe."""
        atoms = self.atoms[support].double()
        design = atoms[..., first_probe:]
        gram = design @ design.mT
        gram.diagonal(dim1=1, dim2=2).add_(1e-10)
        values = torch.cholesky_solve(
            design @ targets[:, first_probe:, None], torch.linalg.cholesky_ex(gram).L
        )
        return values[..., 0], targets - (values.mT @ atoms)[:, 0]


class SparseSolution:
    """Accumulates the entries of the solved outputs. Supports are padded with the index `input_size`."""

    def __init__(
        self, input_size: int, output_size: int, pattern: MatrixBlock | None, device: torch.device
    ) -> None:
        self.input_size = input_size
        self.is_solved = torch.zeros(output_size, dtype=torch.bool, device=device)
        self.entries: list[tuple[Tensor, Tensor, Tensor]] = []
        self.initial_support = torch.zeros(output_size, 0, dtype=torch.long, device=device)
        if pattern is not None and pattern.index is not None and pattern.index.numel():
            outputs, order = pattern.index[1].sort(stable=True)
            offsets = torch.arange(len(outputs), device=device) - torch.searchsorted(outputs, outputs)
            self.initial_support = outputs.new_full((output_size, int(offsets.max()) + 1), input_size)
            self.initial_support[outputs, offsets] = pattern.indices[pattern.index[0, order]]

    @property
    def unsolved_outputs(self) -> Tensor:
        return (~self.is_solved).nonzero()[:, 0]

    def solve_outputs(self, pursuit: MatchingPursuit, outputs: Tensor) -> float:
        """Run `pursuit` on `outputs`, and return the fraction of them that it solved."""
        row_size = max(self.input_size, len(pursuit.responses) ** 2 // 2)
        for chunk in outputs.split(max(8, 8 * compute_chunk_rows(row_size, outputs.device))):
            for solved, support, values in pursuit.solve_outputs(chunk, self.initial_support[chunk]):
                is_used = (support < self.input_size) & (values != 0)
                self.entries.append(
                    (support[is_used], solved[:, None].expand_as(is_used)[is_used], values[is_used])
                )
                self.is_solved[solved] = True
        return float(self.is_solved[outputs].double().mean())

    def build_block(self, weights: Tensor) -> MatrixBlock:
        """Return the entries as a sparse block, divided by the `weights` that scaled the responses."""
        empty = (self.initial_support.new_empty(0), self.initial_support.new_empty(0), weights.new_empty(0))
        rows, outputs, values = (torch.cat(column) for column in zip(empty, *self.entries, strict=True))
        indices = torch.arange(self.input_size, device=weights.device)
        return MatrixBlock(indices, values / weights[outputs], torch.stack([rows, outputs]))
