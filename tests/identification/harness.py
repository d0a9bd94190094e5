"""Runs detectors on NumPy simulators, without the sampler's loop."""

import io
import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from tests.designs import run_design
from tests.problems import FIELD_PRIOR, make_job, make_smooth_field
from zoapmc.formats.state import load_state, restore_transients, save_state
from zoapmc.identification.context import DetectionContext
from zoapmc.jobs.job import Job
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.queries import BudgetExhausted, QueryBudget, QueryCounter
from zoapmc.runs.assembly import open_problem

BRAIN = {"type": "diffusers", "model": "brain"}
CPU = torch.device("cpu")


def make_rng(seed=0):
    return torch.Generator().manual_seed(seed)


def blur(x):
    return gaussian_filter(x, 1.0)


def jpeg(x, quality=20):
    file = io.BytesIO()
    Image.fromarray(np.uint8(np.round(255 * x.clip(0, 1)))).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), float) / 255


def draw_images(count, shape, rng):
    """Return smooth rows with values in [0, 1]."""
    fields = torch.rand(count, *shape, generator=rng, dtype=torch.float64, device=CPU).numpy()
    images = np.stack([(4 * gaussian_filter(x, 1.5) - 1.5).clip(0, 1).ravel() for x in fields])
    return torch.as_tensor(images, device=CPU)


@dataclass
class Harness:
    problem: InverseProblem
    function: object
    draw_prior: object
    query_count: int = 0

    @classmethod
    def from_job(cls, spec, draw_prior):
        with open_problem(Job.model_validate(spec), CPU) as opened:
            problem = InverseProblem(opened.unknown, opened.prior, opened.simulator.measurement, CPU)
        return cls(problem, spec["simulator"]["function"], draw_prior)

    @classmethod
    def with_fields(cls, function, side=24, noise=0.05, prior=FIELD_PRIOR, data=None):
        """Its draws are smooth fields, which cost less than a network's."""
        data, seeds = function(make_smooth_field(side)) if data is None else data, iter(range(1, 100))

        def draw_prior(count):
            fields = np.stack([make_smooth_field(side, next(seeds)).ravel() for _ in range(count)])
            return torch.as_tensor(fields.clip(-1, 1) if prior is BRAIN else fields, device=CPU)

        return cls.from_job(make_job(function, data, [side, side], noise, prior), draw_prior)

    @classmethod
    def with_images(cls, function, shape):
        """The unknown must not be negative."""
        rng = make_rng()
        spec = make_job(
            function, function(draw_images(1, shape, make_rng(1))[0].view(shape).numpy()), shape, 0.01
        )
        spec["unknown"]["bounds"] = [0, math.inf]
        return cls.from_job(spec, lambda count: draw_images(count, shape, rng))

    def simulate(self, points):
        with CPU:
            unknown, outputs = self.problem.unknown, []
            for point in points.double():
                parts = {name: value[0].numpy() for name, value in unknown.to_physical(point[None]).items()}
                outputs.append(np.ravel(self.function(parts if unknown.has_parts else parts["x"])))
            outputs = np.stack(outputs)
            return self.problem.measurement.fitted.select_likelihood_inputs(
                torch.as_tensor(outputs + np.float64(0))
            )

    def build_context(self, points=None, max_queries=5000):
        points = self.draw_prior(4) if points is None else points
        weights = self.problem.compute_inverse_noise_std(self.problem.data)
        properties = SimulatorProperties(0.01, 0.0, 0.0, weights, is_linear=False, is_deterministic=True)
        budget = QueryBudget(QueryCounter(), max_queries)
        return DetectionContext(
            self.problem, properties, points, self.simulate(points), self.draw_prior, budget, make_rng()
        )

    def run(self, detect, *arguments, context=None):
        """Return the detector's result, or None if it exhausts the budget."""
        context = context or self.build_context()

        def evaluate(points):
            context.budget.counter.spent += len(points)
            self.query_count += len(points)
            return self.simulate(points)

        # The meta device spoils any tensor that ignores the run's device.
        with suppress(BudgetExhausted), torch.device("meta"):
            return run_design(detect(context, *arguments), evaluate)
        return None

    def reload(self, model, directory):
        save_state(model, directory / "model")
        model = load_state(directory / "model", CPU)
        restore_transients(model, unknown=self.problem.unknown, prior_basis=None)
        return model

    def compute_squared_error(self, model, points=None):
        """Return the mean squared error at `points` or at new draws, in noise units."""
        points = self.draw_prior(4) if points is None else points
        weights = self.problem.compute_inverse_noise_std(self.problem.data)
        return float(((model.predict(points) - self.simulate(points)) * weights).square().mean())
