"""The fixture was written by release 0.3.0: an input, and each structure with its name and its product."""

from pathlib import Path

import pytest
import torch

import zoapmc.samplers.surrogate.migration.operators  # noqa: F401
from zoapmc.formats.state import load_state
from zoapmc.operators.linear_operator import LinearOperator

FIXTURE = Path(__file__).parent / "format-1" / "structures.safetensors"


@pytest.mark.parametrize("name", ["convolution", "sparse", "dense", "sense", "padded sense", "nufft"])
def test_format_1_structure_loads_as_an_equal_operator(name):
    x, cases = load_state(FIXTURE, torch.device("cpu"))
    operator, structure, expected = cases[name]
    assert isinstance(operator, LinearOperator) and operator.structure == structure
    torch.testing.assert_close(operator.apply(x), expected)
