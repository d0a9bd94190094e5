"""The families that start from the Jacobian at a mode, each on a simulator of its own form."""

import pytest
import torch

from zoapmc.models.dataset import Linearization
from zoapmc.models.model import Model
from zoapmc.models.residuals.quadratic import QuadraticResidual
from zoapmc.models.stages.hammerstein import fit_hammerstein
from zoapmc.models.stages.local_linear import fit_local_linear
from zoapmc.models.training_data import TrainingData


def fit_hammerstein_model(data):
    stages = fit_hammerstein(data)
    return Model(stages) if stages else None


def fit_quadratic_model(data):
    linear = Model(fit_local_linear(data))
    residual = QuadraticResidual.fit(data, linear.predict(data.inputs), None, None)
    return residual and Model(linear.stages, residual)


SIMULATORS = {
    fit_hammerstein_model: lambda x, weights: (0.4 * x).exp() @ weights[0],
    fit_quadratic_model: lambda x, weights: x @ weights[0] + 0.1 * (x @ weights[1]) * (x @ weights[2]),
}


@pytest.mark.parametrize("fit", SIMULATORS)
def test_the_nonlinear_part_is_learned_despite_distant_outliers(fit, device):
    rng = torch.Generator(device).manual_seed(0)
    weights, offsets = (
        torch.randn(shape, generator=rng, dtype=torch.float64, device=device)
        for shape in ((3, 6, 12), (200, 6))
    )
    mode, inputs = offsets[0], offsets[0] + 0.5 * offsets[1:]
    jacobian = torch.func.jacrev(SIMULATORS[fit])(mode, weights).T
    linearization = Linearization(mode, SIMULATORS[fit](mode, weights), jacobian)
    inputs[:5] *= 10
    targets = SIMULATORS[fit](inputs, weights)
    targets[:5] = 1e3

    data = TrainingData(inputs[:100], targets[:100], torch.ones_like(targets[0]), (), (linearization,))
    models = fit(data), Model(fit_local_linear(data))
    error, linear_error = ((model.predict(inputs[100:]) - targets[100:]).norm() for model in models)
    assert error < 0.05 * linear_error
    assert fit(TrainingData(inputs, targets, data.weights, (), (linearization, linearization))) is None
