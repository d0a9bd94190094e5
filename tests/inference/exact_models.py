"""Likelihoods under exact models, for calling sampling methods without a simulator."""

from dataclasses import dataclass

import numpy as np
import torch

from tests.samplers.separable import SeparableProblem
from zoapmc.inference.likelihood import SurrogateLikelihood
from zoapmc.inference.method import SamplingRequest
from zoapmc.jobs.job import parse_job
from zoapmc.models.model import Model
from zoapmc.models.stages.affine import AffineStage
from zoapmc.models.stages.parametric import PARAMETER_HALF_WIDTH, ParametricLinearStage
from zoapmc.models.stages.pointwise import PointwiseStage
from zoapmc.operators.matrix import DenseOperator
from zoapmc.prior.joint import JointPrior
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.runs.assembly import open_problem

CPU = torch.device("cpu")
GAIN_SENSITIVITY = 60


@dataclass
class FunctionStage(PointwiseStage):
    function: object
    name = "function"

    def apply(self, inputs):
        return self.function(inputs)


def build_problem(job, directory, device=CPU, as_network=False):
    """With `as_network`, the first part's analytic denoiser gets the settings of a network."""
    with open_problem(parse_job(job, directory), device) as problem:
        priors = problem.prior.priors
        priors[0].is_network = as_network
        return InverseProblem(problem.unknown, JointPrior(priors), problem.simulator.measurement, device)


def build_request(problem, stages, count=500, **options):
    rng = torch.Generator(problem.device).manual_seed(0)
    return SamplingRequest(SurrogateLikelihood(problem, Model(tuple(stages))), count, rng, **options)


def build_affine_stage(problem, function=lambda x: x):
    """Return the stage that equals `function`, an affine function of the first part's physical rows."""
    points = torch.cat([torch.zeros(1, problem.input_size), torch.eye(problem.input_size)]).to(problem.data)
    outputs = function(problem.unknown.parts[0].to_physical(points / 8))
    return AffineStage(DenseOperator(8 * (outputs[1:] - outputs[0])), points[0], outputs[0])


def build_separable_request(reference, directory, device=CPU, as_network=False, **options):
    problem = build_problem(reference.make_job(directory), directory, device, as_network)
    offset, gain = (30, 5) if reference.likelihood == "poisson" else (0, 1)
    if reference.response == "linear":
        stages = [build_affine_stage(problem, lambda x: offset + gain * x[:, : reference.observed_count])]
    else:
        curve = FunctionStage(lambda x: offset + gain * (x + 0.8 * (2 * x).tanh()))
        stages = [build_affine_stage(problem, lambda x: x[:, : reference.observed_count]), curve]
    return build_request(problem, stages, **options)


def build_gain_request(directory, device=CPU, **options):
    """Return a mixture image observed through a gain in [0.5, 1.5], and its reference at a gain of 1.

    A last output measures the gain so precisely, as 1, that the reference is the image's posterior.
    """
    reference = SeparableProblem(8, "mixture")
    job = reference.make_job(directory)
    image, gain = {"shape": [8], "prior": job.pop("prior")}, {"type": "uniform", "low": 0.5, "high": 1.5}
    job["unknown"] = {"parts": {"image": image, "gain": {"prior": gain}}}
    job["measurement"]["file"] = np.append(reference.data, GAIN_SENSITIVITY)
    problem = build_problem(job, directory, device, as_network=True)
    is_parameter = ~problem.prior.is_learned
    limits = torch.stack([-1 * is_parameter, 1 * is_parameter]).double() * PARAMETER_HALF_WIDTH
    identity = torch.eye(8, dtype=torch.float64, device=device)
    physical = problem.unknown.parts[0].to_physical(torch.cat([limits[:1, :8], identity]))
    observed = torch.nn.functional.pad(
        physical[:, : reference.observed_count], (0, 1), value=GAIN_SENSITIVITY
    )
    affine_maps = tuple(
        (gain * observed[0], DenseOperator(gain * (observed[1:] - observed[0])))
        for gain in problem.unknown.to_physical(limits)["gain"]
    )
    nodes = problem.unknown.compute_features(limits)[:, is_parameter]
    stage = ParametricLinearStage(is_parameter, 0 * limits[0], nodes, affine_maps, problem.unknown)
    return build_request(problem, [stage], **options), reference


def to_physical(request, posterior, part_index=0):
    return [*request.problem.unknown.to_physical(posterior.samples).values()][part_index].cpu().numpy()
