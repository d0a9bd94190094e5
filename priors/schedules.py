"""How each family of diffusers schedulers turns a network's output into a denoised image."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoapmc.errors import JobError

DDPM_FAMILY = {
    "DDIMParallelScheduler",
    "DDIMScheduler",
    "DDPMParallelScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "UniPCMultistepScheduler",
}
EDM_FAMILY = {"EDMDPMSolverMultistepScheduler", "EDMEulerScheduler"}
VE_FAMILY = {"ScoreSdeVeScheduler"}


class Scalings(NamedTuple):
    """D(x, σ) = skip·x + output·network(input·x, time)."""

    skip: Tensor
    output: Tensor
    input: Tensor
    time: Tensor


class Schedule(ABC):
    sigma_min: float
    sigma_max: float
    units: tuple[float, float] = (-1.0, 1.0)
    """The value range of an image in network units."""

    @abstractmethod
    def compute_scalings(self, sigma: Tensor) -> Scalings:
        """Return the scalings at `sigma`, each with the shape of `sigma`."""


class DDPM(Schedule):
    def __init__(self, alphas_cumprod: Tensor, prediction: str) -> None:
        alphas = alphas_cumprod.double()
        alphas = alphas[alphas > 0]  # A zero terminal signal-to-noise ratio has no σ.
        self.log_sigmas = ((1 - alphas) / alphas).log() / 2
        self.prediction = prediction
        self.sigma_min = float(self.log_sigmas[0].exp())
        # Cosine schedules end above σ = 10,000, where rounding and network error dominate x - σF.
        self.sigma_max = min(float(self.log_sigmas[-1].exp()), 160.0)

    def compute_scalings(self, sigma: Tensor) -> Scalings:
        table, level = self.log_sigmas.to(sigma), sigma.log()
        below = (torch.bucketize(level, table) - 1).clamp(0, len(table) - 2)
        time = below + ((level - table[below]) / (table[below + 1] - table[below])).clamp(0, 1)
        c, one = (1 + sigma**2).rsqrt(), torch.ones_like(sigma)
        if self.prediction == "epsilon":
            return Scalings(one, -sigma, c, time)
        if self.prediction == "v_prediction":
            return Scalings(c**2, -sigma * c, c, time)
        return Scalings(0 * one, one, c, time)


class VE(Schedule):
    units = (0.0, 1.0)

    def __init__(self, sigma_min: float, sigma_max: float) -> None:
        self.sigma_min, self.sigma_max = sigma_min, sigma_max

    def compute_scalings(self, sigma: Tensor) -> Scalings:
        one = torch.ones_like(sigma)
        return Scalings(one, sigma**2, one, sigma)


class EDM(Schedule):
    def __init__(self, sigma_min: float, sigma_max: float, sigma_data: float, sign: int = 1) -> None:
        self.sigma_min, self.sigma_max, self.sigma_data, self.sign = sigma_min, sigma_max, sigma_data, sign

    def compute_scalings(self, sigma: Tensor) -> Scalings:
        c = (sigma**2 + self.sigma_data**2).rsqrt()
        return Scalings(
            (self.sigma_data * c) ** 2, self.sign * self.sigma_data * sigma * c, c, sigma.log() / 4
        )


def _translate_legacy_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with the current names of keys from early releases, which diffusers now ignores."""
    translated: dict[str, Any] = {}
    if config.get("predict_epsilon") is not None:
        translated["prediction_type"] = "epsilon" if config["predict_epsilon"] else "sample"
    if isinstance(config.get("timesteps"), int):
        translated["num_train_timesteps"] = config["timesteps"]
    defaulted_keys = config.get("_use_default_values", [])
    for key, value in translated.items():
        if config.get(key, value) != value and key not in defaulted_keys:
            raise JobError(
                f"its scheduler has {key} {config[key]!r}, but its older key, predict_epsilon or timesteps, "
                f"means {value!r}; delete the wrong one"
            )
    current = {key: value for key, value in config.items() if key not in ("predict_epsilon", "timesteps")}
    return current | translated | {"_use_default_values": [k for k in defaulted_keys if k not in translated]}


def build_schedule(config: dict[str, Any]) -> Schedule:
    """Return the schedule for `config`, the contents of a `scheduler_config.json`."""
    import diffusers

    # Check the class name: `from_config` accepts any scheduler's config and fills in missing settings.
    name = str(config.get("_class_name"))
    if name not in DDPM_FAMILY | EDM_FAMILY | VE_FAMILY:
        raise JobError(f"its scheduler, {name}, is not of the DDPM, VE or EDM family")
    config = _translate_legacy_keys(config)
    scheduler_class = getattr(diffusers, name)
    scheduler = scheduler_class.from_config(config)
    settings = scheduler.config
    if (
        config.get("rescale_betas_zero_snr")
        and name not in EDM_FAMILY | VE_FAMILY
        and ("rescale_betas_zero_snr" not in inspect.signature(scheduler_class.__init__).parameters)
    ):
        raise JobError(f"it sets rescale_betas_zero_snr, which its scheduler, {name}, would ignore")
    if name in VE_FAMILY:
        return VE(settings.sigma_min, settings.sigma_max)
    if settings.get("use_flow_sigmas") or settings.get("timestep_type") == "continuous":
        raise JobError("schedulers with flow sigmas or continuous timesteps are not supported")
    prediction = settings.prediction_type
    if name in DDPM_FAMILY and prediction in ("epsilon", "v_prediction", "sample"):
        return DDPM(scheduler.alphas_cumprod, prediction)
    if name in EDM_FAMILY and prediction in ("epsilon", "v_prediction"):
        sign = 1 if prediction == "epsilon" else -1
        return EDM(settings.sigma_min, settings.sigma_max, settings.sigma_data, sign)
    raise JobError(f"its prediction_type, '{prediction}', is not supported for {name}")
