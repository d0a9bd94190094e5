"""A few parameters of a linear operator, such as a blur's width, beside an image with a learned prior.

A guided chain fixes such a parameter early, from a rough image, and then draws an image that agrees with it.
So chains are closer to each other than to the truth. A parametric bootstrap (Efron and Tibshirani 1993,
section 6.5) measures that error, by chains on synthetic data from prior images and known parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoapmc.inference.annealing import AnnealingSchedule, draw_prior
from zoapmc.inference.guided_chains import run_guided_chains
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.inference.methods.guided_diffusion import BLIND_REASON
from zoapmc.models.model import Model
from zoapmc.models.stage import Stage
from zoapmc.models.stages.parametric import PARAMETER_HALF_WIDTH, ParametricLinearStage
from zoapmc.numerics.linalg import draw_normal, resample
from zoapmc.problem.inverse_problem import InverseProblem

REPLICATE_COUNT = 12
"""The chains on synthetic data."""
ESTIMATE_CHAIN_COUNT = 4
"""The chains on the real data that give the point estimate."""
MAX_ESTIMATE_LEVEL_COUNT = 30
CANDIDATES_PER_SAMPLE = 256
BISECTION_STEP_COUNT = 40


@dataclass(frozen=True)
class _FunctionStage(Stage):
    function: Callable[[Tensor], Tensor]

    @property
    def name(self) -> str:
        return "function"

    def apply(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)


def _supports(request: SamplingRequest) -> bool:
    surrogate = request.surrogate
    if request.is_draft or not (request.problem.optional_prior and surrogate.likelihood.is_quadratic):
        return False
    stage = next(iter(surrogate.model.stages), None)
    is_parameter = ~request.problem.prior.is_learned
    return isinstance(stage, ParametricLinearStage) and torch.equal(stage.is_parameter, is_parameter)


def _sample(request: SamplingRequest) -> Posterior:
    """Fix each chain's parameters at a bootstrap draw, and sample its image.

    Every chain is kept. Costs are biased towards some parameters, so selection would narrow their spread.
    """
    problem, surrogate, anneal = request.problem, request.surrogate, AnnealingSchedule.from_request(request)
    coarse_anneal = replace(anneal, level_count=min(anneal.level_count, MAX_ESTIMATE_LEVEL_COUNT))
    parameters = _draw_stratified(request, *_estimate_distribution(surrogate, coarse_anneal))

    def fix_parameters(x: Tensor) -> Tensor:
        return x.where(problem.prior.is_learned, parameters.to(x.dtype))

    fixed = _replace_prediction(surrogate, lambda x: surrogate.model.predict(fix_parameters(x)))
    return Posterior(problem.project_to_bounds(fix_parameters(run_guided_chains(anneal, fixed).x)))


def _replace_prediction(
    surrogate: SurrogateLikelihood, predict: Callable[[Tensor], Tensor]
) -> SurrogateLikelihood:
    model = Model((_FunctionStage(predict),), error_variance=surrogate.model.error_variance)
    return replace(surrogate, model=model)


def _estimate_distribution(
    surrogate: SurrogateLikelihood, anneal: AnnealingSchedule
) -> tuple[Tensor, Tensor]:
    """Return the mean of the parameters' features, and a factor of their covariance."""
    problem = surrogate.problem
    chains = run_guided_chains(replace(anneal, count=ESTIMATE_CHAIN_COUNT), surrogate)
    estimates = _compute_features(problem, chains.x)
    errors = _simulate_errors(surrogate, anneal, _invert_features(problem, estimates.mean(0, keepdim=True)))
    # The predictive variance of Student's t, which includes the uncertainty of the errors' mean.
    inflation = (1 + 1 / REPLICATE_COUNT) * (REPLICATE_COUNT - 1) / (REPLICATE_COUNT - 3)
    # The real image may be less informative than the synthetic ones. Only its own chains show that.
    variances, axes = torch.linalg.eigh(torch.atleast_2d(inflation * errors.T.cov() + estimates.T.cov()))
    return estimates.mean(0) - errors.mean(0), axes * variances.clamp(min=0).sqrt()


def _simulate_errors(surrogate: SurrogateLikelihood, anneal: AnnealingSchedule, parameters: Tensor) -> Tensor:
    """Return the feature errors of chains on synthetic data, made from prior images and `parameters`."""
    problem, predict = surrogate.problem, surrogate.model.predict
    images = draw_prior(problem.prior, REPLICATE_COUNT, anneal.rng, anneal.level_count)
    truths = anneal.clip(images.where(problem.prior.is_learned, parameters))
    outputs = predict(truths)
    synthetic_data = outputs + draw_normal(outputs, anneal.rng) / problem.likelihood.compute_whitener(
        problem.data
    )
    shifted = _replace_prediction(
        surrogate, lambda x: predict(x) + (problem.data - synthetic_data).to(x.dtype)
    )
    chains = run_guided_chains(replace(anneal, count=REPLICATE_COUNT), shifted)
    return _compute_features(problem, chains.x) - _compute_features(problem, truths)


def _draw_stratified(request: SamplingRequest, mean: Tensor, covariance_factor: Tensor) -> Tensor:
    """Return latent rows whose parameters are stratified draws of a Gaussian, truncated to their range."""
    problem, count, rng = request.problem, request.count, request.rng
    candidates = mean + draw_normal(mean.expand(CANDIDATES_PER_SAMPLE * count, -1), rng) @ covariance_factor.T
    feature_range = _compute_features(problem, _get_parameter_range(problem))
    violations = (candidates - candidates.clamp(*feature_range)).norm(dim=1)
    accepted = candidates[violations <= violations.kthvalue(count).values]
    accepted = accepted[(accepted @ covariance_factor[:, -1]).argsort()]
    return _invert_features(problem, accepted[resample(torch.zeros_like(accepted[:, 0]), rng, count)])


def _get_parameter_range(problem: InverseProblem) -> Tensor:
    """Return the two latent rows between which the operator is interpolated."""
    half_width = PARAMETER_HALF_WIDTH * ~problem.prior.is_learned
    return problem.unknown.clip(problem.prior.mean + torch.stack([-half_width, half_width]))


def _compute_features(problem: InverseProblem, x: Tensor) -> Tensor:
    """Return the parameters' features, whose errors, unlike the latent's, do not grow near a bound."""
    return problem.unknown.compute_features(x)[:, ~problem.prior.is_learned]


def _invert_features(problem: InverseProblem, features: Tensor) -> Tensor:
    """Return latent rows whose parameters have `features`, by bisection."""
    is_parameter = (~problem.prior.is_learned).repeat(len(features), 1)
    lower, upper = _get_parameter_range(problem)[:, None].repeat(1, len(features), 1).unbind()
    for _ in range(BISECTION_STEP_COUNT):
        midpoint = (lower + upper) / 2
        is_below = is_parameter.masked_scatter(is_parameter, _compute_features(problem, midpoint) < features)
        lower, upper = midpoint.where(is_below, lower), upper.where(is_below, midpoint)
    return lower


PARAMETRIC_BOOTSTRAP = SamplingMethod("parametric bootstrap", _supports, _sample, BLIND_REASON)
