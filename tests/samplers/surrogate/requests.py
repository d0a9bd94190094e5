"""Problems and requests for tests of the loop's parts."""

from contextlib import contextmanager
from pathlib import Path

import torch

from zoapmc.inference.corrections.correction import CorrectionRequest
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import SamplingRequest
from zoapmc.inference.table import sample_posterior
from zoapmc.jobs.job import parse_job
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.queries import QueryBudget, QueryCounter
from zoapmc.runs.assembly import open_problem


@contextmanager
def open_inverse_problem(keys, device="cpu"):
    """Yield the problem and its counted simulator."""
    with open_problem(parse_job(keys, Path()), torch.device(device)) as problem, torch.no_grad():
        simulator = problem.simulator
        yield InverseProblem(problem.unknown, problem.prior, simulator.measurement, problem.device), simulator


def build_correction_request(problem, model, sample_count, query_count):
    rng = torch.Generator(problem.device).manual_seed(0)
    sampling = SamplingRequest(SurrogateLikelihood(problem, model), sample_count, rng)
    budget = QueryBudget(QueryCounter(), query_count)
    return CorrectionRequest(
        sampling, sample_posterior(sampling), sample_count, query_count // sample_count, budget
    )
