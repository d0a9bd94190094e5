import numpy as np
import pytest
import torch

from tests.problems import make_job, make_smooth_field
from tests.samplers.surrogate.requests import open_inverse_problem
from zoapmc.designs.optimization.frequency_continuation import FrequencyContinuation
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator


def build_surrogates(data):
    """Return a model with a random Jacobian that predicts zeros, and the same in cosine coefficients."""
    with open_inverse_problem(make_job(np.copy, data, [5], 0.01)) as (problem, _):
        zeros = 0 * problem.data
    matrix = torch.randn(5, len(zeros), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    operator = ProbedOperator((MatrixBlock(torch.arange(5), matrix),), len(zeros), "cells", ((5,),))
    surrogate = SurrogateLikelihood(
        problem, Model((AffineStage(operator, zeros[:5], zeros),), error_variance=zeros)
    )
    return surrogate, FrequencyContinuation.build(surrogate).temper(surrogate, 1.0, 1.0)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_the_misfit_is_the_same_in_cosine_coefficients(has_gaps):
    data = make_smooth_field(32)
    data[::3, ::5] = np.nan if has_gaps else 1
    x = torch.linspace(-1, 1, 10, dtype=torch.float64).reshape(2, 5)
    torch.testing.assert_close(
        *(each.likelihood.compute_misfit(each.model.predict(x)) for each in build_surrogates(data))
    )


def test_a_smooth_residual_puts_the_weight_on_low_frequencies():
    noise = build_surrogates(make_smooth_field(32))[1].model.error_variance.reshape(32, 32)
    assert noise[-1, -1] > 50 * noise[0, 0]


def test_outputs_in_no_order_are_weighed_alike():
    shuffled = np.random.default_rng(0).permutation(make_smooth_field(32).ravel())
    noise = build_surrogates(shuffled - shuffled.mean())[1].model.error_variance
    assert noise.max() < 3 * noise.min()
