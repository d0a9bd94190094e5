"""What a state gives at any time, with no query: samples, checks, diagnostics and warnings."""

import math
from dataclasses import replace

from zoapmc.designs.context import DesignContext
from zoapmc.designs.prior_draws import draw_prior_points
from zoapmc.errors import JobError
from zoapmc.inference.checks import check_model_error
from zoapmc.inference.method import Posterior
from zoapmc.inference.table import sample_posterior
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.result import Check
from zoapmc.samplers.surrogate.fitting import build_request
from zoapmc.samplers.surrogate.state import Diagnostics, SurrogateState

EXPENSIVE_DRAFT_COUNT = 2
EXPENSIVE_DRAFT_LEVEL_COUNT = 45


def get_latest_posterior(context: DesignContext, state: SurrogateState) -> Posterior:
    """Return the latest samples. Before the first round, they are drafts or draws of the prior."""
    if posterior := state.proposal or state.posterior:
        return posterior
    problem, options, outputs = context.problem, context.options, state.dataset.outputs
    if (
        state.phase == "done"
        and not problem.has_residuals
        and not bool(problem.likelihood.compute_misfit(outputs).isfinite().any())
    ):
        raise JobError("The density is zero at every point tried. Give unknown.bounds around its support.")
    count = options.sample_count or options.default_sample_count
    if problem.sampling_settings.is_expensive:
        count = min(count, EXPENSIVE_DRAFT_COUNT)
        context = replace(
            context,
            options=replace(
                options,
                level_count=min(
                    options.level_count or EXPENSIVE_DRAFT_LEVEL_COUNT, EXPENSIVE_DRAFT_LEVEL_COUNT
                ),
            ),
        )
    has_operator = state.jacobian is None or state.jacobian.stored_operator or state.jacobian.traced_operator
    if has_operator and state.get_model():
        return sample_posterior(build_request(context, replace(state, is_draft=True), count))
    return Posterior(draw_prior_points(problem, count, context.rng), method="prior")


def collect_checks(problem: InverseProblem, state: SurrogateState, posterior: Posterior) -> list[Check]:
    if state.phase == "done" and state.posterior:
        return [*state.checks, *state.design_checks, *posterior.checks]
    return [check_model_error(math.nan, problem.max_model_error), *posterior.checks]


def collect_diagnostics(state: SurrogateState, posterior: Posterior) -> Diagnostics:
    diagnostics: Diagnostics = {"surrogate": "none", "route": posterior.method}
    if properties := state.properties:
        diagnostics |= {"linear": properties.is_linear, "repeatable": properties.is_deterministic}
    if state.jacobian:
        diagnostics |= {"passes": 0, "search_rounds": 0, "model_reused": False}
    return diagnostics | state.diagnostics


def collect_warnings(problem: InverseProblem, state: SurrogateState) -> list[str]:
    if state.diagnostics.get("passes"):
        return [check.reason for check in state.checks if not check.passed]
    if not (state.jacobian and state.anchor) or state.jacobian.is_complete:
        return []
    output = problem.data if state.jacobian.properties.is_linear else state.anchor[1]
    if (
        state.jacobian.error_variance is None
        or state.jacobian.compute_relative_error(problem.likelihood, output) <= 1
    ):
        return []
    return [
        f"Only {state.jacobian.rank:,} of {problem.input_size:,} directions were probed, and the data say "
        "something about the others too. Those keep their prior spread; more queries would narrow it."
    ]
