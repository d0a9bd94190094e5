"""Estimation of a Jacobian: by its structure, or by finite differences along the prior's leading basis
vectors. The directions that are left out count as model error."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.finite_differences import FiniteDifferences, evaluate_near, trace_jacobian
from zoapmc.designs.noisy_derivatives import estimate_denoised_derivatives
from zoapmc.identification.linear.detection import identify_operator, refit_operator
from zoapmc.identification.linear.linear_map import TOLERANCE, LinearMap
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.numerics.linalg import compute_rms, draw_normal, normalize_peak
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import Probes, QueryDesign

INITIAL_RANK = 32
RANK_GROWTH = 1.5
MAX_REPEAT_COUNT = 8
"""The most probes of each basis vector that are averaged against the simulator's noise."""
SPARSITY_TRIAL_COUNT = 12
MAX_APPROXIMATION_ERROR = 0.015
"""The relative error that a simulator's own approximations, such as a coarse interpolation, explain."""
MAX_TRACED_ENTRIES = 1 << 25
"""The largest Jacobian from autograd that is written out as a matrix."""


@dataclass(frozen=True)
class JacobianEstimator:
    context: DesignContext

    @property
    def problem(self) -> InverseProblem:
        return self.context.problem

    @cached_property
    def basis_order(self) -> Tensor:
        """Basis vectors by their fraction of their own part's variance, so that scalars come first."""
        variances = self.problem.prior.spectrum.variance.split(
            [part.size for part in self.problem.unknown.parts]
        )
        return torch.cat([variance / variance.sum() for variance in variances]).argsort(
            descending=True, stable=True
        )

    def start(
        self, point: Tensor, properties: SimulatorProperties, output: Tensor | None = None
    ) -> QueryDesign[JacobianEstimate]:
        """Return an estimate of rank 0, at the nearest point to `point` that leaves room for probes."""
        margin = properties.random_step_size or properties.step_size
        center = self.problem.project_to_interior(point, margin, properties.in_training_range)
        if output is None or not torch.equal(center, point):
            center, output = yield from evaluate_near(self.context, center, properties.step_size)
        return JacobianEstimate(center, output, properties, self._build_empty_operator("prior"))

    def count_affordable_probes(self, estimate: JacobianEstimate) -> float:
        return self.context.budget.remaining / (1 + estimate.properties.is_central)

    def can_extend(self, estimate: JacobianEstimate) -> bool:
        count = min(
            self.count_affordable_probes(estimate),
            estimate.count_storable_rows(self.problem.max_memory_bytes),
        )
        return estimate.probed_count < self.problem.input_size and count >= 1

    def build_differences(self, estimate: JacobianEstimate, is_random: bool = False) -> FiniteDifferences:
        """Return the finite differences at the point of `estimate`, with the step size for `is_random`.

        Basis vectors get the finest step: where their responses nearly cancel, errors pass for signal.
        """
        properties = estimate.properties
        step_size = (
            properties.random_step_size if is_random else properties.finest_step_size
        ) or properties.step_size
        return FiniteDifferences(self.context, properties, estimate.point, estimate.output, step_size)

    def extend(self, estimate: JacobianEstimate, count: float) -> QueryDesign[JacobianEstimate]:
        """Probe up to `count` more basis vectors, as one block."""
        operator = estimate.probed_operator
        assert operator
        indices, is_noisy = self.basis_order[estimate.probed_count :], estimate.properties.is_noisy_linear
        if is_noisy:  # multiplexed probes gain from a large block, so take all vectors of similar variance
            variance = self.problem.prior.spectrum.variance[indices]
            count = max(count, int((variance > variance[0] / 2).cumprod(0).sum()))
        limits = (
            estimate.block_size,
            self.count_affordable_probes(estimate),
            estimate.count_storable_rows(self.problem.max_memory_bytes),
        )
        indices = indices[: int(min(count, *limits))]
        block = yield from self._probe_block(estimate, operator, indices)
        return replace(
            estimate,
            stored_operator=replace(operator, blocks=(*operator.blocks, block)),
            probed_count=estimate.probed_count + len(indices),
            error_variance=None,
            is_approximate=is_noisy,
        )

    def complete(self, estimate: JacobianEstimate) -> QueryDesign[JacobianEstimate]:
        """Probe all remaining basis vectors that the budget and the memory allow."""
        if self.context.options.uses_autograd and not estimate.probed_count:
            return (yield from self._trace(estimate))
        while self.can_extend(estimate):
            estimate = yield from self.extend(estimate, math.inf)
        return estimate

    def can_average(self, estimate: JacobianEstimate) -> bool:
        is_probed = estimate.properties.is_noisy_linear and estimate.probed_operator is not None
        is_affordable = self.count_affordable_probes(estimate) >= 1.2 * estimate.rank > 0
        return is_probed and estimate.repeat_count < MAX_REPEAT_COUNT and is_affordable

    def average(self, estimate: JacobianEstimate) -> QueryDesign[JacobianEstimate]:
        """Probe every known basis vector once more, to average the simulator's noise."""
        operator = estimate.probed_operator
        assert operator
        blocks, weights = [], estimate.properties.inverse_noise_std
        for block in operator.blocks:
            directions = operator.basis.get_vectors(block.indices)
            old = operator.apply(directions)
            new = yield from estimate_denoised_derivatives(self.build_differences(estimate), directions)
            mean = old + (new - old).nan_to_num(0) / (estimate.repeat_count + 1)
            blocks.append(MatrixBlock.from_responses(block.indices, mean, weights, estimate.dtype))
        averaged = replace(operator, blocks=tuple(blocks))
        return replace(
            estimate, stored_operator=averaged, repeat_count=estimate.repeat_count + 1, error_variance=None
        )

    def measure_error(self, estimate: JacobianEstimate, draw_count: float) -> QueryDesign[JacobianEstimate]:
        """Set `error_variance` from derivatives along `draw_count` draws of the prior."""
        if estimate.is_complete and not estimate.is_approximate:
            return replace(estimate, error_variance=torch.zeros_like(estimate.output))
        if not (draw_count := int(min(draw_count, self.context.budget.counter.available))):
            return estimate
        coefficients = self.problem.draw_spectral_coefficients(draw_count, self.context.rng)
        directions, operator = self.problem.prior.spectrum.basis.synthesize(coefficients), estimate.operator
        if not estimate.is_approximate:
            directions -= operator.project_to_known_subspace(directions)
        errors = yield from self.build_differences(estimate).estimate_derivatives(directions)
        if estimate.is_approximate:
            errors -= operator.apply(directions)
        properties = estimate.properties
        noise = (
            directions.abs().amax(1, keepdim=True)
            * properties.derivative_noise_std
            / properties.inverse_noise_std
        )
        return replace(
            estimate, error_variance=(errors.square() - noise.square()).nanmean(0).nan_to_num(0).clamp(min=0)
        )

    def identify(
        self, estimate: JacobianEstimate, max_queries: float, previous: JacobianEstimate | None = None
    ) -> QueryDesign[JacobianEstimate]:
        """Complete an estimate of rank 0 by its structure, if it has one. `previous` suggests which."""
        if self.context.options.uses_autograd:
            is_large = self.problem.input_size * self.problem.output_size > MAX_TRACED_ENTRIES
            if is_large and estimate.properties.is_linear:
                estimate = yield from self._identify_structure(estimate, max_queries, None)
            return estimate if estimate.probed_count else (yield from self._trace(estimate))
        if not self.context.options.detects_structure or (previous and previous.is_in_prior_basis):
            return estimate
        estimate = yield from self._identify_structure(estimate, max_queries, previous)
        if estimate.probed_count or not estimate.properties.is_linear:
            return estimate
        return replace(estimate, stored_operator=(yield from self._select_basis(estimate)))

    def restore(self, estimate: JacobianEstimate) -> QueryDesign[JacobianEstimate]:
        """Trace autograd's Jacobian again, if the estimate was loaded from a checkpoint."""
        if estimate.stored_operator or estimate.traced_operator:
            return estimate
        return replace(estimate, traced_operator=(yield from trace_jacobian(estimate.point)))

    def build_linear_map(self, estimate: JacobianEstimate, max_queries: float) -> LinearMap:
        """Return the simulator's derivative at the estimate's point, for the detectors."""
        differences, properties = self.build_differences(estimate, is_random=True), estimate.properties
        budget = self.context.budget

        def respond(directions: Tensor) -> QueryDesign[Tensor]:
            budget.require(1 if self.context.options.uses_autograd else len(directions))
            return (yield from differences.estimate_derivatives(directions))

        tolerance, limit = TOLERANCE / properties.inverse_noise_std, min(max_queries, budget.remaining)
        return replace(
            LinearMap.from_problem(self.problem, respond, tolerance, limit, budget.counter),
            noise_std=replace(properties, step_size=differences.step_size).derivative_noise_std / TOLERANCE,
            approximation_error=MAX_APPROXIMATION_ERROR,
            nonlinearity=0.0 if properties.is_linear else max(properties.difference_error, 1e-12),
            base_output=estimate.output,
            announce=budget.announce,
        )

    def measure_staleness(self, estimate: JacobianEstimate, moved: JacobianEstimate) -> QueryDesign[float]:
        """Return the relative error of `estimate` at the point of `moved`, along two known directions."""
        power, properties = 0.25 * estimate.is_in_prior_basis, estimate.properties
        coefficients = self.problem.draw_spectral_coefficients(2, self.context.rng, power)
        directions = self._project_directions(estimate, coefficients)
        derivatives = yield from self.build_differences(moved).estimate_derivatives(directions)
        errors = (derivatives - estimate.operator.apply(directions)) * properties.inverse_noise_std
        excess = (errors.square().mean(1) - 3 * properties.derivative_noise_std**2).clamp(min=0)
        squares = (derivatives * properties.inverse_noise_std).square().mean(1)
        return float((excess / squares).sqrt().nanmean().nan_to_num(math.inf))

    def verify(self, saved: JacobianEstimate) -> QueryDesign[bool]:
        """Return True if a saved linear model predicts this job's simulator at three random points."""
        properties, weights = saved.properties, saved.properties.inverse_noise_std
        if (len(saved.point), len(saved.output)) != (self.problem.input_size, self.problem.output_size):
            return False
        directions = self._project_directions(saved, draw_normal(saved.point.expand(3, -1), self.context.rng))
        points = self.problem.unknown.clip(saved.point + properties.step_size * directions)
        changes = saved.operator.apply(points - saved.point)
        errors = ((yield Probes(points)) - saved.output - changes) * weights
        relative_tolerance = MAX_APPROXIMATION_ERROR if saved.is_approximate else 1e-4
        tolerance = 8 * properties.relative_noise_std + relative_tolerance * compute_rms(changes * weights)
        return float(errors.square().mean(1).nanmean().sqrt()) <= tolerance

    def _project_directions(self, estimate: JacobianEstimate, coefficients: Tensor) -> Tensor:
        directions = self.problem.prior.spectrum.basis.synthesize(coefficients)
        return normalize_peak(estimate.operator.project_to_known_subspace(directions))

    def _build_empty_operator(self, basis_name: str) -> ProbedOperator:
        shapes = tuple(tuple(part.shape) for part in self.problem.unknown.parts)
        prior_basis = self.problem.prior.spectrum.basis
        return ProbedOperator((), self.problem.output_size, basis_name, shapes, prior_basis=prior_basis)

    def _probe_block(
        self, estimate: JacobianEstimate, operator: ProbedOperator, indices: Tensor
    ) -> QueryDesign[MatrixBlock]:
        differences, weights = self.build_differences(estimate), estimate.properties.inverse_noise_std
        derivatives = yield from estimate_denoised_derivatives(
            differences, operator.basis.get_vectors(indices)
        )
        has_succeeded = ~derivatives[:, 0].isnan()
        return MatrixBlock.from_responses(
            indices[has_succeeded], derivatives[has_succeeded], weights, estimate.dtype
        )

    def _identify_structure(
        self, estimate: JacobianEstimate, max_queries: float, previous: JacobianEstimate | None
    ) -> QueryDesign[JacobianEstimate]:
        linear_map, rng = self.build_linear_map(estimate, max_queries), self.context.rng
        operator = yield from (
            refit_operator(linear_map, previous.operator, rng)
            if previous
            else identify_operator(linear_map, rng)
        )
        if not operator:
            return estimate
        size = self.problem.input_size
        return replace(
            estimate, stored_operator=operator, probed_count=size, is_approximate=linear_map.is_approximate
        )

    def _select_basis(self, estimate: JacobianEstimate) -> QueryDesign[ProbedOperator]:
        """Return an empty operator. If a dense one would not fit, its basis makes the responses sparse."""
        size, rng = self.problem.input_size, self.context.rng
        is_affordable = self.count_affordable_probes(estimate) >= size + 2 * SPARSITY_TRIAL_COUNT
        for basis_name in (
            ("cells", "waves")
            if is_affordable and estimate.count_storable_rows(self.problem.max_memory_bytes) < size
            else ()
        ):
            operator = self._build_empty_operator(basis_name)
            indices = torch.randperm(size, generator=rng, device=rng.device)[:SPARSITY_TRIAL_COUNT]
            trial = yield from self._probe_block(estimate, operator, indices)
            expected_bytes = 1.5 * trial.byte_count * size / SPARSITY_TRIAL_COUNT
            if trial.index is not None and expected_bytes < self.problem.max_memory_bytes:
                return operator
        return self._build_empty_operator("prior")

    def _trace(self, estimate: JacobianEstimate) -> QueryDesign[JacobianEstimate]:
        """Complete the estimate by autograd, and write it out as a matrix if that is small."""
        size, output_size = self.problem.input_size, self.problem.output_size
        traced = yield from trace_jacobian(estimate.point)
        if size * output_size > MAX_TRACED_ENTRIES:
            return replace(estimate, stored_operator=None, traced_operator=traced, probed_count=size)
        identity = torch.eye(min(size, output_size), dtype=torch.float64, device=self.problem.device)
        matrix = traced.apply_adjoint(identity).T if output_size <= size else traced.apply(identity)
        indices, weights = torch.arange(size, device=identity.device), estimate.properties.inverse_noise_std
        block = MatrixBlock.from_responses(indices, matrix.contiguous(), weights, estimate.dtype)
        operator = replace(self._build_empty_operator("cells"), blocks=(block,))
        return replace(estimate, stored_operator=operator, probed_count=size)
