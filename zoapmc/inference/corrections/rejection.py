"""Rejection sampling by true queries, for a misfit with discontinuities that no smooth model follows."""

from dataclasses import replace

import torch

from zoapmc.inference.checks import RESUME_ADVICE, check_dispersion, compute_dispersion
from zoapmc.inference.corrections.correction import Corrected, Correction, CorrectionRequest
from zoapmc.inference.penalties import compute_penalized_misfit
from zoapmc.numerics.linalg import draw_uniform
from zoapmc.queries import QueryDesign
from zoapmc.result import Check

PROPOSALS_PER_SAMPLE = 4
ENVELOPE_QUANTILE = 0.75
"""A proposal is accepted in proportion to its weight, up to this quantile of the weights."""
EXTRA_PROPOSAL_COUNT = 32
"""Queried beyond the missing samples in each batch, so that few batches are needed."""


def _reject(request: CorrectionRequest) -> QueryDesign[Corrected]:
    """Under an exact model, the first proposals are all accepted."""
    sampling, count, proposals = request.sampling, request.sample_count, request.posterior.samples
    affordable = proposals[: int(min(len(proposals), request.budget.remaining))]
    log_weights, is_accepted = proposals[:0, 0], proposals[:0, 0].bool()
    while (missing_count := count - int(is_accepted.sum())) > 0 and len(is_accepted) < len(affordable):
        points = affordable[len(is_accepted) :][: missing_count + EXTRA_PROPOSAL_COUNT]
        misfits = request.problem.likelihood.compute_misfit((yield points)).nan_to_num(torch.inf, torch.inf)
        log_weights = torch.cat([log_weights, compute_penalized_misfit(sampling, points) - misfits])
        finite = log_weights[log_weights.isfinite()]
        envelope = finite.quantile(ENVELOPE_QUANTILE) if len(finite) else 0
        probabilities = (log_weights[len(is_accepted) :] - envelope).exp()
        is_accepted = torch.cat([is_accepted, draw_uniform(probabilities, sampling.rng) < probabilities])
    accepted = proposals[: len(is_accepted)][is_accepted][:count]
    reason = (
        f"The density is discontinuous or the simulator fails nearby, and too few queries were left to test "
        f"every sample. {RESUME_ADVICE}"
    )
    checks = (
        check_dispersion(compute_dispersion(log_weights[is_accepted]), request.problem.input_size),
        Check("unconfirmed_samples", 1 - len(accepted) / count, 0, reason),
    )
    # Repeated samples are better than untested ones, unless hardly any were accepted.
    spare = (
        accepted.repeat(PROPOSALS_PER_SAMPLE, 1)
        if PROPOSALS_PER_SAMPLE * len(accepted) >= count
        else proposals.flip(0)
    )
    return Corrected(replace(request.posterior, samples=torch.cat([accepted, spare])[:count]), checks)


REJECTION = Correction(lambda request: request.has_discontinuities, _reject)
