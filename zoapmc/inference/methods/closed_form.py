"""Exact samples under a Gaussian prior and a quadratic misfit, by Matheron's rule (Wilson et al. 2021).

Each prior draw is conditioned on its own perturbed data. Draws outside the bounds are rejected.
"""

import torch
from torch import Tensor

from zoapmc.inference.conditioning import GaussianConditioning, can_condition_prior, condition_prior
from zoapmc.inference.method import Posterior, SamplingMethod, SamplingRequest
from zoapmc.numerics.devices import compute_chunk_rows
from zoapmc.numerics.linalg import draw_normal

MAX_DRAWS_PER_SAMPLE = 20
"""Rejection is abandoned once its acceptance rate is below the inverse of this."""


def is_linear_gaussian(request: SamplingRequest) -> bool:
    return request.surrogate.is_quadratic and can_condition_prior(request.surrogate)


def draw_conditioned(request: SamplingRequest, conditioning: GaussianConditioning) -> Tensor:
    """Draw `request.count` samples without bounds, in chunks because each has noise for every output."""
    surrogate, rng, chunks = request.surrogate, request.rng, []
    stage = surrogate.affine_stage
    chunk_rows = 8 * compute_chunk_rows(len(stage.output), rng.device)
    for start in range(0, request.count, chunk_rows):
        row_count = min(chunk_rows, request.count - start)
        noise = draw_normal(surrogate.shared_residual.residual.expand(row_count, -1), rng)
        perturbed = surrogate.linearize_shared(stage.point[None], stage.output[None], noise)
        chunks.append(conditioning.update(request.problem.prior.draw(row_count, rng), perturbed))
    return torch.cat(chunks)


def _sample(request: SamplingRequest) -> Posterior | None:
    conditioning, accepted = condition_prior(request.surrogate), []
    assert conditioning
    for attempt in range(1, 4 * MAX_DRAWS_PER_SAMPLE):
        x = draw_conditioned(request, conditioning)
        accepted.append(x[(request.problem.unknown.clip(x) == x).all(1)])
        if (accepted_count := sum(map(len, accepted))) >= request.count:
            return Posterior(torch.cat(accepted)[: request.count])
        if accepted_count + 2 < attempt * request.count / MAX_DRAWS_PER_SAMPLE:
            break
    return None


CLOSED_FORM = SamplingMethod("closed form", is_linear_gaussian, _sample)
