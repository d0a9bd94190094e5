import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.blackbox.programs import (
    IDENTITY_SCRIPT,
    build_simulator,
    evaluate_once,
    evaluate_rows,
    make_indexed_rows,
    make_shell_section,
    read_lines,
)
from zoapmc.blackbox.seeds import compute_query_seed
from zoapmc.errors import JobError

PARTS = {"field": (2, 2), "rate": ()}
VALUES = {"field": [[[1.0, 2.0], [3.0, 4.0]]], "rate": [1 / 3]}


@pytest.mark.parametrize("extension", ["txt", "csv", "npy", "h5", "mat", "bin"])
def test_each_format_preserves_values_and_shape(tmp_path, extension):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    section = {"type": "command", "command": ["cp", "{input}", "{output}"]}
    section |= {"input": f"x.{extension}", "output": f"out/y.{extension}"}
    with build_simulator(tmp_path, section, {"x": (3, 4)}, (3, 4)) as simulator:
        np.testing.assert_array_equal(evaluate_rows(simulator, x).outputs, x)


def test_deck_contains_template_inputs_and_rendered_files(tmp_path):
    directory = tmp_path / "my job; $HOME"
    (directory / "deck/sub").mkdir(parents=True)
    (directory / "deck/sub/fixed").write_text("7\n")
    (directory / "deck/card").write_bytes(b"\xe9 {{rate}} {{ rate:6.2f}}\r\n")
    (directory / "deck/run").write_text('#!/bin/sh\ncp card "$1"; cat sub/fixed k.dat > part\n')
    (directory / "deck/run").chmod(0o555)
    section = {
        "type": "command",
        "command": [["./run", "{job_dir}/seen"], ["cp", "part", "{output}"]],
        "template": "deck",
        "inputs": {"k.dat": {"part": "field", "order": "F"}},
        "render": ["card"],
        "output": "y.txt",
        "workers": 4,
        "retries": 0,
    }
    with build_simulator(directory, section, PARTS, (5,)) as simulator:
        batch_result = evaluate_rows(simulator, {name: values * 12 for name, values in VALUES.items()})
    assert batch_result.outputs.tolist() == [[7, 1, 3, 2, 4]] * 12
    assert (directory / "seen").read_bytes() == b"\xe9 0.3333333333333333   0.33\r\n"


def test_single_input_file_concatenates_the_parts(tmp_path):
    with build_simulator(tmp_path, make_shell_section(IDENTITY_SCRIPT), PARTS, (5,)) as simulator:
        assert evaluate_rows(simulator, VALUES).outputs.tolist() == [[1, 2, 3, 4, 1 / 3]]


