"""The types `discrete-diffusion` and `discrete-bridge`."""

from typing import Any

from zoapmc.blackbox.problem import Problem
from zoapmc.samplers.discrete.bridge import Bridge
from zoapmc.samplers.discrete.redraw import PretrainedSampler, is_reusable
from zoapmc.samplers.discrete.sampler import DiscreteSampler
from zoapmc.samplers.discrete.settings import BridgeSettings, DiscreteSettings
from zoapmc.samplers.sampler import Sampler


class DiscreteSpec(DiscreteSettings):
    def build(self, problem: Problem) -> Sampler[Any]:
        return (
            PretrainedSampler(self, problem) if is_reusable(self, problem) else DiscreteSampler(self, problem)
        )


class BridgeSpec(BridgeSettings):
    def build(self, problem: Problem) -> Sampler[Any]:
        return Bridge(self, problem)
