from pathlib import Path

import numpy as np
import pytest
import torch

from zoapmc.blackbox.simulator import Batch, SimulatorContext, SimulatorSpec
from zoapmc.formats.arrays import ArrayFile
from zoapmc.problem.measurement import MeasurementSpec
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import validate_spec


@pytest.fixture(scope="session")
def build_simulator():
    """Return a function that builds a built-in simulator from its job keys."""

    def build_simulator(kind, *files, shape=None, device="cpu", measurement_spec=None, **keys):
        spec = validate_spec(SimulatorSpec.lookup(kind), {"type": kind, **keys}, Path.cwd(), "job")
        measurement = [ArrayFile.model_validate(file) for file in files]
        shapes = {DEFAULT_PART_NAME: shape} if shape else {}
        measurement_spec = MeasurementSpec.model_validate(measurement_spec or {})
        return spec.build(
            SimulatorContext(
                shapes,
                torch.device(device),
                Path(),
                measurement=measurement,
                measurement_spec=measurement_spec,
            )
        )

    return build_simulator


@pytest.fixture(scope="session")
def evaluate_field():
    """Return a function that evaluates a simulator on one field."""

    def evaluate_field(simulator, field, device="cpu"):
        fields = torch.as_tensor(np.array([field]), device=device)
        return simulator.evaluate(Batch({DEFAULT_PART_NAME: fields})).outputs[0].cpu().numpy()

    return evaluate_field
