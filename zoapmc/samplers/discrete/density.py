"""The unnormalised log density log R of a problem, evaluated with as few queries as possible."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.known_target import KnownTarget
from zoapmc.blackbox.problem import Problem
from zoapmc.formats.state import renamed_from, stored
from zoapmc.samplers.discrete import pairwise
from zoapmc.samplers.discrete.buffers import EvaluatedStates
from zoapmc.samplers.discrete.pairwise import PairwiseModel

CACHE_SLOT_COUNT = 262_139
"""A prime, since the slot is the hash modulo this."""
MAX_PAIRWISE_FEATURES = 2048
"""The largest pairwise model, in sites × (categories − 1)."""
MAX_ATTEMPTS = 4


@renamed_from("Answered")
@stored
class EvaluationCache:
    """A direct-mapped cache of log R, keyed by a 64-bit hash of the state."""

    keys: np.ndarray
    values: np.ndarray

    @classmethod
    def create_empty(cls) -> "EvaluationCache":
        return cls(np.zeros(CACHE_SLOT_COUNT, np.uint64), np.full(CACHE_SLOT_COUNT, np.nan))


def get_default_budget(problem: Problem) -> float:
    """Return the budget of a job without `max_queries`, by how expensive a query is likely to be."""
    backend = problem.optional_simulator and problem.simulator.backend
    if not backend or isinstance(backend, KnownTarget):
        return torch.inf
    if backend.is_function:
        return 4_000_000 if backend.batched else 400_000
    return 20_000


class TargetDensity:
    """The log-prior minus the misfit, for uint8 states. NaN where a query fails or the budget is spent."""

    def __init__(
        self, problem: Problem, cache: EvaluationCache | None = None, model: PairwiseModel | None = None
    ) -> None:
        self.problem, self.model, self.prior = problem, model, problem.unknown.discrete_prior
        self.cache = cache and EvaluationCache(cache.keys.copy(), cache.values.copy())
        self.base = self.prior.network if self.prior else None
        self.size = problem.unknown.size, problem.unknown.latent_category_count or 2
        self.salt = np.random.default_rng(0).integers(1 << 64, size=problem.unknown.size, dtype=np.uint64)

    @property
    def remaining_queries(self) -> float:
        simulator = self.problem.optional_simulator
        if not simulator:
            return torch.inf
        return (
            simulator.remaining_queries
            if simulator.max_queries
            else min(
                simulator.remaining_queries, max(0, get_default_budget(self.problem) - simulator.queries)
            )
        )

    @property
    def remaining(self) -> float:
        """How many more states can be evaluated."""
        return torch.inf if self.model else self.remaining_queries

    def __call__(self, x: Tensor) -> Tensor:
        if self.model:
            return self.model(x)
        if not self.cache:
            return self._query_log_r(x)
        hashes = x.cpu().numpy().astype(np.uint64) @ self.salt
        keys, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        slots = keys % CACHE_SLOT_COUNT
        values = np.where(self.cache.keys[slots] == keys, self.cache.values[slots], np.nan)
        if (new := np.isnan(values)).any():
            values[new] = self._query_log_r(x[first[new]]).cpu().numpy()
            self.cache.keys[slots], self.cache.values[slots] = keys, values
        return torch.from_numpy(values[inverse]).to(x.device)

    def evaluate_states(self, x: Tensor) -> EvaluatedStates:
        states = EvaluatedStates.from_log_r(x, self(x))
        return replace(states, log_base=self._compute_log_prior(x)) if self.base else states

    def _query_log_r(self, x: Tensor) -> Tensor:
        """Return log R, by one query for each state."""
        return self._query_log_likelihood(x, attempts=1) + self._compute_log_prior(x)

    def _query_outputs(self, x: Tensor, attempts: int) -> Tensor:
        simulator = self.problem.simulator
        queried = x[: int(min(len(x), self.remaining_queries))]
        outputs = simulator(queried.long()).double()
        outputs = torch.nn.functional.pad(outputs, (0, 0, 0, len(x) - len(queried)), value=torch.nan)
        if attempts > 1 and (failed := outputs.isnan().any(1)).any():
            outputs[failed] = self._query_outputs(x[failed], attempts - 1)
        return outputs

    def _query_log_likelihood(self, x: Tensor, attempts: int = MAX_ATTEMPTS) -> Tensor:
        if not self.problem.optional_simulator:
            return x.new_zeros(len(x), dtype=torch.float64)
        return -self.problem.likelihood.compute_misfit(self._query_outputs(x, attempts))

    def _query_residuals(self, x: Tensor) -> Tensor:
        return self.problem.likelihood.compute_residual(self._query_outputs(x, MAX_ATTEMPTS))

    def _compute_log_prior(self, x: Tensor) -> Tensor:
        return self.prior.log_prob(x.long()) if self.prior else x.new_zeros(len(x), dtype=torch.float64)

    def detect_model_degree(self, rng: torch.Generator) -> int | None:
        """Return 1 if the residuals are a sum over sites, 2 if log R is pairwise, else None.

        A degree whose fit would exceed the budget is not tested.
        """
        if (
            self.base
            or pairwise.count_features(*self.size) > MAX_PAIRWISE_FEATURES
            or not pairwise.has_degree(self._compute_log_prior, *self.size, 2, rng)
        ):
            return None
        functions: dict[int, pairwise.Function] = {2: self._query_log_likelihood}
        if self.problem.optional_simulator and self.problem.likelihood.is_quadratic:
            functions[1] = self._query_residuals
        for degree, function in sorted(functions.items()):
            is_affordable = pairwise.count_queries(*self.size, degree) <= 0.95 * self.remaining_queries
            if is_affordable and pairwise.has_degree(function, *self.size, degree, rng):
                return degree
        return None

    def find_model(self, rng: torch.Generator) -> PairwiseModel | None:
        match self.detect_model_degree(rng):
            case 1:
                model = pairwise.fit_to_residuals(self._query_residuals, *self.size, rng.device)
            case 2:
                model = pairwise.fit_to_values(self._query_log_likelihood, *self.size, rng.device)
            case _:
                return None
        if self.prior:
            model += pairwise.fit_to_values(self._compute_log_prior, *self.size, rng.device)
        return model if (model.fields.sum() + model.couplings.sum()).isfinite() else None

    def confirms_model(self, x: Tensor) -> bool:
        """Return True if queries agree with the model at as many rows of `x` as the budget allows."""
        assert self.model
        x = x[: int(min(len(x), self.remaining_queries))]
        truth = self._query_log_likelihood(x) + self._compute_log_prior(x)
        agrees = (truth - self.model(x)).abs() < 5 * pairwise.TOLERANCE
        return bool((agrees | (truth.isnan() & (self.remaining_queries == 0))).all())


class FlatDensity(TargetDensity):
    """Replaces the target while training is timed, so that this takes no query."""

    def __call__(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), dtype=torch.float64)
