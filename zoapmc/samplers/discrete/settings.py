"""The `sampler` section for `discrete-diffusion` and `discrete-bridge`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from zoapmc.formats.arrays import ArrayFile
from zoapmc.samplers.discrete.design import Kind
from zoapmc.samplers.sampler import SamplerSpec
from zoapmc.spec import Positive

Fraction = Annotated[float, Field(ge=0, le=0.9)]
Reveal = Annotated[
    tuple[PositiveInt, PositiveInt],
    BeforeValidator(lambda value: (value, value) if isinstance(value, int) else value),
    AfterValidator(lambda pair: (min(pair), max(pair))),
]


class LearnedSettings(SamplerSpec):
    """An omitted key gets a default that depends on the problem."""

    updates: PositiveInt | None = None
    batch: Annotated[int, Field(ge=8, le=65_536)] | None = None
    rate: Annotated[Positive, Field(le=1)] | None = None
    width: Annotated[int, Field(ge=1, le=4096)] | None = None
    chains: Annotated[int, Field(ge=2, le=65_536)] | None = None
    mcmc: Literal["hamming-ball", "categorical", "swendsen-wang", "none"] | None = None
    anneal: Fraction | None = None
    """The fraction of training over which the target is annealed."""
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    stickiness: Annotated[Positive, Field(le=20)] | None = None
    """With `steps`, the uniform kernel's reference chain."""


class DiscreteSettings(LearnedSettings):
    network: Kind | None = None
    depth: Annotated[int, Field(ge=1, le=16)] | None = None
    reveal: Reveal | None = None
    """With `depth`, for the masked network: the range of the site count that a training step reveals."""
    loss: Literal["log-variance", "trajectory-balance", "wdce"] = "log-variance"
    buffer: bool = True
    warmup: Fraction | None = None
    """The fraction of training that fits the chains by maximum likelihood."""
    surrogate: bool = True
    correct: bool = True


class BridgeSettings(LearnedSettings):
    source: ArrayFile
    """Examples of the distribution that the bridge starts from, of (n, *shape)."""
    rounds: PositiveInt = 12
