"""A Jacobian that has been measured at one point, and the affine model that it gives."""

import math

import torch
from torch import Tensor

from zoapmc.formats.state import stored, transient_field
from zoapmc.models.dataset import Linearization
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.operators.linear_operator import LinearOperator
from zoapmc.operators.matrix import ProbedOperator
from zoapmc.problem.likelihood import Likelihood
from zoapmc.problem.simulator_properties import SimulatorProperties

MAX_DOUBLE_PRECISION_ENTRIES = 1 << 22


@stored
class JacobianEstimate:
    """It is also the saved model of a linear simulator."""

    point: Tensor
    output: Tensor
    properties: SimulatorProperties
    stored_operator: LinearOperator | None
    """None for autograd's Jacobian, which cannot be saved."""
    probed_count: int = 0
    """The basis vectors that have been probed, in order of prior variance, including any that failed."""
    error_variance: Tensor | None = None
    """The variance that the unprobed directions add to each output. None until it has been measured."""
    is_approximate: bool = False
    """Whether the operator has an error along its known directions too."""
    repeat_count: int = 1
    """The number of probes of each basis vector that the operator averages."""
    traced_operator: LinearOperator | None = transient_field()

    @property
    def operator(self) -> LinearOperator:
        operator = self.stored_operator or self.traced_operator
        assert operator
        return operator

    @property
    def probed_operator(self) -> ProbedOperator | None:
        return self.stored_operator if isinstance(self.stored_operator, ProbedOperator) else None

    @property
    def rank(self) -> int:
        """The number of directions along which the Jacobian is known."""
        return self.probed_operator.rank if self.probed_operator else len(self.point)

    @property
    def is_complete(self) -> bool:
        return self.rank == len(self.point)

    @property
    def is_in_prior_basis(self) -> bool:
        """Whether it was probed along the prior's basis vectors, and so has no known structure."""
        return self.probed_operator is not None and self.probed_operator.basis_name == "prior"

    @property
    def block_size(self) -> int:
        """The probes in one batch. It determines their random signs, so it must not depend on the workers."""
        return min(
            512, max(32 * compute_chunk_rows(max(len(self.point), len(self.output)), self.point.device), 64)
        )

    @property
    def dtype(self) -> torch.dtype:
        """The precision in which dense blocks are stored."""
        return (
            torch.float64
            if len(self.point) * len(self.output) <= MAX_DOUBLE_PRECISION_ENTRIES
            else torch.float32
        )

    def count_storable_rows(self, max_bytes: float) -> float:
        """Return the number of further dense rows with which the operator stays within `max_bytes`."""
        blocks = self.probed_operator.blocks if self.probed_operator else ()
        return (max_bytes - sum(block.byte_count for block in blocks)) / (
            len(self.output) * self.dtype.itemsize
        )

    def to_linearization(self) -> Linearization:
        return Linearization(self.point, self.output, self.operator.apply(torch.ones_like(self.point).diag()))

    def build_model(self, point: Tensor, output: Tensor) -> Model:
        """Return the affine model through (`point`, `output`).

        The simulator's noise counts only where it exceeds the measurement's, which may include it.
        """
        excess = (
            max(0.0, self.properties.relative_noise_std**2 - 1) / self.properties.inverse_noise_std.square()
        )
        variance = excess if self.error_variance is None else excess + self.error_variance
        return Model((AffineStage(self.operator, point, output),), error_variance=variance)

    def compute_relative_error(self, likelihood: Likelihood, output: Tensor) -> float:
        """Return the mean of `error_variance`, in units of the noise variance at `output`."""
        if self.error_variance is None:
            return math.inf
        weights = likelihood.compute_whitener(output).square()
        return float(
            (weights * self.error_variance if weights.ndim == 1 else weights @ self.error_variance).mean()
        )
