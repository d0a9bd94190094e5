import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest, norm

from zoapmc.samplers.fors.core import PATHS, TARGET_CLIP_RATE, BernoulliFactory, ClipStatistics, StepSequence


class GaussianTilt(StepSequence):
    """One step from a standard normal proposal to a normal of this mean and precision."""

    steps = 1

    def __init__(self, mean, precision):
        self.mean, self.precision, self.score_count = mean, precision, 0

    def choose_anchor(self, x, step, rng):
        return x

    def compute_score(self, x, step, is_anchor):
        self.score_count += len(x)
        return x - self.precision * (x - self.mean)

    def get_proposal_variances(self, step):
        ones = torch.ones(len(step), 1, dtype=torch.float64, device=step.device)
        return ones, 0 * ones

    def compute_proposal_mean(self, anchor, score, eta):
        return 0 * anchor, 0 * anchor


def draw_tilted(factory, sequence, device="cpu"):
    x = torch.zeros(20_000, 1, dtype=torch.float64, device=device)
    x, clipping = factory.run(sequence, x, torch.Generator(device).manual_seed(0))
    return x[:, 0].cpu(), clipping


@pytest.mark.parametrize("path", PATHS)
def test_rejection_turns_the_proposal_into_the_target(path, device):
    x, clipping = draw_tilted(BernoulliFactory(1.5, path), GaussianTilt(0.15, 1.15), device)
    assert kstest(x, norm(0.15, 1.15**-0.5).cdf).pvalue > 0.01
    assert float(x.var()) == pytest.approx(1 / 1.15, rel=0.03)
    assert clipping.clip_rate < 0.01


def test_an_oversized_step_raises_the_clip_rate():
    _, clipping = draw_tilted(BernoulliFactory(), GaussianTilt(2.0, 1.0))
    assert clipping.clip_rate > 0.5
    assert not clipping.check.passed


def test_the_cost_matches_its_estimate():
    sequence = GaussianTilt(0.0, 1.0)
    x, clipping = draw_tilted(BernoulliFactory(), sequence)
    assert sequence.score_count == len(x) + clipping.estimate_count
    assert sequence.score_count / len(x) == pytest.approx(BernoulliFactory().cost, rel=0.02)


@given(st.sampled_from(list(PATHS)), st.floats(-3, 3), st.floats(-3, 3))
def test_a_path_ends_at_the_proposal_and_moves_at_its_velocity(name, end, start):
    time = torch.linspace(0, 1, 1001, dtype=torch.float64)
    position, velocity = PATHS[name](torch.full_like(time, end), torch.full_like(time, start), time)
    assert float(position[-1]) == pytest.approx(end, abs=1e-12)
    assert torch.allclose(position[1:] - position[0], torch.cumulative_trapezoid(velocity, time), atol=1e-5)


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_steps_shrink_exactly_when_the_clip_rate_exceeds_its_target(estimate_count, fraction):
    clipping = ClipStatistics(estimate_count, math.floor(fraction * estimate_count))
    assert 0.5 <= clipping.step_factor <= 2
    assert (clipping.step_factor < 1) == (clipping.clip_rate > TARGET_CLIP_RATE)
