"""The table of corrections. The first that supports a request is applied."""

from zoapmc.inference.corrections.block_cg import BLOCK_CG
from zoapmc.inference.corrections.correction import Correction, CorrectionRequest
from zoapmc.inference.corrections.iterative_smoother import ENSEMBLE_ITERATION, JACOBIAN_ITERATION
from zoapmc.inference.corrections.rejection import REJECTION
from zoapmc.inference.corrections.simulator_corrected_diffusion import SIMULATOR_CORRECTED_DIFFUSION

CORRECTIONS = (REJECTION, BLOCK_CG, SIMULATOR_CORRECTED_DIFFUSION, ENSEMBLE_ITERATION, JACOBIAN_ITERATION)


def select_correction(request: CorrectionRequest) -> Correction | None:
    return next((correction for correction in CORRECTIONS if correction.supports(request)), None)
