import numpy as np
import pytest
import torch

from tests.designs import run_design
from tests.identification.linear.maps import (
    assert_operator_matches,
    build_linear_map,
    create_rng,
    evaluate_rows,
    run_detector,
)
from tests.identification.linear.test_convolution import CONVOLUTIONS
from tests.identification.linear.test_group_testing import apply_varying_blur
from tests.identification.linear.test_nufft import build_nonuniform_dft
from tests.identification.linear.test_sense import build_coil_forward
from zoapmc.identification.linear.detection import (
    detect_structure,
    identify_or_probe_operator,
    refit_operator,
)
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator

MAPS = {
    "convolution": CONVOLUTIONS["reflect"],
    "cells": (apply_varying_blur, (20, 50)),
    "waves": (lambda x: np.fft.fft2(x)[:5], (18, 20)),
    "windowed waves": (build_coil_forward((18, 20), 2), (18, 20)),
    "waves off the grid": (build_nonuniform_dft((18, 20), 2, 200), (18, 20)),
}


@pytest.mark.parametrize("structure", MAPS)
def test_no_tensor_is_created_on_the_default_device(structure):
    x = torch.ones(1, np.prod(MAPS[structure][1]))
    with torch.device("meta"):
        operator, _ = run_detector(*MAPS[structure])
        back_projected = operator.apply_adjoint(operator.apply(x))
    assert operator.structure == structure and back_projected.any()


@pytest.mark.parametrize("structure", MAPS)
def test_failed_queries_are_retried(structure):
    linear_map, rng = build_linear_map(*MAPS[structure]), create_rng(1)

    def evaluate_with_failures(rows):
        has_failed = torch.rand(len(rows), 1, generator=rng) < 0.03
        return evaluate_rows(*MAPS[structure], rows).masked_fill(has_failed, np.nan)

    operator = run_design(identify_or_probe_operator(linear_map, create_rng()), evaluate_with_failures)
    x = torch.rand(1, linear_map.input_size, generator=rng, dtype=torch.float64)
    assert operator.structure == structure
    assert torch.allclose(operator.apply(x), evaluate_rows(*MAPS[structure], x), atol=1e-3)


@pytest.mark.parametrize("structure", MAPS)
def test_refit_reuses_the_structure_in_fewer_queries(structure):
    forward, shape = MAPS[structure]
    previous, first_map = run_detector(forward, shape)

    def forward_scaled(x):
        return 0.7 * forward(x)

    operator, second_map = run_detector(
        forward_scaled, shape, lambda m, rng: refit_operator(m, previous, rng)
    )
    assert operator.structure == structure and second_map.query_count <= first_map.query_count
    assert_operator_matches(operator, forward_scaled, shape, 1e-3)


def test_refit_of_a_dense_operator_makes_no_query():
    previous = ProbedOperator((MatrixBlock(torch.arange(300), torch.eye(300)),), 300, "cells", ((300,),))
    operator, linear_map = run_detector(np.cumsum, (300,), lambda m, rng: refit_operator(m, previous, rng))
    assert operator is None and linear_map.query_count == 0


def test_detect_structure_predicts_the_query_count_of_the_fit():
    candidate, detection_map = run_detector(*MAPS["convolution"], detect_structure)
    _, identification_map = run_detector(*MAPS["convolution"])
    assert candidate.description == "a convolution with a kernel of 5×4; edges: reflect"
    assert detection_map.query_count + candidate.query_count == identification_map.query_count
