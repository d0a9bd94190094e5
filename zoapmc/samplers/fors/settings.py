"""The keys of the `fors` sampler, as its methods receive them."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from zoapmc.samplers.fors.core import BernoulliFactory, PathName
from zoapmc.samplers.sampler import SamplerSpec
from zoapmc.spec import Positive


class ForsSettings(SamplerSpec):
    differentiates_targets: ClassVar[bool] = True

    method: Literal["fors", "ddpm", "multistep"] = "fors"
    steps: Annotated[int, Field(ge=2)] | None = None
    """With `method`, for the prior alone."""
    bound: Annotated[float, Field(ge=0.1, le=4)] = BernoulliFactory.bound
    path: PathName = BernoulliFactory.path
    sigma_min: Annotated[Positive, Field(ge=1e-6)] | None = None
    differences: bool = True

    @property
    def factory(self) -> BernoulliFactory:
        return BernoulliFactory(self.bound, self.path)
