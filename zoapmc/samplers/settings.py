"""The keys of the `zo-apmc` sampler, as its estimators receive them."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveInt

from zoapmc.blackbox.problem import Problem
from zoapmc.samplers.sampler import SamplerSpec, get_default_sample_count
from zoapmc.spec import Positive


class ZoApmcSettings(SamplerSpec):
    holds_outputs: ClassVar[bool] = True
    estimator: Literal["secant", "page", "exact"] | None = None
    """By default `secant`, the surrogate sampler, or `page` for a scalar output of many unknowns."""
    steps: Annotated[int, Field(ge=2)] | None = None
    probe_size: Positive | None = None

    max_memory_gb: Positive = 2.0
    sparse: bool = True

    p: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch: PositiveInt | None = None
    small_batch: PositiveInt | None = None
    step_size: Positive | None = None
    sigma_max: Positive | None = None
    sigma_min: Positive | None = None
    alpha: Positive | None = None
    decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    true_gradients: bool = False

    @property
    def needs_gradients(self) -> bool:
        return self.estimator == "exact" or self.true_gradients

    def get_default_sample_count(self, problem: Problem) -> int:
        return get_default_sample_count(
            problem.unknown.size, bool(problem.prior and problem.prior.is_network)
        )
