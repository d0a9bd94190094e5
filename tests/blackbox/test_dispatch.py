"""Concurrency, retries, back-off and the journal, with a runner that starts no process."""

import resource
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.blackbox.programs import evaluate_rows, make_indexed_rows
from zoapmc.blackbox.backoff import Backoff
from zoapmc.blackbox.counted_simulator import MAX_CONSECUTIVE_FAILURES
from zoapmc.blackbox.external import ExternalSpec
from zoapmc.blackbox.journal import MIN_OUTAGE_FAILURES
from zoapmc.blackbox.runner import Failure, Runner
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import JobError, RunError

ALWAYS_FAILS = 99


class FlakyRunner(Runner):
    """Returns `compute_output` of its input, after failing `failure_counts[row]` times."""

    def __init__(self, failure_counts=(), compute_output=lambda x: x):
        self.failure_counts, self.compute_output = dict(enumerate(failure_counts)), compute_output
        self.run_counts, self.start_times = Counter(), []

    def run(self, rows, query_indices, expected):
        x = rows["x"][0]
        row = int(x[0])
        self.run_counts[row] += 1
        self.start_times.append(time.monotonic())
        time.sleep(row * 7 % 3 * 1e-4)
        is_failure = self.run_counts[row] <= self.failure_counts.get(row, 0)
        yield [Failure(f"row {row}") if is_failure else expected.validate_output(self.compute_output(x))]

    def close(self):
        pass


def build_simulator(runner, directory=None, **keys):
    class Spec(ExternalSpec):
        def create_runner(self, context):
            return runner

    context = SimulatorContext({"x": (2,)}, torch.device("cpu"), Path(), directory, output_shape=(2,))
    return closing(Spec(type="test", **{"backoff": 0} | keys).build(context))


def evaluate_with_runner(runner, directory, inputs, start_index=0, max_total_retries=None, **keys):
    with build_simulator(runner, directory, **keys) as simulator:
        return evaluate_rows(simulator, inputs, start_index=start_index, max_total_retries=max_total_retries)


def assert_same_result(a, b):
    np.testing.assert_array_equal(a.outputs, b.outputs)
    assert (a.retries, a.failure_message) == (b.retries, b.failure_message)


FAILURE_COUNTS = st.lists(st.sampled_from([0, 0, 0, 1, 2, ALWAYS_FAILS]), min_size=1, max_size=20)


@given(FAILURE_COUNTS, st.integers(0, 3), st.none() | st.integers(0, 12), st.integers(1, 8))
def test_any_worker_count_matches_a_sequential_loop(failure_counts, retries, max_total_retries, workers):
    remaining_retries, expected, run_counts = (
        1000 if max_total_retries is None else max_total_retries,
        make_indexed_rows(len(failure_counts)),
        Counter(),
    )
    for row, failure_count in enumerate(failure_counts):
        used = min(failure_count, retries, remaining_retries)
        remaining_retries, run_counts[row] = remaining_retries - used, 1 + used
        if used < failure_count:
            expected[row] = np.nan
    runner = FlakyRunner(failure_counts)
    batch_result = evaluate_with_runner(
        runner,
        None,
        make_indexed_rows(len(failure_counts)),
        max_total_retries=max_total_retries,
        retries=retries,
        workers=workers,
    )
    assert runner.run_counts == run_counts
    assert batch_result.retries == run_counts.total() - len(failure_counts)
    if np.isnan(expected).all():
        assert batch_result.outputs is None
    else:
        np.testing.assert_array_equal(batch_result.outputs, expected)


def test_concurrency_equals_the_worker_count():
    barrier, active, concurrency = threading.Barrier(5, timeout=60), [], []

    def compute_output(x):
        active.append(1)
        concurrency.append(len(active))
        barrier.wait()
        active.pop()
        return x

    evaluate_with_runner(FlakyRunner(compute_output=compute_output), None, make_indexed_rows(20), workers=5)
    assert max(concurrency) == 5


def test_invalid_values_are_retried_only_once():
    assert (
        evaluate_with_runner(
            FlakyRunner(compute_output=lambda x: x * np.nan), None, make_indexed_rows(1), retries=5
        ).retries
        == 1
    )


def test_retry_delays_increase():
    runner = FlakyRunner([2])
    evaluate_with_runner(runner, None, make_indexed_rows(1), backoff=0.05)
    assert (np.diff(runner.start_times) > [0.045, 0.05]).all()


def test_routine_failures_exhaust_the_delay_budget_and_an_outage_restores_it():
    backoff = Backoff(1.0, 2)
    assert (
        1 <= backoff.compute_delay(1) < 2 <= backoff.compute_delay(2) < 4
        and backoff.delay_budget_seconds == 6
    )
    backoff.record_elapsed_time(6.0, is_idle=True)
    for _ in range(100):
        backoff.record_failed_query()
        backoff.record_success()
    assert backoff.delay_budget_seconds == 0
    for _ in range(MIN_OUTAGE_FAILURES):
        backoff.record_failed_query()
    assert backoff.is_outage
    assert backoff.delay_budget_seconds == 6


@pytest.mark.parametrize("count", [2, 8, 64])
def test_jitter_separates_simultaneous_retries(count):
    backoff = Backoff(1.0, 2)
    assert np.diff(sorted(backoff.compute_delay(1) for _ in range(count))).min() > 0.4 / count


def test_new_rows_are_not_started_during_an_outage():
    runner = FlakyRunner()
    runner.compute_output = lambda x: x if time.monotonic() > runner.start_times[0] + 0.1 else x[:1]
    batch_result = evaluate_with_runner(runner, None, make_indexed_rows(100), backoff=0.2)
    np.testing.assert_array_equal(batch_result.outputs, make_indexed_rows(100))
    assert 1 <= batch_result.retries <= MIN_OUTAGE_FAILURES


