"""The schema of a training recipe."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from zoapmc.formats.arrays import ArrayFile
from zoapmc.spec import Finite, Positive, Spec

from ..values import Interval, validate_increasing

DEFAULT_MINUTES = 15.0
NORM_GROUP_COUNT = 8
"""The number of channel groups in each normalisation layer."""


Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
FactorRange = Annotated[tuple[Positive, Positive], AfterValidator(validate_increasing)]
Side = Annotated[int, Field(ge=4, le=4096)]
Width = Annotated[int, Field(gt=0, le=2048, multiple_of=NORM_GROUP_COUNT)]


class StackSpec(Spec):
    """Fields of one shape: (N, H, W) or (N, C, H, W). A bare file stands for `{fields: file}`."""

    fields: ArrayFile
    weights: ArrayFile | None = None
    """The relative sampling probability of each field."""
    validation: ArrayFile | None = None
    """By default, the last twentieth of `fields` is held out."""
    sizes: tuple[Side, ...] = ()
    """Training steps cycle through these lengths of the longer side. By default, fields keep their size."""

    @model_validator(mode="before")
    @classmethod
    def _from_file(cls, data: Any) -> Any:
        return {"fields": data} if not isinstance(data, dict) or "file" in data else data


class Augment(Spec):
    """Augmentations under which a field stays plausible. They depend on the data, so all default to off."""

    mirror: bool = False
    """Whether to flip left to right at random."""
    turn: Fraction = 0.0
    """The fraction of fields that get a random number of quarter turns."""
    shift: Fraction = 0.0
    """The maximum shift, as a fraction of the side, rounded to whole pixels."""
    roll: tuple[PositiveInt, PositiveInt] | None = None
    """The number of equally spaced circular shifts for each axis of a periodic field. By default, any shift.
    """
    rotation: NonNegative = 0.0
    """The maximum rotation in either direction, in degrees."""
    zoom: FactorRange | None = None
    elastic: Fraction = 0.0
    """The typical smooth displacement, as a fraction of the side."""
    gain: FactorRange | None = None
    gamma: FactorRange | None = None
    bias: NonNegative = 0.0
    """The typical logarithm of a smooth multiplicative field."""
    noise: NonNegative = 0.0
    """The maximum standard deviation of added noise, in physical units. Rician if no value is negative."""


class Recipe(Spec):
    data: Annotated[
        list[StackSpec], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
    ]
    range: Interval | None = None
    """The physical values that map to -1 and 1. By default, the data's minimum and maximum."""
    centre: Finite | None = None
    """Shifts the network's units so that this value, such as a sparse field's background, becomes 0."""
    periodic: bool = False
    crop: Side = 256
    """Longer sides are cropped to this length, at a random offset."""
    augment: Augment = Augment()
    widths: Annotated[tuple[Width, ...], Field(min_length=1, max_length=7)] = (24, 48, 64, 96)
    """Channels at each level of the UNet."""
    typical_noise: Positive | None = None
    """The median training noise level, in network units. By default, half the data's standard deviation."""
    batch_cells: PositiveInt | None = None
    learning_rate: Positive = 3e-3
    steps: PositiveInt | None = None
    minutes: Positive | None = None
    """Training ends at `steps` or `minutes`, whichever comes first."""
    seed: Annotated[NonNegativeInt, Field(lt=1 << 63)] = 0
    description: str = ""
    card: str = ""
    """Markdown for the model card: the data, their credits and the prior's limits."""

    @model_validator(mode="after")
    def _validate_roll(self) -> Self:
        if self.augment.roll and not self.periodic:
            raise ValueError("augment.roll needs 'periodic: true'")
        return self

    def compute_progress(self, step: int, seconds: float) -> float:
        minutes = self.minutes or (None if self.steps else DEFAULT_MINUTES)
        return min(1.0, max(step / self.steps if self.steps else 0, seconds / 60 / minutes if minutes else 0))
