"""A power law or an exponential."""

from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.stages.pointwise import InvertibleStage

MIN_MAGNITUDE = 1e-30
MAX_LOGARITHM = 20.0
"""The exponential is constant above this input, so that its square stays finite."""


@stored
class PowerStage(InvertibleStage):
    """input = (output/scale)^exponent, or log(output/scale) for an exponent of 0."""

    exponent: float
    scale: float

    @property
    def name(self) -> str:
        return "power" if self.exponent else "exponential"

    def apply(self, inputs: Tensor) -> Tensor:
        if not self.exponent:
            return self.scale * inputs.clamp(max=MAX_LOGARITHM).exp()
        # The lower limit keeps a root's derivative finite.
        magnitudes = inputs.abs().clamp(min=1e-7 ** min(max(self.exponent, 1), 3))
        return self.scale * inputs * magnitudes ** (1 / self.exponent - 1)

    def invert(self, outputs: Tensor) -> Tensor:
        magnitudes = (outputs / self.scale).abs().clamp(min=MIN_MAGNITUDE)
        return magnitudes**self.exponent * outputs.sign() if self.exponent else magnitudes.log()
