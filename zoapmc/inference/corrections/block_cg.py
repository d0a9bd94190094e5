"""Matrix-free block conjugate gradients, for a linear simulator whose Jacobian does not fit in memory.

The basis vectors that are not stored get ZO-APMC's estimator: a query along one gives the misfit's derivative
along it, and is then discarded. One query for each of them serves every sample at once, and makes one
iteration on the update

    x + C·Gᵀ(G·C·Gᵀ + I)⁻¹(data + noise − G·x),

with the stored vectors as the preconditioner. From draws of a Gaussian prior, this gives exact samples. Other
priors start from their samples under the stored model, with C fitted to their variance.
"""

from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.inference.checks import check_exactness
from zoapmc.inference.corrections.correction import Corrected, Correction, CorrectionRequest
from zoapmc.inference.method import Posterior
from zoapmc.numerics.linalg import compute_rms, draw_normal, sum_by_index
from zoapmc.queries import QueryDesign
from zoapmc.result import Check

MAX_ITERATION_COUNT = 20
TOLERANCE = 0.15
"""The RMS residual of the equations, in noise units."""
MIN_UNSTORED_ERROR = 0.03
"""The variance, relative to the noise, that the unstored vectors must add for iterations to be worthwhile."""
MAX_BLOCK_SIZE = 512
"""More right-hand sides than samples cost few queries, and save whole iterations."""
MAX_PRECONDITIONER_RANK = 2048
DIAGONAL_PROBE_COUNT = 32
UNCONVERGED_REASON = (
    "The model does not fit in sampler.max_memory_gb, and the iterations over the rest of it stopped before "
    "they converged. More memory or more queries would narrow the samples."
)
INEXACT_REASON = (
    "Past sampler.max_memory_gb, bounds and priors that are not Gaussian are approximated. Raise it."
)


@stored
class BlockCgState:
    samples: Tensor
    variance: Tensor
    """C in the prior's basis, or its diagonal for a Gaussian prior."""
    diagonal: Tensor
    """Of G·C·Gᵀ + I, without the preconditioner's vectors."""
    residual: Tensor
    directions: Tensor
    iteration_count: int = 0


def _supports(request: CorrectionRequest) -> bool:
    if isinstance(request.progress, BlockCgState):
        return True
    problem, jacobian = request.problem, request.jacobian
    if not (jacobian and jacobian.properties.is_linear and problem.likelihood.is_quadratic and jacobian.rank):
        return False
    is_full = (
        jacobian.probed_count < problem.input_size
        and jacobian.count_storable_rows(problem.max_memory_bytes) < 1
    )
    is_needed = (
        is_full and jacobian.compute_relative_error(problem.likelihood, problem.data) > MIN_UNSTORED_ERROR
    )
    return is_needed and _BlockCg(request).can_iterate(2 * request.sample_count + DIAGONAL_PROBE_COUNT)


