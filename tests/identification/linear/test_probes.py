"""The accuracy of a nonlinear simulator's probed Jacobian."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.designs import run_design
from tests.problems import make_job
from zoapmc.designs.characterization import characterize_simulator
from zoapmc.designs.context import DesignContext, Options
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.jobs.job import parse_job
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryBudget, QueryCounter
from zoapmc.runs.assembly import open_problem


def probe_jacobian(context, point, prefetches):
    estimator = JacobianEstimator(context)
    properties = yield from characterize_simulator(context, point, True, False, prefetches)
    estimate = yield from estimator.start(point, properties)
    return (yield from estimator.extend(estimate, len(point)))


@pytest.mark.parametrize("prefetches", [True, False])
def test_jacobian_of_a_precise_simulator_is_more_accurate_than_difference_error(prefetches, device):
    with open_problem(parse_job(make_job(np.exp, np.ones(20), [20], 0.1), Path()), device) as opened:
        problem = InverseProblem(opened.unknown, opened.prior, opened.simulator.measurement, device, 1 << 20)
    rng = torch.Generator(device).manual_seed(0)
    context = DesignContext(problem, Options(1), QueryBudget(QueryCounter()), rng, get_dataset=None)
    estimate = run_design(probe_jacobian(context, problem.prior.mean, prefetches), torch.exp)
    identity = torch.ones_like(problem.prior.mean).diag()
    error = float((estimate.operator.apply(identity) - identity).abs().max())
    assert error < estimate.properties.difference_error / 3
