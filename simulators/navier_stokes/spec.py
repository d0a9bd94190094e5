"""The `navier-stokes` section of a job, and its simulator."""

from typing import Literal

import torch
from pydantic import PositiveInt

from zoapmc.blackbox.simulator import Batch, BatchResult, Simulator, SimulatorContext, SimulatorSpec
from zoapmc.errors import JobError
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import Positive

from ..common import get_image_shape
from .solver import FORCING_WAVENUMBER, MAX_SPEED, evolve_vorticity


class NavierStokesSpec(SimulatorSpec):
    reynolds: Positive = 200.0
    time: Positive = 1.0
    stride: PositiveInt = 2
    precision: Literal["float32", "float64"] = "float32"
    """Single precision takes half the time, and its rounding is far below the error of the time steps."""

    def build(self, context: SimulatorContext) -> Simulator:
        shape = get_image_shape(context, self.type)
        if shape is None:
            raise JobError("The navier-stokes simulator needs unknown.shape, such as [64, 64]")
        if min(shape) <= 2 * FORCING_WAVENUMBER:
            raise JobError(f"unknown.shape {list(shape)} cannot hold the forcing: sides start at 9 cells")
        return NavierStokes(self)


class NavierStokes(Simulator):
    """Vorticity after `time`, at every `stride`-th grid point."""

    is_differentiable = True

    def __init__(self, spec: NavierStokesSpec) -> None:
        self.spec = spec

    def evaluate(self, batch: Batch) -> BatchResult:
        fields = batch.inputs[DEFAULT_PART_NAME].to(getattr(torch, self.spec.precision))
        final_fields = evolve_vorticity(fields, self.spec.time, self.spec.reynolds)
        outputs = final_fields[:, :: self.spec.stride, :: self.spec.stride]
        failure = f"the flow's speed passed {MAX_SPEED:g}" if outputs.isnan().any() else ""
        return BatchResult(outputs, failure_message=failure)
