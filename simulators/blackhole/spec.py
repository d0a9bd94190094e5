"""The `blackhole` section of a job."""

from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field

from zoapmc.blackbox.simulator import Simulator, SimulatorContext, SimulatorSpec
from zoapmc.errors import JobError
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import Positive

from ..common import get_image_shape
from .averaging import average_visibilities
from .closures import Closures
from .images import to_fits
from .reading import read_visibilities
from .simulator import BlackHole
from .units import MICROARCSECOND

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from zoapmc.result import Result

DEFAULT_SHAPE = (64, 64)
MAX_VISIBILITIES = 4000
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _parse_averaging_seconds(value: Any) -> Any:
    if value is True or value == "scan":
        return None
    return 0 if value is False or value == "none" else value


class BlackHoleSpec(SimulatorSpec):
    reads_measurement: ClassVar[bool] = True

    field_of_view_uas: Positive
    """The east-west extent. Pixels are square."""
    flux_jy: Positive
    uv_min: NonNegative = 1e8
    """In wavelengths. Shorter baselines, such as those within a site, see flux outside the field."""
    average: Annotated[NonNegative | None, BeforeValidator(_parse_averaging_seconds)] = None
    """Seconds, `scan` (the default) or `none`."""
    noise_floor: Annotated[float, Field(ge=0, lt=1)] = 0.03
    """The fraction of each amplitude added to its noise in quadrature, for non-closing errors."""
    closures: bool = False
    """Whether the simulator returns closure quantities, and so is nonlinear, rather than visibilities."""

    def build(self, context: SimulatorContext) -> Simulator:
        if not context.measurement:
            raise JobError(
                "The blackhole simulator takes its baselines from measurement.file, which is missing"
            )
        if 0 < self.uv_min < 100:
            raise JobError(
                f"simulator.uv_min is in wavelengths: for {self.uv_min:g} Gλ, write {self.uv_min:g}e9"
            )
        shape = get_image_shape(context, self.type) or DEFAULT_SHAPE
        pixel = self.field_of_view_uas / shape[1]
        raw, position = read_visibilities(context.measurement)
        lengths = np.hypot(*raw.uv.T)
        if lengths.max() < self.uv_min:
            raise JobError(
                f"Every baseline is shorter than simulator.uv_min: the longest is {lengths.max():.3g}"
            )
        fringe = 1 / (lengths.max() * MICROARCSECOND)
        if not 2 * pixel <= fringe <= 2 * self.field_of_view_uas:
            raise JobError(
                f"A field of {self.field_of_view_uas:g} µas in pixels of {pixel:.3g} µas does not suit data "
                f"whose finest fringe is {fringe:.3g} µas: change field_of_view_uas or unknown.shape"
            )
        fitted = average_visibilities(raw[lengths >= self.uv_min], self.average)
        if len(fitted) > MAX_VISIBILITIES:
            raise JobError(
                f"{len(fitted):,} visibilities are more than the limit of {MAX_VISIBILITIES:,}; "
                "lengthen simulator.average"
            )
        fitted = replace(fitted, sigma=np.hypot(fitted.sigma, self.noise_floor * np.abs(fitted.value)))
        closures = Closures.select_independent(fitted, self.closures, context.device)
        return BlackHole(raw, fitted, closures, shape, pixel, self.flux_jy, position)

    @classmethod
    def build_figures(cls, result: "Result") -> "dict[str, Figure]":
        from .figures import plot_closure_fits, plot_sky

        fits = {"Closure quantities": plot_closure_fits(result.fit, result.details)} if result.fit else {}
        return {"The sky and the array's coverage": plot_sky(result)} | fits

    @classmethod
    def build_exports(cls, result: "Result") -> dict[str, bytes]:
        if not find_spec("astropy"):
            return {}
        pixel, position = float(result.details["pixel_uas"]), result.details["position_deg"]
        images = {"mean": result.parts[DEFAULT_PART_NAME].mean(0), "std": np.asarray(result.std)}
        return {f"{name}.fits": to_fits(image, pixel, position) for name, image in images.items()}
