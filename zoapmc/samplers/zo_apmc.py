"""The choice of the `zo-apmc` sampler's estimator."""

from functools import cached_property
from typing import Any

import torch

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError
from zoapmc.problem.noise import ScalarMisfit
from zoapmc.samplers.cost_estimate import CostEstimate
from zoapmc.samplers.page.langevin import Langevin, LangevinState
from zoapmc.samplers.prior import PriorSampler
from zoapmc.samplers.sampler import Draws, Sampler, Status
from zoapmc.samplers.settings import ZoApmcSettings
from zoapmc.samplers.surrogate.loop import SurrogateSampler

PAGE_KEYS = (
    "p",
    "batch",
    "small_batch",
    "step_size",
    "sigma_max",
    "sigma_min",
    "alpha",
    "decay",
    "true_gradients",
)
MAX_SCALAR_INPUT_SIZE = 20
"""The most unknowns for which a surrogate of a scalar output takes fewer queries than `page`."""


class ZoApmcSpec(ZoApmcSettings):
    def build(self, problem: Problem) -> Sampler[Any]:
        if problem.unknown.latent_category_count:
            raise JobError(
                "zo-apmc samples continuous unknowns. For categories, use type: discrete-diffusion"
            )
        if not problem.optional_simulator:
            return PriorSampler(problem, self)
        if self.estimator == "page":
            return Langevin(problem, self)
        if isinstance(problem.likelihood, ScalarMisfit):
            return self._build_scalar_sampler(problem)
        if specified_keys := self._list_specified_keys(PAGE_KEYS):
            raise JobError(f"sampler.{specified_keys[0]} is a setting of estimator: page")
        return SurrogateSampler(problem, self)

    def _build_scalar_sampler(self, problem: Problem) -> Sampler[Any]:
        is_small = problem.unknown.size <= MAX_SCALAR_INPUT_SIZE and (
            not problem.prior or problem.prior.has_density
        )
        is_learned = is_small and not self._list_specified_keys((*PAGE_KEYS, "steps", "probe_size"))
        if self.estimator and not (self.estimator == "secant" and is_learned):
            raise JobError(
                f"For one number, use estimator: page. secant takes up to {MAX_SCALAR_INPUT_SIZE} unknowns, "
                "with no network prior and none of page's keys, and exact needs an output vector"
            )
        return _CheckpointDispatcher(problem, self) if is_learned else Langevin(problem, self)

    def _list_specified_keys(self, keys: tuple[str, ...]) -> list[str]:
        return [key for key in keys if getattr(self, key) != ZoApmcSpec.model_fields[key].default]


class _CheckpointDispatcher(Sampler[Any]):
    """Runs the surrogate sampler, except on a format 1 checkpoint of `page`, which holds no queries."""

    def __init__(self, problem: Problem, spec: ZoApmcSettings) -> None:
        self.problem, self.spec, self.surrogate = problem, spec, SurrogateSampler(problem, spec)

    @cached_property
    def page(self) -> Langevin:
        return Langevin(self.problem, self.spec)

    def _select_sampler(self, state: object) -> Sampler[Any]:
        return self.page if isinstance(state, LangevinState) else self.surrogate

    def init(self, rng: torch.Generator) -> Any:
        return self.surrogate.init(rng)

    def step(self, state: Any, rng: torch.Generator) -> Any:
        return self._select_sampler(state).step(state, rng)

    def get_status(self, state: Any) -> Status:
        return self._select_sampler(state).get_status(state)

    def get_draws(self, state: Any, rng: torch.Generator) -> Draws:
        return self._select_sampler(state).get_draws(state, rng)

    def extend(self, state: Any) -> Any:
        return self._select_sampler(state).extend(state)

    def estimate_cost(self, rng: torch.Generator) -> CostEstimate:
        return self.surrogate.estimate_cost(rng)
