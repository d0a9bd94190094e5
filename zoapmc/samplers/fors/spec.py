"""The choice of the `fors` sampler's method."""

from typing import Any

from zoapmc.blackbox.problem import Problem
from zoapmc.errors import JobError
from zoapmc.samplers.fors.posterior import ForsPosterior
from zoapmc.samplers.fors.prior import ForsPrior
from zoapmc.samplers.fors.proximal import Proximal
from zoapmc.samplers.fors.settings import ForsSettings
from zoapmc.samplers.prior import PriorSampler
from zoapmc.samplers.sampler import Sampler
from zoapmc.samplers.zo_apmc import ZoApmcSpec


class ForsSpec(ForsSettings):
    def build(self, problem: Problem) -> Sampler[Any]:
        if problem.unknown.latent_category_count:
            raise JobError("fors samples continuous unknowns. For categories, use type: discrete-diffusion")
        prior_spec = ZoApmcSpec(type="zo-apmc", samples=self.samples, steps=self.steps)
        default_sample_count = prior_spec.get_default_sample_count(problem)
        if problem.optional_simulator:
            if self.method != "fors" or self.steps:
                raise JobError("With fors, sampler.method and sampler.steps are for sampling a prior alone")
            return (ForsPosterior if problem.prior else Proximal)(problem, self, default_sample_count)
        assert problem.prior
        if self.method != "fors" or problem.prior.is_gaussian:
            return PriorSampler(problem, prior_spec, extrapolation=0.0 if self.method == "ddpm" else 0.5)
        return ForsPrior(problem, self, self.samples or default_sample_count)