def test_template_copy_skips_the_work_directory_and_symlink_cycles(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert not evaluate_once(
        tmp_path, make_shell_section(f"test ! -e work && test ! -e loop && {IDENTITY_SCRIPT}", template=".")
    ).failure_message


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"output": "../y.txt"}, "inside the query's working directory"),
        ({"input": "/tmp/x.txt"}, "inside the query's working directory"),
        ({"output": "x.txt"}, "named twice"),
        ({"input": None}, "give 'input', 'inputs' or 'render'"),
        ({"command": "model x.txt"}, "no shell is used"),
        ({"command": ["cp", {"input": None}]}, "in quotes"),
        ({"command": ["no-such-program-here"]}, "not on PATH"),
        ({"command": ["{job_dir}/absent"]}, "does not exist"),
        ({"command": ["./card"]}, "not executable"),
        ({"template": "absent"}, "not a directory"),
        ({"inputs": {"k.txt": "feild"}}, "did you mean 'field'"),
        ({"input": None, "inputs": {"k.txt": "field"}}, "'rate' never reaches the program"),
        ({"render": ["card"]}, "did you mean 'rate'"),
        ({"render": ["array"]}, "not a scalar"),
        ({"render": ["beyond"]}, "out of range for shape [2, 2]"),
        ({"output": []}, "at least 1 item"),
        ({"output": {"file": "y.txt", "instructions": "plain"}}, "not a PEST instruction file"),
        ({"output": {"file": "y.txt", "instructions": "plain", "columns": 1}}, "'columns' does not apply"),
        ({"output": {"file": "y.txt", "time": "t"}}, "give the 'columns'"),
        ({"output": {"file": "y.txt", "time": "t", "columns": "q"}}, "needs a measurement"),
        ({"render": ["plain"]}, "holds no {{part}}"),
        ({"workers": 0}, "workers"),
    ],
)
def test_invalid_configuration_is_rejected_before_any_run(tmp_path, keys, message):
    texts = {"card": "{{rat}}", "array": "{{field}}", "plain": "1", "beyond": "{{field[0, 2]}}"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(JobError, match=re.escape(message)):
        build_simulator(tmp_path, make_shell_section(IDENTITY_SCRIPT) | keys, PARTS)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("true", "did not write y.txt"),
        (": > y.txt", "empty"),
        ("head -n 1 x.txt > y.txt", r"shape \(1,\).*shape \(2,\)"),
        ("echo 1 -0.1E+031 > y.txt", "value 2 of 2 is -1e\\+30"),
        ("echo 1 '*****' > y.txt", "value 2 of 2 is nan"),
        ("echo NaN 1 > y.txt", "value 1 of 2 is nan"),
        ("echo 1 -999 > y.txt", "simulator.invalid"),
        (f"{IDENTITY_SCRIPT}; exit 3", "exited with status 3"),
        ("kill -SEGV $$", "signal 11"),
    ],
)
def test_failed_query_returns_nan_and_its_reason(tmp_path, script, message):
    (tmp_path / "deck").mkdir()
    (tmp_path / "deck/y.txt").write_text("1 2")
    script = f'if [ "$(head -n 1 x.txt)" = 0.0 ]; then {IDENTITY_SCRIPT}; else {script}; fi'
    batch_result = evaluate_once(
        tmp_path, make_shell_section(script, template="deck", retries=0, invalid=[-999]), 2
    )
    np.testing.assert_array_equal(batch_result.outputs, [[0, 0.5], [np.nan, np.nan]])
    assert re.search(message, batch_result.failure_message.splitlines()[0])


def test_truncated_binary_output_is_a_failed_query(tmp_path):
    batch_result = evaluate_once(
        tmp_path, make_shell_section("head -c 136 x.npy > y.npy", input="x.npy", output="y.npy")
    )
    assert batch_result.outputs is None


@pytest.mark.parametrize("invalid_value", ["-0.1E+031", "*****", "NaN"])
def test_unobserved_entries_may_be_invalid(tmp_path, invalid_value):
    batch_result = evaluate_once(
        tmp_path, make_shell_section(f"echo 4 '{invalid_value}' > y.txt"), observed=np.array([True, False])
    )
    assert (batch_result.outputs[0, 0], batch_result.failure_message) == (4, "")


def test_fortran_exponents_are_parsed(tmp_path):
    assert evaluate_once(tmp_path, make_shell_section("echo 1.0D-03 1.234-105 > y.txt")).outputs.tolist() == [
        [1e-3, 1.234e-105]
    ]


def test_an_empty_invalid_list_allows_huge_values(tmp_path):
    assert evaluate_once(
        tmp_path, make_shell_section("echo 1 2e33 > y.txt", invalid=[])
    ).outputs.tolist() == [[1, 2e33]]


def test_large_stdout_and_stderr_do_not_block(tmp_path):
    script = f"head -c 10000000 /dev/zero; head -c 10000000 /dev/zero >&2; {IDENTITY_SCRIPT}"
    np.testing.assert_array_equal(
        evaluate_once(tmp_path, make_shell_section(script)).outputs, make_indexed_rows(1)
    )


def test_failure_message_has_the_command_directory_and_both_streams(tmp_path):
    script = r"seq 5000; printf 'bad \033[2Jdeck\n'; echo no licence | tr a-z A-Z >&2; exit 1"
    failure = evaluate_once(tmp_path, make_shell_section(script, retries=0)).failure_message
    (kept_directory,) = (tmp_path / "work/failed").iterdir()
    assert all(
        text in failure for text in ["sh -c", str(kept_directory), "5000\n    bad ?[2Jdeck", "NO LICENCE"]
    )
    assert len(failure) < 1000
    assert read_lines(kept_directory / "x.txt") == ["0.0", "0.5"]