class _BlockCg:
    def __init__(self, request: CorrectionRequest) -> None:
        assert request.jacobian and request.jacobian.probed_operator and request.estimate_derivatives
        self.request, self.problem, self.prior = request, request.problem, request.problem.prior
        self.jacobian, self.operator = request.jacobian, request.jacobian.probed_operator
        self.estimate_derivatives, self.rng = request.estimate_derivatives, request.sampling.rng
        self.whitener = self.problem.likelihood.compute_whitener(self.jacobian.output)
        is_stored = torch.zeros_like(self.jacobian.point, dtype=torch.bool)
        is_stored[torch.cat([block.indices for block in self.operator.blocks])] = True
        self.unstored = (~is_stored).nonzero()[:, 0]
        self.leading_blocks = list(self.operator.blocks) if self.jacobian.is_in_prior_basis else []
        while sum(len(block.indices) for block in self.leading_blocks) > MAX_PRECONDITIONER_RANK:
            self.leading_blocks.pop()

    def can_iterate(self, sample_count: int) -> bool:
        query_count = len(self.unstored) + self._get_block_size(sample_count) + sample_count + 4
        return self.request.budget.remaining >= query_count * (1 + self.jacobian.properties.is_central)

    def run(self) -> QueryDesign[Corrected]:
        """Make one iteration, if the budget allows it."""
        state = self.request.progress
        state = state if isinstance(state, BlockCgState) else (yield from self._initialize())
        if self.can_iterate(len(state.samples)):
            state = yield from self._iterate(state)
        error = compute_rms(state.residual[: len(state.samples)])
        is_finished = (
            error < TOLERANCE * (1 + 10 * self.jacobian.properties.relative_noise_std)
            or state.iteration_count >= MAX_ITERATION_COUNT
            or not self.can_iterate(len(state.samples))
        )
        samples = self.problem.project_to_bounds(state.samples)
        is_exact = self.prior.is_gaussian and torch.equal(samples, state.samples)
        return Corrected(
            Posterior(samples, (check_exactness(INEXACT_REASON, is_exact),), method="conjugate gradients"),
            (Check("unconverged", error, 4 * TOLERANCE, UNCONVERGED_REASON),),
            diagnostics={"passes": state.iteration_count},
            progress=None if is_finished else state,
        )

    def _initialize(self) -> QueryDesign[BlockCgState]:
        x = self.request.posterior.samples
        x = self.prior.draw(len(x), self.rng) if self.prior.is_gaussian else x
        variance = self._estimate_variance(x)
        diagonal = yield from self._estimate_diagonal(variance)
        outputs = self.jacobian.output + (yield from self.estimate_derivatives(x - self.jacobian.point))
        residual = draw_normal(outputs, self.rng) - self.problem.likelihood.compute_residual(outputs)
        padding = draw_normal(diagonal.expand(self._get_block_size(len(x)) - len(x), -1), self.rng)
        has_succeeded = ~residual[:, 0].isnan()
        residual = torch.cat([residual[has_succeeded], padding * diagonal.sqrt()])
        directions = self._precondition(residual, variance, diagonal)
        return BlockCgState(x[has_succeeded], variance, diagonal, residual, directions)

    def _iterate(self, state: BlockCgState) -> QueryDesign[BlockCgState]:
        directions = torch.linalg.qr(state.directions.T).Q.T
        gradients = yield from self._apply_adjoint(directions * self.whitener)
        steps = self._apply_covariance(gradients, state.variance)
        images = (yield from self.estimate_derivatives(steps)) * self.whitener + directions
        directions, steps, images = (rows[~images[:, 0].isnan()] for rows in (directions, steps, images))
        inverse = torch.linalg.pinv(images @ directions.T, rtol=1e-14)
        lengths = state.residual @ directions.T @ inverse
        residual = state.residual - lengths @ images
        preconditioned = self._precondition(residual, state.variance, state.diagonal)
        return replace(
            state,
            samples=state.samples + lengths[: len(state.samples)] @ steps,
            residual=residual,
            directions=preconditioned - preconditioned @ images.T @ inverse.T @ directions,
            iteration_count=state.iteration_count + 1,
        )

    def _get_block_size(self, sample_count: int) -> int:
        row_bytes = 16 * (self.problem.input_size + 2 * self.problem.output_size)
        return max(
            sample_count,
            int(min(MAX_BLOCK_SIZE, self.problem.max_memory_bytes // row_bytes, len(self.unstored) // 8)),
        )

    def _estimate_variance(self, samples: Tensor) -> Tensor:
        """Return the prior's spectrum. If it is not Gaussian, octaves get the samples' variance."""
        spectrum = self.prior.spectrum
        if self.prior.is_gaussian or len(samples) < 2:
            return spectrum.variance
        octaves = (spectrum.variance.argsort(descending=True, stable=True).argsort() / 16 + 1).log2().long()
        ratios, counts = spectrum.basis.analyze(samples).var(0) / spectrum.variance, octaves.bincount()
        return spectrum.variance * (sum_by_index(octaves, ratios, len(counts)) / counts)[octaves]

    def _estimate_diagonal(self, variance: Tensor) -> QueryDesign[Tensor]:
        """Return the diagonal of G·C·Gᵀ + I without the part that the preconditioner's vectors give."""
        coefficients = draw_normal(variance.expand(DIAGONAL_PROBE_COUNT, -1), self.rng) * variance.sqrt()
        for block in self.leading_blocks:
            coefficients[:, block.indices] = 0
        derivatives = yield from self.estimate_derivatives(self.prior.spectrum.basis.synthesize(coefficients))
        return 1 + (derivatives * self.whitener).square().nanmean(0).nan_to_num(0)

    def _apply_covariance(self, rows: Tensor, variance: Tensor) -> Tensor:
        basis = self.prior.spectrum.basis
        return (
            self.prior.apply_covariance(rows)
            if self.prior.is_gaussian
            else basis.synthesize(basis.analyze(rows) * variance)
        )

    def _apply_adjoint(self, weights: Tensor) -> QueryDesign[Tensor]:
        """Return Jᵀ·weights, by one query for each unstored basis vector."""
        basis = self.operator.basis
        coefficients = basis.analyze(self.operator.apply_adjoint(weights))
        for indices in self.unstored.split(self.jacobian.block_size):
            derivatives = yield from self.estimate_derivatives(basis.get_vectors(indices))
            coefficients[:, indices] = weights @ derivatives.nan_to_num(0).T
        return basis.synthesize(coefficients)

    def _precondition(self, rows: Tensor, variance: Tensor, diagonal: Tensor) -> Tensor:
        """Invert the diagonal plus the leading vectors' part, by the Woodbury identity."""
        if not self.leading_blocks:
            return rows / diagonal
        scale, indices = diagonal.sqrt(), torch.cat([block.indices for block in self.leading_blocks])
        factor = torch.cat(
            [block.to_matrix(len(scale)).values.to_dense() for block in self.leading_blocks]
        ).double()
        factor.mul_(self.whitener / scale).mul_(variance[indices, None].sqrt())
        gram = factor @ factor.T
        gram.diagonal().add_(1)
        rows = rows / scale
        return (rows - torch.linalg.solve(gram, factor @ rows.T).T @ factor) / scale  # type: ignore[no-any-return]


BLOCK_CG = Correction(_supports, lambda request: _BlockCg(request).run())
