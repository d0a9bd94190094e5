"""A linear map that is known only through its responses to directions, and a detector's result."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from zoapmc.numerics.linalg import draw_normal, draw_uniform, normalize_peak
from zoapmc.operators.linear_operator import LinearOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import BudgetExhausted, QueryCounter, QueryDesign
from zoapmc.spec import Shape

TOLERANCE = 0.03
"""The error allowed in an operator, in standard deviations of the measurement noise."""
ROUNDING_ERROR = 1e-5
"""A relative error that single precision explains."""
VALIDATION_QUERY_COUNT = 2
MAX_SEARCH_FRACTION = 1 / 3
"""The most directions to spend on a search that may fail, as a fraction of the input size."""
RETRY_SCALE = -0.9
"""A failed direction is retried once, multiplied by this."""
MAX_OUTPUT_ERROR_RATIO = 8.0
"""The multiple of the allowed error that a single output may have."""


@dataclass(frozen=True)
class StructureCandidate:
    """A detector's hypothesis about a map, after a few queries."""

    description: str
    query_count: int
    """The approximate number of further queries that `fit_operator` makes."""
    fit_operator: Callable[[], QueryDesign[LinearOperator | None]]
    """Its result is None unless the operator predicts held-out queries."""
    is_expensive: bool = False
    """If True, the remaining detectors are tried first."""


