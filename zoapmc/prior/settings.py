"""The settings of the sampling code that depend on how a prior is represented."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class SamplingSettings:
    """Supplied by the prior, so that an analytic denoiser can be sampled exactly as a network is."""

    is_expensive: bool
    """Whether a denoiser evaluation is slow, so that only a few chains are affordable."""
    level_count: int
    """The default number of noise levels of a posterior diffusion."""
    clips_at_bounds: bool
    """Whether samples may lie on the bounds, as a black background does. Otherwise the bounds truncate."""
    max_model_error: float | None
    """The mean squared error of an output, in noise units, that the prior's own error hides. None for an
    exact prior, under which a model is tested by importance weights."""
    prior_level_count: int
    """The default number of noise levels of a prior draw."""
    initial_sigma_factor: float
    """The highest noise level, in units of the prior's largest standard deviation."""
    min_sigma: float
    """A floor on the lowest noise level."""
    uses_single_precision: bool
    """Whether chains are in float32 whatever their size."""
    temperature: float
    """The temperature of Langevin steps. A trained denoiser removes slightly too much, which those steps
    compound into oversmoothed samples (Karras et al. 2022, section 4)."""
    max_langevin_time: float
    """The largest sum of the Langevin strides. A network's scores at different levels are inconsistent, so
    its samples would drift as that sum grows."""
    terminal_noise_fraction: float
    """The fraction of the last level's noise that a sample keeps. A half gives a wide Gaussian its exact
    variance. Without any, a network's samples of a flat background would be closer to each other than to the
    truth, because the network's own error is about as large."""
    has_exact_terminal_step: bool
    """Whether the denoiser is accurate at the last level, so that prior draws and guided diffusions end from
    its estimate, and not from `terminal_noise_fraction`."""
    adds_noise_to_observed_coordinates: bool
    """Whether the denoiser needs noise of its full level in every direction. A network that is given less
    returns a smooth image."""
    uses_informed_estimate: bool
    """Whether a guided diffusion moves the denoiser's input towards the data, under a quadratic misfit."""
    weights_modes: bool
    """Whether a diffusion runs additional chains to estimate the weights of separate modes."""


ANALYTIC_SETTINGS = SamplingSettings(
    is_expensive=False,
    level_count=200,
    clips_at_bounds=False,
    max_model_error=None,
    prior_level_count=200,
    initial_sigma_factor=20.0,
    min_sigma=0.0,
    uses_single_precision=False,
    temperature=1.0,
    max_langevin_time=math.inf,
    terminal_noise_fraction=0.5,
    has_exact_terminal_step=True,
    adds_noise_to_observed_coordinates=False,
    uses_informed_estimate=False,
    weights_modes=True,
)
NETWORK_SETTINGS = SamplingSettings(
    is_expensive=True,
    level_count=100,
    clips_at_bounds=True,
    max_model_error=0.18,
    prior_level_count=60,
    initial_sigma_factor=1.5,
    min_sigma=0.004,
    uses_single_precision=True,
    temperature=1.03,
    max_langevin_time=100.0,
    terminal_noise_fraction=0.3,
    has_exact_terminal_step=False,
    adds_noise_to_observed_coordinates=True,
    uses_informed_estimate=True,
    weights_modes=False,
)
