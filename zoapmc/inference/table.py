"""The sampling methods in order of preference. None of them can reach the simulator."""

from collections.abc import Iterator
from dataclasses import replace

from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.inference.methods.closed_form import CLOSED_FORM
from zoapmc.inference.methods.ensemble_smoother import ENSEMBLE_SMOOTHER
from zoapmc.inference.methods.guided_diffusion import GUIDED_DIFFUSION
from zoapmc.inference.methods.linear_diffusion import LINEAR_DIFFUSION
from zoapmc.inference.methods.monte_carlo import MONTE_CARLO
from zoapmc.inference.methods.parametric_bootstrap import PARAMETRIC_BOOTSTRAP
from zoapmc.inference.methods.penalized_hmc import PENALIZED_HMC
from zoapmc.inference.methods.randomized_maximum_likelihood import RANDOMIZED_MAXIMUM_LIKELIHOOD
from zoapmc.result import Check

SAMPLING_METHODS: tuple[SamplingMethod, ...] = (
    ENSEMBLE_SMOOTHER,
    CLOSED_FORM,
    MONTE_CARLO,
    RANDOMIZED_MAXIMUM_LIKELIHOOD,
    PENALIZED_HMC,
    LINEAR_DIFFUSION,
    PARAMETRIC_BOOTSTRAP,
    GUIDED_DIFFUSION,
)


def sample_posterior(request: SamplingRequest) -> Posterior:
    """Sample by the first method that supports `request` and returns a result."""
    for method in find_supporting_methods(request):
        if posterior := method.sample(request):
            reason = (
                method.inexact_reason(request) if callable(method.inexact_reason) else method.inexact_reason
            )
            inexact_checks = (Check("inexact_route", 1, 0, reason),) if reason else ()
            return replace(posterior, method=method.name, checks=(*posterior.checks, *inexact_checks))
    raise NotImplementedError(f"No sampling method supports the model '{request.surrogate.model.name}'")


def find_supporting_methods(request: SamplingRequest) -> Iterator[SamplingMethod]:
    has_steps = bool(request.problem.optional_prior and request.surrogate.likelihood_table)
    return (
        method
        for method in SAMPLING_METHODS
        if (method.supports_steps or not has_steps) and method.supports(request)
    )
