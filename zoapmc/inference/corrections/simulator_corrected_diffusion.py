"""A guided diffusion that queries every chain at every level, for samples that one Jacobian cannot fit.

Fields of a few facies are such a case: samples lie far apart, so no small correction makes one fit. The
Jacobian stays shared, but at each level a chain's model passes through the true output of its last estimate.
The model's error then shrinks with the level.
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from zoapmc.inference.annealing import AnnealingSchedule
from zoapmc.inference.checks import check_exactness
from zoapmc.inference.corrections.correction import Corrected, Correction, CorrectionRequest
from zoapmc.inference.guided_denoiser import GuidedDenoiser
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import Posterior
from zoapmc.models.model import Model
from zoapmc.queries import Probes, QueryDesign

DEFAULT_LEVEL_COUNT = 80
MIN_LEVEL_COUNT = 20
MAX_SIGMA = 8.0
MIN_SIGMA = 0.15
"""The range of the levels, in standard deviations of an element under the prior."""
RELAXATION = 0.7
"""The fraction of each prediction error that moves the model. A stale Jacobian would otherwise overshoot."""
INEXACT_REASON = (
    "One Jacobian does not describe the simulator, so true queries steered each sample until it fitted. "
    "They all start from one mode, and may spread too little."
)


def count_levels(query_count: float, sample_count: int) -> int:
    """Return the number of levels that `query_count` pays for, or 0 if they are too few."""
    level_count = int(min(2 * DEFAULT_LEVEL_COUNT, query_count / sample_count))
    return level_count if level_count >= MIN_LEVEL_COUNT else 0


def _supports(request: CorrectionRequest) -> bool:
    is_affordable = count_levels(request.budget.remaining, request.sample_count) > 0
    return request.has_poor_fit and request.jacobian is not None and is_affordable


def _diffuse(request: CorrectionRequest) -> QueryDesign[Corrected]:
    """Run the diffusion chains, correcting the model by simulator queries.

    Each chain returns its last estimate that fits, or else its best.
    """
    problem, surrogate, count = request.problem, request.sampling.surrogate, request.sample_count
    level_count, variance = (
        count_levels(request.budget.remaining, count),
        problem.prior.spectrum.variance.mean(),
    )
    sampling = replace(
        request.sampling, count=count, level_count=level_count, is_draft=False, initial_scale=MAX_SIGMA
    )
    anneal, stage, error_variance = (
        AnnealingSchedule.from_request(sampling),
        surrogate.affine_stage,
        surrogate.model.error_variance,
    )
    assert error_variance is not None
    sigmas = (math.sqrt(variance) * np.geomspace(MAX_SIGMA, MIN_SIGMA, level_count + 1)).tolist()
    z, momentum = (
        anneal.origin + sigmas[0] * anneal.draw_noise(problem.input_size),
        anneal.draw_noise(problem.input_size),
    )
    best, best_outputs, best_chi2 = stage.point, stage.output, stage.point.new_full((count, 1), math.inf)
    for sigma, next_sigma in pairwise(sigmas):
        model = Model((stage,), error_variance=error_variance * (sigma**2 / variance).clamp(max=1))
        estimate = (
            GuidedDenoiser(anneal, SurrogateLikelihood(problem, model), None, sigma)
            .denoise(z)
            .posterior.double()
        )
        # The model treats this clipping as part of the simulator, so the other elements compensate for it.
        training_range = problem.unknown.training_range
        x = problem.unknown.clip(estimate.clamp(*training_range) if training_range else estimate)
        outputs, predicted = (yield Probes(x)), model.predict(estimate)
        stage = replace(
            stage, point=estimate, output=predicted + RELAXATION * (outputs - predicted).nan_to_num(0)
        )

        chi2 = problem.likelihood.compute_chi2(outputs)[:, None]
        is_better = chi2 <= best_chi2.clamp(min=1)
        best, best_outputs = x.where(is_better, best), outputs.where(is_better, best_outputs)
        best_chi2 = best_chi2.fmin(chi2)
        z, momentum = anneal.advance_level(z, momentum, x.to(z.dtype), sigma, next_sigma)
    return Corrected(
        Posterior(best, (check_exactness(INEXACT_REASON),), method="tracked diffusion"), (), best_outputs
    )


SIMULATOR_CORRECTED_DIFFUSION = Correction(_supports, _diffuse)
