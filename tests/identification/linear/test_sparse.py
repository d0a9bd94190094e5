import numpy as np
import pytest

import zoapmc
from tests.identification.linear.maps import run_detector
from tests.problems import make_job
from zoapmc.blackbox.counted_simulator import CountedSimulator
from zoapmc.identification.linear import sparse
from zoapmc.queries import QueryCounter

INDICES = np.random.default_rng(0).integers(400, size=(150, 3))


def sum_scattered_elements(x):
    return x[INDICES].sum(1)


@pytest.mark.parametrize(
    ("max_seconds", "seconds_per_query", "max_directions", "is_detected"),
    [(0, 1e-9, 1000, False), (0, 1.0, 1000, True), (0, 1e-9, 300, True), (20, 1e-9, 1000, True)],
)
def test_slow_recovery_is_skipped_if_probing_is_faster(
    max_seconds, seconds_per_query, max_directions, is_detected, monkeypatch
):
    monkeypatch.setattr(sparse, "MAX_RECOVERY_SECONDS", max_seconds)
    limits = {"max_directions": max_directions, "counter": QueryCounter(seconds_per_query=seconds_per_query)}
    candidate, _ = run_detector(sum_scattered_elements, (400,), sparse.detect_sparsity, **limits)
    assert (candidate is not None) == is_detected


def test_job_keeps_its_choice_on_resume_after_seconds_per_query_changes(tmp_path, monkeypatch):
    calls = []

    def forward(x):
        calls.append(x)
        if len(calls) == 45:
            raise KeyboardInterrupt
        return sum_scattered_elements(x)

    problem = make_job(forward, np.ones(150), [400], samples=8)
    monkeypatch.setattr(sparse, "MAX_RECOVERY_SECONDS", 0)
    monkeypatch.setattr(CountedSimulator, "seconds_per_query", 1.0)
    with pytest.raises(KeyboardInterrupt):
        zoapmc.run(problem, tmp_path)
    slow = zoapmc.run(problem)
    monkeypatch.setattr(CountedSimulator, "seconds_per_query", 1e-9)
    resumed, fast = zoapmc.run(problem, tmp_path, resume=True), zoapmc.run(problem)
    np.testing.assert_array_equal(resumed.samples, slow.samples)
    assert slow.queries < 150 and fast.queries > 400