def test_relative_script_path_gets_a_job_dir_hint(tmp_path):
    (tmp_path / "model.sh").write_text(IDENTITY_SCRIPT)
    assert (
        "{job_dir}/model.sh"
        in evaluate_once(tmp_path, make_shell_section("", command=["sh", "model.sh"])).failure_message
    )
    assert (
        "{job_dir}"
        not in evaluate_once(tmp_path, make_shell_section("exit 1 #" + "long" * 100)).failure_message
    )


def test_keep_failed_limits_directories_and_keeps_the_reported_one(tmp_path):
    for start_index in (0, 100):
        failure = evaluate_once(
            tmp_path, make_shell_section("exit 1", workers=8, keep_failed=2), 8, start_index=start_index
        ).failure_message
        kept_directories = list((tmp_path / "work/failed").iterdir())
        assert len(kept_directories) == 2
        assert any(f"{directory}\n" in failure for directory in kept_directories)


def test_simulator_runs_without_a_work_directory_or_measurement(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = "case $(head -n 1 x.txt) in 0.0) seq 3 > y.txt;; 1.0) seq 2 > y.txt;; *) exit 1;; esac"
    with build_simulator(
        tmp_path, make_shell_section(script, retries=0), output_shape=None, has_work_directory=False
    ) as simulator:
        assert "(3,), and another (2,)" in evaluate_rows(simulator, make_indexed_rows(2)).failure_message
        kept_directory = Path(
            re.search("kept: (.*)", evaluate_rows(simulator, make_indexed_rows(3)[2:]).failure_message)[1]
        )
    assert (kept_directory / "x.txt").exists()
    shutil.rmtree(kept_directory.parent.parent)
    assert not list(tmp_path.iterdir())


def test_transient_license_failures_are_retried(tmp_path):
    script = f"""
        echo 1 >> "$1/seats"; sleep 0.02
        if mkdir "$1/first" || mkdir "$1/second"; then status=1; else {IDENTITY_SCRIPT}; status=0; fi
        echo -1 >> "$1/seats"; exit $status"""
    batch_result = evaluate_once(tmp_path, make_shell_section(script, backoff=0.01, workers=2), 6)
    np.testing.assert_array_equal(batch_result.outputs, make_indexed_rows(6))
    assert batch_result.retries == 2
    assert np.loadtxt(tmp_path / "seats").cumsum().max() <= 2


def test_a_run_fifty_times_slower_than_the_rest_completes(tmp_path):
    script = f'if [ "$(head -n 1 x.txt)" = 7.0 ]; then sleep 0.5; else sleep 0.01; fi; {IDENTITY_SCRIPT}'
    batch_result = evaluate_once(tmp_path, make_shell_section(script, workers=2), 10)
    np.testing.assert_array_equal(batch_result.outputs, make_indexed_rows(10))
    assert batch_result.retries == 0


def test_seed_is_passed_as_an_argument_a_variable_and_a_template_field(tmp_path):
    (tmp_path / "card").write_text("{{seed}}")
    section = make_shell_section(
        "seed=7; echo {seed} $ZOAPMC_SEED $(cat card) ${seed} > y.txt", render=["card"], workers=2
    )
    with build_simulator(tmp_path, section, output_shape=(4,)) as simulator:
        outputs = evaluate_rows(simulator, make_indexed_rows(2), start_index=3).outputs
    assert outputs.tolist() == [[compute_query_seed(0, query_index)] * 3 + [7] for query_index in (3, 4)]


def test_a_value_that_cannot_fit_its_field_fails_without_a_run(tmp_path):
    (tmp_path / "card").write_text("{{x[0]:2d}}")
    with build_simulator(
        tmp_path, make_shell_section(f'echo >> "$1/runs"; {IDENTITY_SCRIPT}', render=["card"], retries=0)
    ) as simulator:
        batch_result = evaluate_rows(simulator, [[12.0, 0], [123.0, 0]])
    assert "123.0 does not fit the 2 characters of {{x[0]}} in card" in batch_result.failure_message
    assert len(read_lines(tmp_path / "runs")) == 1
