import itertools

import pytest
import torch

from zoapmc.samplers.discrete.design import NetworkDesign
from zoapmc.samplers.discrete.learner import AdamOptimizer

FIXED_ORDER = [
    NetworkDesign("autoregressive", (5,), 2, 12),
    NetworkDesign("autoregressive", (6,), 2, 12, bits=3),
    NetworkDesign("autoregressive", (3,), 3, 12),
    NetworkDesign("autoregressive", (1,), 4, 3),
    NetworkDesign("autoregressive", (10,), 2, 8),
    NetworkDesign("lattice", (2, 3), 2, 8),
    NetworkDesign("lattice", (2, 2), 3, 8),
]
RANDOM_PATH = [
    NetworkDesign("masked", (4,), 2, 8),
    NetworkDesign("masked", (3,), 3, 8, reveal=(1, 2)),
    NetworkDesign("uniform", (2,), 2, 8, steps=2, stickiness=1.0),
    NetworkDesign("uniform", (2,), 3, 8, steps=3, stickiness=1.0),
]


def build_random_network(design, device):
    network, rng = design.build(device).requires_grad_(False), torch.Generator(device).manual_seed(0)
    for parameter in network.parameters():
        parameter.normal_(0, 0.25, generator=rng)
    states = itertools.product(range(design.categories), repeat=network.sites)
    return network, torch.tensor(list(states), dtype=torch.uint8, device=device), rng


def compute_indicators(x, states):
    return (x[:, None] == states).all(2).float()


@pytest.mark.parametrize("design", FIXED_ORDER)
def test_scores_are_the_probabilities_of_draws(design, device):
    network, states, rng = build_random_network(design, device)
    probabilities = network.score_paths(states, rng).exp()
    x, log_q = network.generate(20_000, rng)
    assert float(probabilities.sum()) == pytest.approx(1, abs=1e-5)
    assert torch.allclose(log_q, network.score_paths(x, rng), atol=1e-4)
    assert (compute_indicators(x, states).mean(0) - probabilities).abs().max() < 0.012


@pytest.mark.parametrize("design", RANDOM_PATH)
def test_path_weights_are_unbiased_in_both_directions(design, device):
    network, states, rng = build_random_network(design, device)
    x, log_ratio = network.generate(40_000, rng)
    hits = compute_indicators(x, states)
    assert ((hits * (-log_ratio).exp()[:, None]).mean(0) - 1).abs().max() < 0.2
    probabilities = torch.stack(
        [network.score_paths(states.repeat(100, 1), rng).exp().view(100, -1) for _ in range(40)]
    )
    assert (probabilities.mean((0, 1)) - hits.mean(0)).abs().max() < 0.015


def test_the_denoising_loss_is_the_mean_over_orders():
    network, states, rng = build_random_network(RANDOM_PATH[0], torch.device("cpu"))
    x = states[5].expand(20_000, -1)
    assert float(network.compute_cross_entropy(x, rng).mean()) == pytest.approx(
        -float(network.score_paths(x, rng).mean()), rel=0.05
    )


def test_blocks_are_revealed_only_in_training():
    network, _, rng = build_random_network(
        NetworkDesign("masked", (7,), 2, 4, reveal=(3, 3)), torch.device("cpu")
    )
    x = torch.zeros(1, 7, dtype=torch.uint8)
    assert network.train().draw_path(x, rng)[0].bincount().tolist() == [3, 3, 1]
    assert network.eval().draw_path(x, rng)[0].bincount().tolist() == [1] * 7


def test_the_lattice_network_is_invariant_to_label_permutations():
    network, states, rng = build_random_network(FIXED_ORDER[-1], torch.device("cpu"))
    swapped = torch.tensor([1, 0, 2], dtype=torch.uint8)[states.long()]
    assert torch.allclose(network.score_paths(states, rng), network.score_paths(swapped, rng), atol=1e-5)


def test_the_optimizer_matches_adam_in_any_memory_layout():
    actual, expected = (torch.nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last) for _ in range(2))
    expected.load_state_dict(actual.state_dict())
    x, state = torch.linspace(-1, 1, 27).view(1, 3, 3, 3), None
    adam = torch.optim.Adam(expected.parameters(), 0.1, (0.9, 0.99))
    for _ in range(3):
        learner = AdamOptimizer(actual, state)
        learner.update((actual(x) - 3).square().sum(), 0.1)
        state = learner.state
        adam.zero_grad()
        (expected(x) - 3).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1)
        adam.step()
    assert torch.allclose(actual.weight, expected.weight, atol=1e-4)
