import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zoapmc
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc_simulators.targets.gray import ManyWell, Mixture, MixtureSpec
from zoapmc_simulators.targets.lattice import Ising, Potts, compute_ising_log_z
from zoapmc_simulators.targets.metrics import compute_mmd, compute_sinkhorn


def make_setting(*shape, categories=2):
    return SimulatorContext({"x": shape}, torch.device("cpu"), None, categories=categories)


def enumerate_states(sites, categories=2):
    return torch.tensor(list(itertools.product(range(categories), repeat=sites)), dtype=torch.uint8)


@given(st.integers(2, 3), st.integers(2, 4), st.just(0) | st.floats(0.01, 3))
def test_kaufmans_formula_matches_enumeration(rows, columns, beta):
    log_z = (
        Ising(make_setting(rows, columns), beta)
        .compute_log_density(enumerate_states(rows * columns))
        .logsumexp(0)
    )
    assert compute_ising_log_z(rows, columns, beta) == pytest.approx(float(log_z), abs=1e-8)


def test_known_normalising_constants():
    assert compute_ising_log_z(16, 16, 0.6) == pytest.approx(310.487039, abs=1e-6)
    assert float(
        Mixture(make_setting(16), 40, 0).compute_log_density(enumerate_states(16)).logsumexp(0)
    ) == pytest.approx(0, abs=1e-3)
    assert float(
        ManyWell(make_setting(16)).compute_log_density(enumerate_states(16)).logsumexp(0)
    ) == pytest.approx(10.293371, abs=1e-5)


def test_neighbouring_bins_differ_by_one_bit():
    target, points = (
        Mixture(make_setting(8), 1, 0),
        torch.linspace(-50, 50, 513, dtype=torch.float64)[1::2, None],
    )
    bits = target.encode(points)
    assert bits[2].tolist() == [0, 0, 0, 0, 0, 0, 1, 1]
    assert ((bits[1:] != bits[:-1]).sum(1) == 1).all()
    assert torch.allclose(target.decode(bits), points)


@pytest.mark.parametrize(
    "target",
    [
        Potts(make_setting(2, 3, categories=3), 3, 0.7),
        Ising(make_setting(3, 3), 0.4),
        Mixture(make_setting(8), 4, 0),
        ManyWell(make_setting(16)),
    ],
)
def test_reference_samples_have_the_exact_mean_log_density(target):
    exact = target.compute_log_density(enumerate_states(math.prod(target.shape), target.categories))
    values = target.compute_log_density(target.get_reference_samples(8000))
    assert abs(values.mean() - exact.softmax(0) @ exact) < 4 * values.std() / 8000**0.5


def test_a_collapsed_sampler_has_the_largest_magnetisation_error():
    target = Ising(make_setting(4, 4), 2.0)
    scores = target.compute_metrics(np.ones((200, 4, 4), np.int64), np.empty(0))
    assert (scores["magnetisation_error"], scores["least_mode_share"]) == (1, 0)
    assert scores["correlation_error"] == pytest.approx(0.5, abs=0.02)
    assert scores["sinkhorn"] > 6


@pytest.mark.parametrize("is_tied", [False, True])
def test_pruned_sinkhorn_matches_the_dense_iteration(is_tied):
    a, b = torch.randn(2, 150, 3, generator=torch.Generator().manual_seed(0))
    a, b = (a.round(), b.round()) if is_tied else (a, 0.3 * b + 2)
    cost, g = torch.cdist(a.double(), b.double()).square() / 1e-3, torch.zeros(150)
    for _ in range(100):
        f = -math.log(150) - (g - cost).logsumexp(1, keepdim=True)
        g = -math.log(150) - (f - cost).logsumexp(0)
    assert compute_sinkhorn(a, b) == pytest.approx(
        1e-3 * float((cost * (f + g - cost).exp()).sum()), rel=1e-6
    )


def test_mmd_of_two_points():
    expected = math.sqrt(2 * 10 / 9 - 2 * math.exp(-0.5))
    assert compute_mmd(torch.zeros(10, 1), torch.full((10, 1), 3.0)) == pytest.approx(expected)


def test_the_ising_bounds_bracket_the_exact_log_z(device):
    job = {"unknown": {"shape": [4, 4], "categories": 2}, "target": {"type": "ising", "beta": 0.6}}
    metrics = zoapmc.run(job | {"sampler": {"updates": 240, "samples": 2000}}, device=str(device)).metrics
    assert 19.95 < metrics["elbo"] < 20.056533 < metrics["eubo"] < 20.15
    assert metrics["least_mode_share"] > 0.45


def test_every_mode_of_a_mixture_is_found_and_plotted():
    job = {"unknown": {"shape": [2, 8], "categories": 2}, "target": {"type": "gmm40"}}
    result = zoapmc.run(job | {"sampler": {"updates": 200, "width": 64, "samples": 2000}})
    assert result.metrics["modes_found"] == 40
    assert result.metrics["log_z"] == pytest.approx(0, abs=0.06)
    (figure,) = MixtureSpec.build_figures(result).values()
    assert len(figure.axes[0].collections[0].get_offsets()) == 2000