@dataclass
class LinearMap:
    """Counts queries, and caches those that several detectors can use."""

    respond: Callable[[Tensor], QueryDesign[Tensor]]
    """From directions of (n, d), with entries in [-1, 1], to responses of (n, m). A failed row is NaN."""
    shape: Shape
    output_shape: Shape
    tolerance: Tensor
    """The error allowed in each of the m responses."""
    max_directions: float
    output_indices: Tensor | None = None
    """The entries of the flattened output that `respond` returns. None is all of them."""
    is_complex: bool = False
    """Whether each entry is returned as a real and an imaginary part."""
    noise_std: float = 0.0
    """The noise of the responses, in units of `tolerance`."""
    approximation_error: float = 0.0
    """The relative error allowed for an operator that simulators implement approximately."""
    nonlinearity: float = 0.0
    """The relative error of the responses, if they are directional derivatives of a nonlinear map."""
    part_shapes: tuple[Shape, ...] = ()
    """The shapes of the input's parts, if it has several. `shape` is then flat."""
    base_output: Tensor | None = None
    """The output from which the responses are differences. Its magnitude sets their rounding error."""
    counter: QueryCounter = field(default_factory=QueryCounter)
    """The loop's, which gives the current time of a query."""
    announce: Callable[[float, str], None] = lambda direction_count, description: None
    """Called before the directions that fit a detected structure. `zoapmc check` stops there."""
    query_count: int = field(default=0, init=False)
    is_approximate: bool = field(default=False, init=False)
    """Whether the validated operator's error exceeds noise and rounding error."""
    _search_fraction: float = field(default=MAX_SEARCH_FRACTION, init=False)
    _random_probes: list[tuple[Tensor, Tensor]] = field(default_factory=list, init=False)
    _impulse_responses: dict[int, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def from_problem(
        cls,
        problem: InverseProblem,
        respond: Callable[[Tensor], QueryDesign[Tensor]],
        tolerance: Tensor,
        max_directions: float,
        counter: QueryCounter,
    ) -> Self:
        """Return the map from the latent of `problem` to its fitted outputs."""
        unknown, measurement = problem.unknown, problem.measurement
        return cls(
            respond,
            tuple(unknown.shape),
            tuple(measurement.shape),
            tolerance,
            max_directions,
            measurement.fitted.index,
            measurement.is_complex,
            part_shapes=tuple(tuple(part.shape) for part in unknown.parts) if unknown.parts[1:] else (),
            counter=counter,
        )

    @property
    def input_size(self) -> int:
        return math.prod(self.shape)

    @property
    def output_size(self) -> int:
        return len(self.tolerance)

    @property
    def device(self) -> torch.device:
        return self.tolerance.device

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return self.part_shapes or (self.shape,)

    @property
    def is_linear_on_grid(self) -> bool:
        """Whether the map is linear and its input is a single array."""
        return not self.nonlinearity and not self.part_shapes

    @property
    def remaining_queries(self) -> float:
        return min(self.max_directions, self._search_fraction * self.input_size) - self.query_count

    @property
    def inverse_tolerance(self) -> Tensor:
        return 1 / self.tolerance

    @property
    def output_grid(self) -> Shape:
        """The shape of the real output. A complex one has a last axis of length two."""
        return (*self.output_shape, 2) if self.is_complex else tuple(self.output_shape)

    @property
    def response_indices(self) -> Tensor:
        """Each response's index in the flattened `output_grid`."""
        if (indices := self.output_indices) is None:
            return torch.arange(self.output_size, device=self.device)
        return torch.stack([2 * indices, 2 * indices + 1], 1).flatten() if self.is_complex else indices

    @contextmanager
    def lift_search_limit(self) -> Iterator[None]:
        """Suspend MAX_SEARCH_FRACTION, so that only `max_directions` limits the queries."""
        previous, self._search_fraction = self._search_fraction, math.inf
        try:
            yield
        finally:
            self._search_fraction = previous

    def build_index_grid(self) -> Tensor:
        """Return the flat index of each input element, as an array of `shape`."""
        return torch.arange(self.input_size, device=self.device).view(self.shape)

    def build_zero_directions(self, count: int) -> Tensor:
        return self.tolerance.new_zeros(count, self.input_size, dtype=torch.float64)

    def draw_uniform_directions(self, count: int, rng: torch.Generator) -> Tensor:
        return 2 * draw_uniform(self.build_zero_directions(count), rng) - 1

    def query_directions(self, directions: Tensor) -> QueryDesign[Tensor]:
        """Return the responses to `directions`, retrying failed rows once if the budget allows."""
        if len(directions) > self.remaining_queries:
            raise BudgetExhausted
        self.query_count += len(directions)
        responses = (yield from self.respond(directions)).double()
        failed = responses[:, 0].isnan().nonzero()[:, 0]
        if 0 < len(failed) <= self.remaining_queries:
            self.query_count += len(failed)
            responses[failed] = (
                yield from self.respond(RETRY_SCALE * directions[failed])
            ).double() / RETRY_SCALE
        return responses

    def query_dropping_failures(self, directions: Tensor) -> QueryDesign[tuple[Tensor, Tensor]]:
        """Return the `directions` that succeeded and their responses. Raise BudgetExhausted if none did."""
        responses = yield from self.query_directions(directions)
        succeeded = ~responses[:, 0].isnan()
        if not bool(succeeded.any()):
            raise BudgetExhausted
        return directions[succeeded], responses[succeeded]

    def query_random_directions(self, count: int, rng: torch.Generator) -> QueryDesign[tuple[Tensor, Tensor]]:
        """Return at least `count` directions of independent entries and their responses, reusing old ones."""
        while (missing_count := count - sum(len(directions) for directions, _ in self._random_probes)) > 0:
            entries = self.draw_uniform_directions(missing_count, rng)
            self._random_probes.append(
                (yield from self.query_dropping_failures((entries + entries.sign()) / 2))
            )
        directions, responses = (torch.cat(column) for column in zip(*self._random_probes, strict=True))
        self._random_probes = [(directions, responses)]
        return directions, responses

    def query_impulses(self, indices: Tensor) -> QueryDesign[Tensor]:
        """Return the responses to the elements at `indices` of the flattened input, reusing old ones."""
        if new := sorted(set(indices.tolist()) - set(self._impulse_responses)):
            directions = self.build_zero_directions(len(new)).scatter_(
                1, indices.new_tensor(new)[:, None], 1.0
            )
            responses = yield from self.query_directions(directions)
            self._impulse_responses.update(zip(new, responses, strict=True))
        return torch.stack([self._impulse_responses[index] for index in indices.tolist()])

    def compute_error_ratio(
        self, predicted: Tensor, responses: Tensor, tolerance_scale: float = 1.0, relative_error: float = 0.0
    ) -> float:
        """Return the error of `predicted` divided by the allowed error.

        That is `tolerance_scale` tolerances, plus noise, rounding error and `relative_error` of `responses`.
        """
        scaled = responses * self.inverse_tolerance
        rounding = (ROUNDING_ERROR + relative_error) * (
            scaled.abs() + scaled.square().mean(1, keepdim=True).sqrt()
        )
        allowed = tolerance_scale + 2 * self.noise_std + rounding + 1e-300
        squares = ((predicted * self.inverse_tolerance - scaled) / allowed).square().nan_to_num(math.inf)
        worst_row, worst_output = float(squares.mean(1).max()), float(squares.mean(0).max())
        return math.sqrt(max(worst_row, worst_output / MAX_OUTPUT_ERROR_RATIO**2))

    def validate_operator(
        self, operator: LinearOperator, rng: torch.Generator, relative_error: float = 0.0
    ) -> QueryDesign[bool]:
        """Return True if `operator` predicts two new queries: one white direction and one smooth one."""
        directions = torch.cat(
            [self.draw_uniform_directions(1, rng), draw_smooth_directions(1, self.shape, rng)]
        )
        directions, responses = yield from self.query_dropping_failures(directions)
        predicted = operator.apply(directions)
        is_valid = self.compute_error_ratio(predicted, responses, relative_error=relative_error) <= 1
        self.is_approximate = is_valid and self.compute_error_ratio(predicted, responses, 0) > 1
        return is_valid


def draw_smooth_directions(count: int, shape: Shape, rng: torch.Generator) -> Tensor:
    """Draw directions with most of their energy at low frequencies, along which small errors accumulate."""
    dims = tuple(range(-len(shape), 0))
    noise = draw_normal(torch.empty(count, *shape, dtype=torch.float64, device=rng.device), rng)
    wavenumbers = torch.meshgrid(
        [torch.fft.fftfreq(n, 1 / n, device=rng.device) for n in shape], indexing="ij"
    )
    amplitude = (1 + torch.stack(wavenumbers).square().sum(0)) ** -(0.25 + len(dims) / 4)
    fields = torch.fft.ifftn(torch.fft.fftn(noise, dim=dims) * amplitude, dim=dims).real.flatten(1)
    return normalize_peak(
        fields - fields.mean(1, keepdim=True) + fields.square().mean(1, keepdim=True).sqrt()
    )
