"""Sampling from the trained network of an earlier result, without queries."""

import torch

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError
from zoapmc.samplers.discrete.checks import check_network
from zoapmc.samplers.discrete.design import TrainedSampler
from zoapmc.samplers.discrete.learner import load_weights
from zoapmc.samplers.discrete.sampler import get_sample_count, get_target_fingerprint
from zoapmc.samplers.discrete.settings import DiscreteSettings
from zoapmc.samplers.discrete.training import generate
from zoapmc.samplers.sampler import Draws, Sampler, Status


def is_reusable(spec: DiscreteSettings, problem: Problem) -> bool:
    """Return True if sampler.reuse names a network that was trained for the same target."""
    if not spec.reuse:
        return False
    if not isinstance(problem.reused_model, TrainedSampler):
        raise JobError(f"sampler.reuse: {spec.reuse} holds no trained {spec.type} sampler")
    return problem.reused_model.target == get_target_fingerprint(problem)


class PretrainedSampler(Sampler[bool]):
    """The state is whether the run is done."""

    def __init__(self, spec: DiscreteSettings, problem: Problem) -> None:
        assert isinstance(problem.reused_model, TrainedSampler)
        self.trained, self.count = problem.reused_model, get_sample_count(spec.samples, problem)
        self.network = self.trained.design.build(problem.device).eval()
        load_weights(self.network, self.trained.weights)

    def init(self, rng: torch.Generator) -> bool:
        return False

    def step(self, state: bool, rng: torch.Generator) -> bool:
        return True

    def get_status(self, state: bool) -> Status:
        return Status("drawing", float(state))

    def get_draws(self, state: bool, rng: torch.Generator) -> Draws:
        samples = generate(self.network, self.count, rng)[0].long()
        trained = self.trained
        warnings = list(trained.warnings)
        if "log_z" in trained.metrics and (gap := trained.metrics["log_z"] - trained.metrics["elbo"]) > 0.5:
            warnings.append(
                f"These draws are uncorrected, and the network is {gap:.1f} nats from the target."
            )
        return Draws(
            samples,
            trained.metrics,
            {"network": trained.design.kind, "model_reused": True},
            warnings,
            trained,
            checks=check_network(trained.check_values, is_corrected=False),
        )
