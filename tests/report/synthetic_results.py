"""Synthetic results of every kind that a report must draw, built without a run."""

from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter

from zoapmc.result import Check, Fit, Result


def make_result(parts, truth=None, *, observation_count=40, **overrides):
    rng = np.random.default_rng(0)
    data = np.sin(np.arange(observation_count) / 5)
    outputs = data + 0.1 * rng.normal(size=(4, observation_count))
    result = Result(
        parts=parts,
        has_parts=list(parts) != ["x"],
        job={"simulator": {"type": "python", "function": "model.py:forward"}, "prior": {"type": "diffusers"}},
        seed=7,
        versions={"zoapmc": "0.1.0", "torch": "2.13.0"},
        queries=4200,
        failed_queries=3,
        prior_evaluations=1600,
        seconds=21.5,
        chi2=1.04,
        metrics={"psnr": 31.2, "ssim": 0.93, "nrmse": 0.07},
        diagnostics={"linear": True, "estimator": "secant", "probe_size": 0.001, "probes": 4096},
        history=np.column_stack([np.linspace(100, 4100, 30), 1 + np.geomspace(3000, 0.02, 30)]),
        fit=Fit(data, outputs, (outputs - data) / 0.1),
        truth=truth or {},
        verdict="approximate",
        reason="Raise the budget.",
        checks=[Check("fit", 1.04, 1.5, "No fit.", True), Check("halves", np.nan, 1, "Raise the budget.")],
    )
    return replace(result, **overrides)


def make_field(shape, count=8):
    """Return `count` samples of a smooth field of `shape`, and its truth."""
    noise = np.random.default_rng(1).normal(size=(count + 2, *shape))
    draws = gaussian_filter(noise, [0, *(3 * (size > 4) for size in shape)])
    draws /= draws.std()
    return draws[0] + 0.2 * draws[2:], draws[0] + 0.2 * draws[1]


def make_field_result(shape, transform=lambda values: values, **overrides):
    samples, truth = make_field(shape)
    return make_result({"x": transform(samples)}, {"x": transform(truth)}, **overrides)


def make_aquifer_result():
    rng = np.random.default_rng(2)
    samples, truth = make_field((24, 32), 300)
    samples[:, :6, :9] = np.nan
    recharge = rng.normal(1.1e-4, 8e-6, 300)
    return make_result(
        {"conductivity": np.exp(samples), "recharge": recharge, "leakage": np.exp(3e5 * (recharge - 1e-4))},
        {"conductivity": np.exp(truth), "recharge": np.array(1.05e-4)},
        prior_samples={"recharge": rng.normal(1e-4, 3e-5, 2000)},
        details={"wells": np.array([1 + 2j, 3j])},
        job={"simulator": {"type": "python"}, "unknown": {"parts": {"conductivity": {"transform": "log"}}}},
        warnings=["The samples do not fit the data: reduced χ² is 14."],
    )


def make_parameter_result():
    rng = np.random.default_rng(3)
    draws = rng.normal(size=(3000, 7)) @ rng.normal(size=(7, 7)) * np.geomspace(1e-7, 1e5, 7) + np.arange(7)
    return make_result({"x": draws}, {"x": draws[0]})


RESULT_FACTORIES = {
    "image": lambda: make_field_result(
        (64, 64), lambda values: 1 / (1 + np.exp(-values)), observation_count=3000
    ),
    "colour": lambda: make_field_result((3, 32, 32), lambda values: 1 / (1 + np.exp(-values))),
    "curve": lambda: make_field_result((200,)),
    "volume": lambda: make_result({"x": make_field((30, 40, 12))[0]}),
    "categories": lambda: make_field_result((16, 16), lambda values: np.digitize(values, [-0.5, 0.5])),
    "aquifer": make_aquifer_result,
    "parameters": make_parameter_result,
}
