import numpy as np
import pytest
from scipy import stats

import zoapmc
from tests.problems import FIELD_PRIOR


def test_simulator_inputs_and_samples_are_in_physical_units():
    active, received_inputs = np.arange(36).reshape(6, 6) % 5 > 0, []

    def simulate(parts):
        received_inputs.append(parts)
        return parts["rate"] * 1e4 * parts["field"].sum(0)

    parts = {
        "field": {
            "shape": [6, 6],
            "transform": "log",
            "mask": active,
            "prior": FIELD_PRIOR | {"mean": 1.0, "std": 0.3},
        },
        "rate": {"bounds": [0, np.inf], "prior": {"type": "normal", "mean": 1e-4, "std": 3e-5}},
    }
    result = zoapmc.run(
        {
            "unknown": {"parts": parts},
            "simulator": {"type": "python", "function": simulate},
            "measurement": {"file": np.full(6, 20.0), "noise_std": 0.5},
        }
    )
    assert all(p["field"].min() > 0 and p["rate"] >= 0 and np.ndim(p["rate"]) == 0 for p in received_inputs)
    np.testing.assert_allclose(result.samples["field"][:, ~active], np.e)
    assert result.std["field"][active].min() > 0 and result.chi2 < 2


@pytest.mark.parametrize("bounds", [(0, np.inf), (-1, 0.5), (7, 9)])
def test_a_bounded_scalar_is_truncated_and_not_clipped(bounds):
    part = {"bounds": bounds, "prior": {"type": "normal", "mean": 0, "std": 1}}
    result = zoapmc.run({"unknown": {"parts": {"a": part}}, "sampler": {"samples": 3000}})
    assert stats.kstest(result.samples["a"], stats.truncnorm(*bounds).cdf).pvalue > 0.001


def test_a_uniform_prior_spans_its_bounds_after_the_transform():
    part = {"bounds": [1e-3, 10], "transform": "log10", "prior": {"type": "uniform"}}
    result = zoapmc.run({"unknown": {"parts": {"a": part}}, "sampler": {"samples": 3000}})
    assert stats.kstest(np.log10(result.samples["a"]), stats.uniform(-3, 4).cdf).pvalue > 0.001
