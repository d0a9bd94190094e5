"""Redirected output, and the process's thread settings."""

import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from tests.blackbox.programs import wait_until
from tests.problems import make_job
from zoapmc.commands import _running, main, report
from zoapmc.jobs.job import parse_job
from zoapmc.runs.loop import run_job
from zoapmc.samplers.sampler import Status


def test_output_in_a_legacy_code_page_escapes_other_characters(monkeypatch):
    monkeypatch.setattr(report, "command", click.command("report")(lambda: click.echo("χ² is 1")))
    outcome = CliRunner(charset="cp1252").invoke(main, ["report"], catch_exceptions=False)
    assert outcome.output == "\\u03c7² is 1\n"


def test_piped_progress_is_logged_during_a_long_step(monkeypatch, capsys):
    monkeypatch.setattr(_running, "HEARTBEAT_SECONDS", 0.01)
    with _running.open_progress_display() as update_progress:
        update_progress(Status("sampling", 0.25), None)
        wait_until(lambda: "sampling: 25% (" in capsys.readouterr().err, timeout_seconds=10)


def test_the_last_reported_stage_is_the_final_draws(tmp_path):
    stages, job = [], parse_job(make_job(lambda x: x, [1.0], [1], samples=8), tmp_path)
    run_job(job, on_progress=lambda status, simulator: stages.append(status.stage))
    assert stages[-1] == "final draws" and "done" not in stages


@pytest.mark.parametrize(("settings", "expected"), [({}, "1000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")])
def test_busy_waiting_is_limited_before_numerical_libraries_load(settings, expected):
    code = (
        "import os, sys, zoapmc; print(os.getenv('GOMP_SPINCOUNT'), *{'torch', 'numpy'} & set(sys.modules))"
    )
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    output = subprocess.check_output([sys.executable, "-c", code], env=inherited | settings, text=True)
    assert output.strip() == expected
