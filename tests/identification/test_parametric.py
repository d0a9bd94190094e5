import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from tests.identification.harness import Harness, make_rng
from tests.problems import FIELD_PRIOR, make_job
from zoapmc.identification.parametric import detect_parametric_operator, refine_parametric_operator


def blur(parts):
    return gaussian_filter(parts["image"], float(parts["width"]), radius=4)


def test_samples_between_the_nodes_refine_the_interpolation(tmp_path):
    spec = make_job(blur, np.zeros((20, 20)), None, 0.01, None)
    width = {"prior": {"type": "uniform", "low": 0.5, "high": 2.5}}
    spec["unknown"] = {"parts": {"image": {"shape": [20, 20], "prior": FIELD_PRIOR}, "width": width}}
    harness = Harness.from_job(spec, None)
    draws, samples, held_out = harness.problem.prior.draw(12, make_rng()).split(4)
    draws[:, -1], samples[:, -1], held_out[:, -1] = 0, -1.2, -1.25  # the draws lie on the middle node
    context = harness.build_context(draws)
    coarse = harness.reload(harness.run(detect_parametric_operator, context=context), tmp_path)
    assert harness.run(refine_parametric_operator, coarse, context=context) is coarse
    context = harness.build_context(torch.cat([draws, samples]))
    fine = harness.run(refine_parametric_operator, coarse, context=context)
    assert harness.compute_squared_error(fine, held_out) < 0.18
    assert harness.compute_squared_error(coarse, held_out) > 1
