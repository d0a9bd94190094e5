import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zoapmc.samplers.discrete import losses, mcmc, pairwise
from zoapmc.samplers.discrete.buffers import BUFFER_CAPACITY, EvaluatedStates

CPU = torch.device("cpu")
STATES = torch.tensor(list(itertools.product(range(3), repeat=4)), dtype=torch.uint8)


def compute_potts_log_r(x):
    grid = x.view(-1, 2, 2)
    return 0.5 * ((grid == grid.roll(1, 1)).sum((1, 2)) + (grid == grid.roll(1, 2)).sum((1, 2))).double()


@pytest.mark.parametrize(
    "kernel", ["propose_hamming_ball", "propose_categorical", "swendsen_wang", "pairwise"]
)
def test_kernels_reach_the_tempered_target(kernel):
    rng, x = torch.Generator().manual_seed(0), torch.zeros(8000, 4, dtype=torch.uint8)
    model = pairwise.fit_to_values(compute_potts_log_r, 4, 3, CPU)
    for _ in range(20 if kernel in ("swendsen_wang", "pairwise") else 120):
        if kernel == "swendsen_wang":
            x = mcmc.sweep_swendsen_wang(x, (2, 2), 3, 0.5 * 0.7, rng)
        elif kernel == "pairwise":
            x = model.sweep(x, 0.7, rng)
        else:
            new = getattr(mcmc, kernel)(x, 3, rng)
            x = mcmc.accept_proposals(
                EvaluatedStates.from_log_r(x, compute_potts_log_r(x)),
                EvaluatedStates.from_log_r(new, compute_potts_log_r(new)),
                0.7,
                rng,
            ).x
    frequencies = (x[:, None] == STATES).all(2).double().mean(0)
    assert (frequencies - (0.7 * compute_potts_log_r(STATES)).softmax(0)).abs().max() < 0.012


@given(st.integers(1, 5), st.integers(2, 4), st.integers(0, 99))
def test_a_sum_over_sites_is_recovered_within_its_stated_cost(sites, categories, seed):
    rng, batch_sizes = torch.Generator().manual_seed(seed), []
    table = torch.randn(sites, categories, 3, generator=rng, dtype=torch.float64)

    def residuals(x):
        batch_sizes.append(len(x))
        return table[torch.arange(sites), x.long()].sum(1)

    def log_density(x):
        return -0.5 * residuals(x).square().sum(1)

    x = torch.randint(categories, (20, sites), generator=rng).byte()
    for degree, function, fit in (
        (1, residuals, pairwise.fit_to_residuals),
        (2, log_density, pairwise.fit_to_values),
    ):
        batch_sizes.clear()
        assert pairwise.has_degree(function, sites, categories, degree, rng)
        model = fit(function, sites, categories, CPU)
        assert sum(batch_sizes) <= pairwise.count_queries(sites, categories, degree)
        assert torch.allclose(model(x), log_density(x))


def test_higher_order_terms_are_detected():
    rng = torch.Generator().manual_seed(0)
    assert not pairwise.has_degree(lambda x: (x.double() @ torch.arange(9.0).double()) ** 3, 9, 2, 2, rng)


@given(st.lists(st.floats(-8, 8) | st.sampled_from([-math.inf, math.nan]), max_size=20), st.integers(1, 200))
def test_resampling_is_within_one_of_each_weight(log_r, count):
    buffer = EvaluatedStates.from_log_r(
        torch.zeros(len(log_r) + 1, 1), torch.tensor([0.0, *log_r], dtype=torch.float64)
    )
    weights = (0.5 * buffer.log_r).exp().nan_to_num()
    counts = buffer.resample(count, 0.5, torch.Generator().manual_seed(0)).bincount(minlength=len(buffer))
    assert (counts - count * weights / weights.sum()).abs().max() < 1 + 1e-9
    assert not counts[weights == 0].any()


def test_a_buffer_drops_its_oldest_states():
    rows = torch.arange(BUFFER_CAPACITY + 3.0)
    states = EvaluatedStates.from_log_r(rows[:, None], rows)
    assert torch.equal(states[:BUFFER_CAPACITY].append_bounded(states[BUFFER_CAPACITY:]).log_r, rows[3:])


def test_losses_match_their_definitions():
    values = torch.tensor([1.0, 2.0, 4.5])
    assert float(losses.compute_log_variance_loss(values + 600)) == pytest.approx(
        float(values.var(correction=0)), rel=1e-4
    )
    assert float(losses.compute_trajectory_balance_loss(values, torch.tensor(2.0))) == pytest.approx(7.25 / 3)
    assert float(
        losses.compute_weighted_cross_entropy(torch.tensor([1.0, 3.0]).log(), values[:2])
    ) == pytest.approx(1.75)


def test_the_loss_lowers_the_probability_of_a_zero_density_state():
    log_q = torch.tensor([-1.0, -2.0, -50.0], requires_grad=True)
    losses.compute_log_variance_loss(
        losses.compute_log_weights(torch.tensor([-1.0, -2.0, -math.inf]), log_q)
    ).backward()
    assert log_q.grad[2] > 0 > log_q.grad[0]
