"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbases of a matrix gradient's two covariances."""

import torch
from torch import Tensor

MOMENTUM = 0.9
SECOND_MOMENT_DECAY = 0.98
COVARIANCE_UPDATE_INTERVAL = 4
MAX_PRECONDITIONED_SIZE = 512
"""A longer side of the matrix is not preconditioned."""


class Soap:
    """The state of one matrix of weights. The moments are kept in the eigenbases."""

    def __init__(self, weights: Tensor) -> None:
        self.steps = 0
        self.mean, self.second_moment = torch.zeros_like(weights), torch.zeros_like(weights)
        self.covariances = [
            weights.new_zeros(n, n) if n <= MAX_PRECONDITIONED_SIZE else None for n in weights.shape
        ]
        self.axes: list[Tensor | None] = []

    def compute_direction(self, gradient: Tensor) -> Tensor:
        if self.steps % COVARIANCE_UPDATE_INTERVAL == 0:
            for covariance, rows in zip(self.covariances, (gradient, gradient.T), strict=True):
                if covariance is not None:
                    covariance.addmm_(rows, rows.T, beta=MOMENTUM)
        if self.steps in (8, 32) or self.steps % 128 == 0:
            mean = self._rotate(self.mean, inverse=True)
            self.axes = [
                None if c is None else torch.linalg.eigh(c.double())[1].float() for c in self.covariances
            ]
            self.mean = self._rotate(mean)
        self.steps += 1
        rotated = self._rotate(gradient)
        self.mean.lerp_(rotated, 1 - MOMENTUM)
        self.second_moment.lerp_(rotated.square(), 1 - SECOND_MOMENT_DECAY)
        rms = (self.second_moment / (1 - SECOND_MOMENT_DECAY**self.steps)).sqrt_().add_(1e-12)
        return self._rotate((self.mean / rms).clamp_(-3, 3), inverse=True)

    def _rotate(self, matrix: Tensor, inverse: bool = False) -> Tensor:
        for axes in self.axes:
            matrix = matrix.T if axes is None else matrix.T @ (axes.T if inverse else axes)
        return matrix