def test_permanent_failure_aborts_a_long_batch():
    runner = FlakyRunner([0] + [ALWAYS_FAILS] * 5000)
    with pytest.raises(RunError, match=f"last {MAX_CONSECUTIVE_FAILURES} queries failed. row"):
        evaluate_with_runner(runner, None, make_indexed_rows(5000), retries=0)
    assert runner.run_counts.total() == MAX_CONSECUTIVE_FAILURES + 1


@given(
    st.lists(st.sampled_from([0, 1, ALWAYS_FAILS]), max_size=MIN_OUTAGE_FAILURES - 1),
    st.none() | st.integers(0, 4),
)
def test_journal_replays_the_same_results(failure_counts, max_total_retries):
    failure_counts, replay_runner = [0, *failure_counts, 0], FlakyRunner()
    with tempfile.TemporaryDirectory() as directory:
        first = evaluate_with_runner(
            FlakyRunner(failure_counts),
            Path(directory),
            make_indexed_rows(len(failure_counts)),
            max_total_retries=max_total_retries,
            workers=3,
        )
        assert_same_result(
            first,
            evaluate_with_runner(
                replay_runner,
                Path(directory),
                make_indexed_rows(len(failure_counts)),
                max_total_retries=max_total_retries,
            ),
        )
    assert not replay_runner.run_counts


@pytest.mark.parametrize("dtype", ["f4", ">f8", "c8", "c16", "i2"])
def test_journal_preserves_each_dtype(tmp_path, dtype):
    first = evaluate_with_runner(
        FlakyRunner(compute_output=lambda x: (x / 3).astype(dtype)), tmp_path, make_indexed_rows(4)
    )
    second = evaluate_with_runner(FlakyRunner([ALWAYS_FAILS]), tmp_path, make_indexed_rows(4))
    assert_same_result(first, second)
    assert first.outputs.dtype == second.outputs.dtype


def test_journal_truncated_at_any_byte_keeps_complete_records(tmp_path):
    first = evaluate_with_runner(FlakyRunner(), tmp_path, make_indexed_rows(3))
    journal_bytes, repeated_run_counts = (tmp_path / "journal").read_bytes(), []
    for size in range(len(journal_bytes) + 1):
        (tmp_path / "journal").write_bytes(journal_bytes[:size] + b"\0" * (size % 2 * 40))
        runner = FlakyRunner()
        assert_same_result(first, evaluate_with_runner(runner, tmp_path, make_indexed_rows(3)))
        assert (tmp_path / "journal").read_bytes() == journal_bytes
        repeated_run_counts.append(runner.run_counts.total())
    assert list(dict.fromkeys(repeated_run_counts)) == [3, 2, 1, 0]


def test_a_full_disk_stops_the_run_and_keeps_what_was_written(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    interrupted_runner, resumed_runner = FlakyRunner(), FlakyRunner()
    resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1]))
    try:
        with pytest.raises(RunError, match="--resume"):
            evaluate_with_runner(interrupted_runner, tmp_path, make_indexed_rows(20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    np.testing.assert_array_equal(
        evaluate_with_runner(resumed_runner, tmp_path, make_indexed_rows(20)).outputs, make_indexed_rows(20)
    )
    assert interrupted_runner.run_counts.total() > 1
    assert interrupted_runner.run_counts.total() + resumed_runner.run_counts.total() == 21


def test_same_input_at_different_indices_is_run_twice(tmp_path):
    noise = iter(range(100))
    runner, x = FlakyRunner(compute_output=lambda x: x + next(noise)), np.zeros((2, 2))
    assert evaluate_with_runner(runner, tmp_path, x[:1], start_index=1).outputs[:, 0].tolist() == [0]
    assert evaluate_with_runner(runner, tmp_path, x).outputs[:, 0].tolist() == [1, 0]
    assert evaluate_with_runner(runner, tmp_path, x, start_index=2).outputs[:, 0].tolist() == [2, 3]


def test_input_at_a_shifted_index_is_replayed(tmp_path):
    evaluate_with_runner(FlakyRunner([0, 1]), tmp_path, make_indexed_rows(5), start_index=10)
    for _ in range(2):
        runner = FlakyRunner()
        batch_result = evaluate_with_runner(runner, tmp_path, make_indexed_rows(5)[::-1], start_index=8)
        np.testing.assert_array_equal(batch_result.outputs, make_indexed_rows(5)[::-1])
        assert (batch_result.retries, runner.run_counts) == (1, {})


@pytest.mark.parametrize("failure_counts", [[ALWAYS_FAILS], [0] + [ALWAYS_FAILS] * MIN_OUTAGE_FAILURES])
def test_the_outage_that_ended_a_run_is_not_replayed(tmp_path, failure_counts):
    evaluate_with_runner(FlakyRunner(failure_counts), tmp_path, make_indexed_rows(len(failure_counts)))
    fixed_runner = FlakyRunner()
    np.testing.assert_array_equal(
        evaluate_with_runner(fixed_runner, tmp_path, make_indexed_rows(len(failure_counts))).outputs,
        make_indexed_rows(len(failure_counts)),
    )
    assert fixed_runner.run_counts.total() == failure_counts.count(ALWAYS_FAILS)


def test_journal_of_a_later_format_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "journal").write_bytes(b"zoapmc journal 2\nmore")
    with pytest.raises(JobError, match="this version"):
        evaluate_with_runner(FlakyRunner(), tmp_path, make_indexed_rows(1))
    assert (tmp_path / "journal").read_bytes().endswith(b"more")
