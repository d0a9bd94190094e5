"""Tests of whether a simulator is deterministic and linear, and the choice of finite-difference steps.

Second differences are taken along one direction, at steps that fall geometrically from the prior's width.
Curvature falls with the square of the step, a kink about with the step, and noise not at all.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.designs.context import DesignContext
from zoapmc.designs.finite_differences import evaluate_near
from zoapmc.numerics.linalg import normalize_peak
from zoapmc.problem.simulator_properties import (
    ACCURATE_DIFFERENCE_ERROR,
    NEGLIGIBLE_ERROR,
    SimulatorProperties,
)
from zoapmc.queries import Probes, QueryDesign

STEP_RATIO = 6
MAX_STEP_COUNT = 7
PREFETCHED_STEP_COUNT = 4
"""The fine steps that are queried in one batch, before it is known which are needed."""
MAX_FORWARD_ERROR = 0.04
"""The relative error of a forward difference above which differences are central."""
MAX_FORWARD_NOISE = 0.5
"""With few data, twice the basis vectors are worth more than central differences up to this noise."""
MAX_CENTRAL_STEP_COUNT = 8
MAX_CENTRAL_ERROR = 0.06
SINGLE_PRECISION_ERROR = 2e-5


def characterize_simulator(
    context: DesignContext, point: Tensor, may_be_linear: bool, has_few_data: bool, prefetches: bool = True
) -> QueryDesign[SimulatorProperties]:
    """Characterise the simulator near `point`. `prefetches` spends a few more queries to need two batches."""
    properties = yield from _StepSweep(context, point, False, prefetches).run(may_be_linear, has_few_data)
    has_range = context.problem.unknown.training_range and context.budget.remaining > 100
    if may_be_linear and has_range and not properties.is_linear:
        # Simulators of images often clip at black and white, and are linear between them.
        inside = yield from _StepSweep(context, point, True, False).run(True, has_few_data, step_count=2)
        properties = inside if inside.is_linear else properties
    if step_size := context.options.step_size:
        return replace(properties, step_size=step_size, random_step_size=None, finest_step_size=None)
    return properties


class _StepSweep:
    def __init__(
        self, context: DesignContext, point: Tensor, in_training_range: bool, prefetches: bool
    ) -> None:
        self.context, self.problem, self.point = context, context.problem, point
        self.in_training_range, self.prefetches = in_training_range, prefetches
        self.is_bounded = bool(self.problem.get_intervals(in_training_range))
        self.max_step = self.problem.compute_max_step(in_training_range)
        spectrum = self.problem.prior.spectrum
        self.basis = spectrum.basis
        self.leading_direction = normalize_peak(self.basis.get_vectors(spectrum.variance.argmax()[None])[0])
        coefficients = self.problem.draw_spectral_coefficients(1, context.rng, power=0.25)
        coefficients[0, int(spectrum.variance.argmax())].abs_()  # so that the two directions cannot cancel
        rough = self.basis.synthesize(coefficients)[0]
        self.direction = normalize_peak(self.leading_direction + normalize_peak(rough))
        self.center = self._project(self.max_step)
        self.step_pair = self._draw_step_pair()
        self.weights = self.problem.compute_inverse_noise_std(self.problem.data)
        self.center_output = self.problem.data
        self.fine_steps: list[float] = []
        self.prefetched: list[tuple[Tensor, Tensor]] = []

    def run(
        self, may_be_linear: bool, has_few_data: bool, step_count: int = MAX_STEP_COUNT
    ) -> QueryDesign[SimulatorProperties]:
        noise = yield from self._measure_noise()
        best = SimulatorProperties(
            self.max_step / STEP_RATIO**3,
            math.inf,
            noise,
            self.weights,
            False,
            not noise,
            self.in_training_range,
        )
        second_norms: list[float] = []  # from the best step downwards
        linear, worse_count = None, 0
        for level in range(step_count):
            step = self.max_step / STEP_RATIO**level
            if level == 1:
                yield from self._prefetch_fine_steps()
            if (norms := (yield from self._measure_differences(step))) is None:
                continue
            first, second = norms
            current = replace(
                best, step_size=step, difference_error=2 * second / first if first else math.inf
            )
            if level == 0 and may_be_linear and (current.difference_error < 0.5 or second < 4 * noise):
                linear = replace(
                    current, relative_noise_std=max(noise, second / math.sqrt(6)), is_linear=True
                )
                if second <= (tolerance := max(SINGLE_PRECISION_ERROR * first, NEGLIGIBLE_ERROR, 4 * noise)):
                    if (yield from self._measure_superposition_error()) <= tolerance:
                        return linear
                    linear = None
            is_rounding = level == 1 and linear and second > second_norms[0] / (STEP_RATIO / 2)
            if (
                linear
                and is_rounding
                and (yield from self._measure_superposition_error()) <= 1.5 * second_norms[0]
            ):
                return linear
            if current.difference_error < best.difference_error:
                best, second_norms, worse_count = current, [], 0
            else:
                worse_count += 1
            second_norms.append(second)
            if best.difference_error < ACCURATE_DIFFERENCE_ERROR and (level > 0 or not linear):
                return replace(best, finest_step_size=(yield from self._find_finest_step(best)))
            if worse_count == 2:
                break
        if not second_norms or self.in_training_range:
            return best
        return (yield from self._adapt_to_noise(best, second_norms, has_few_data))

    def _measure_noise(self) -> QueryDesign[float]:
        """Evaluate the centre twice, and return the standard deviation of the simulator's noise."""
        line, combination = self._build_line(self.max_step), self._build_combination(self.step_pair)
        yield from self._prefetch([self.center, self.center, *line, *combination])
        if self.prefetched and (outputs := (yield from self._evaluate([self.center]))) is not None:
            self.center_output = outputs[0]
        else:
            self.center, self.center_output = yield from evaluate_near(
                self.context, self.center, self.max_step
            )
        repeated = yield from self._evaluate([self.center])
        return (
            0.0 if repeated is None else self._compute_norm(repeated[0] - self.center_output) / math.sqrt(2)
        )

    def _measure_differences(self, step: float) -> QueryDesign[tuple[float, float] | None]:
        """Return the norms of the first and second differences. A failed query gets two more attempts."""
        for sign in (1.0, -1.0, 0.9):
            if (outputs := (yield from self._evaluate(self._build_line(step, sign)))) is not None:
                start = self.center_output if len(outputs) == 2 else outputs[0]
                second = outputs[-1] - 2 * outputs[-2] + start
                return self._compute_norm(outputs[-1] - start), self._compute_norm(second)
        return None

    def _measure_superposition_error(self) -> QueryDesign[float]:
        for attempt in range(3):
            steps = self._draw_step_pair() if attempt else self.step_pair
            if (outputs := (yield from self._evaluate(self._build_combination(steps)))) is not None:
                changes = outputs - self.center_output
                return self._compute_norm(changes[2] - 0.4 * changes[0] + 0.6 * changes[1])
        return math.inf

    def _find_finest_step(self, best: SimulatorProperties) -> QueryDesign[float]:
        """Return the smallest step with the least error, among the next one and those already prefetched."""
        yield from self._prefetch_fine_steps()
        errors = {}
        for step in self.fine_steps:
            is_prefetched = any(
                torch.equal(point, self._build_line(step)[-1]) for point, _ in self.prefetched
            )
            is_next = math.isclose(step, best.step_size / STEP_RATIO)
            if (
                (is_prefetched or is_next)
                and (norms := (yield from self._measure_differences(step)))
                and norms[0]
            ):
                errors[step] = max(2 * norms[1] / norms[0], SINGLE_PRECISION_ERROR)
        errors[best.step_size] = max(best.difference_error, SINGLE_PRECISION_ERROR)
        return min(errors, key=errors.__getitem__)

    def _adapt_to_noise(
        self, best: SimulatorProperties, second_norms: list[float], has_few_data: bool
    ) -> QueryDesign[SimulatorProperties]:
        """At the best step, part of the second difference is curvature. One step down, all of it is noise."""
        second_norm = min(second_norms[0], 1.2 * max(second_norms[1:], default=math.inf))
        best = replace(best, relative_noise_std=max(best.relative_noise_std, second_norm / math.sqrt(6)))
        if best.difference_error < MAX_FORWARD_ERROR or (
            has_few_data and best.relative_noise_std < MAX_FORWARD_NOISE
        ):
            return best
        random = normalize_peak(torch.empty_like(self.point).uniform_(-1, 1, generator=self.context.rng))
        basis_step = (yield from self._find_central_step(self.leading_direction)) or best.step_size
        random_step = (yield from self._find_central_step(random)) or best.step_size
        return replace(
            best, step_size=basis_step, random_step_size=max(basis_step, random_step), is_central=True
        )

    def _find_central_step(self, direction: Tensor) -> QueryDesign[float | None]:
        """Return the widest step at which central differences agree with those of half the step."""
        derivatives: list[Tensor] = []
        for level in range(MAX_CENTRAL_STEP_COUNT):
            step = self.max_step / 2**level
            center = self._project(step)
            outputs = yield from self._evaluate([center + step * direction, center - step * direction])
            derivatives = (
                []
                if outputs is None
                else [*derivatives[-2:], (outputs[0] - outputs[1]) * self.weights / step]
            )
            if (
                len(derivatives) == 3
            ):  # products of different steps, unlike squares, are not inflated by noise
                wide, middle, narrow = derivatives
                if abs(float(wide @ middle / (middle @ narrow)) - 1) < MAX_CENTRAL_ERROR:
                    return float(4 * step)
        return None

    def _project(self, margin: float) -> Tensor:
        return self.problem.project_to_interior(self.point, margin, self.in_training_range)

    def _compute_norm(self, change: Tensor) -> float:
        """Return the RMS in noise units, over the outputs that are not padding."""
        count = ((self.center_output != 0) | (self.problem.data != 0)).sum().clamp(min=1)
        return float((change * self.weights).norm() / count.sqrt())

    def _build_line(self, step: float, sign: float = 1.0) -> list[Tensor]:
        """Return points on a line of length `step` along the probe direction times `sign`.

        The line starts at the centre, unless a short step lets it start nearer to `point`.
        """
        if step == self.max_step or not self.is_bounded:
            return [self.center + sign * fraction * step * self.direction for fraction in (0.5, 1)]
        return [
            self._project(step) + sign * fraction * step * self.direction
            for fraction in (1e-9 * sign, 0.5, 1)
        ]

    def _draw_step_pair(self) -> Tensor:
        steps = self.basis.synthesize(self.problem.draw_spectral_coefficients(2, self.context.rng))
        if self.in_training_range:
            return self.max_step * normalize_peak(steps)
        for lower, upper in self.problem.get_intervals(False):  # scaling would hide the curvature
            room = (self.center - lower).minimum(upper - self.center)
            steps = steps.clamp(-room, room)
        return steps

    def _build_combination(self, steps: Tensor) -> list[Tensor]:
        return [self.center + step for step in (*steps, 0.4 * steps[0] - 0.6 * steps[1])]

    def _prefetch_fine_steps(self) -> QueryDesign[None]:
        if not self.fine_steps:
            self.fine_steps = [
                self.max_step / STEP_RATIO**level for level in range(PREFETCHED_STEP_COUNT, 0, -1)
            ]
            yield from self._prefetch([point for step in self.fine_steps for point in self._build_line(step)])

    def _prefetch(self, points: list[Tensor]) -> QueryDesign[None]:
        if self.prefetches and self.context.budget.remaining >= 3 * len(points):
            self.prefetched += zip(points, (yield Probes(torch.stack(points))), strict=True)

    def _evaluate(self, points: list[Tensor]) -> QueryDesign[Tensor | None]:
        """Return the outputs, or None if a query fails or would take the last of the budget."""
        known: list[Tensor] = []
        for point in points:
            rows = [
                row for row, (prefetched, _) in enumerate(self.prefetched) if torch.equal(prefetched, point)
            ]
            known += [self.prefetched.pop(rows[0])[1]] if rows else []
        if len(known) < len(points) >= self.context.budget.remaining:
            return None
        outputs = torch.stack(known) if len(known) == len(points) else (yield Probes(torch.stack(points)))
        return None if bool(outputs.isnan().any()) else outputs
