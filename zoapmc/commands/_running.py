"""Options, progress display and final output shared by the commands that run a simulator."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from zoapmc.blackbox.counted_simulator import CountedSimulator
    from zoapmc.jobs.job import Job
    from zoapmc.result import Result
    from zoapmc.samplers.sampler import ProgressCallback, Status

Command = Callable[..., Any]
_MAX_METRICS = 20
_MAX_FORECASTS = 5
HEARTBEAT_SECONDS = 20.0
VERDICT_COLORS = {"verified": "green", "approximate": "yellow", "failed": "red", None: "yellow"}


def add_job_options(command: Command) -> Command:
    for option in (
        click.option("--device", help="cpu, cuda or cuda:N. By default, CUDA where there is one."),
        click.option(
            "--set", "overrides", multiple=True, metavar="A.B=VALUE", help="Override a key of the job."
        ),
        click.argument("source", metavar="JOB"),
    ):
        command = option(command)
    return command


def add_run_options(command: Command) -> Command:
    for option in (
        click.option("--overwrite", is_flag=True, help="Replace an earlier result or run in the directory."),
        click.option("--resume", is_flag=True, help="Continue from the directory's checkpoint."),
        click.option(
            "-o", "--output", required=True, type=click.Path(path_type=Path), help="The output directory."
        ),
    ):
        command = option(command)
    return add_job_options(command)


@contextmanager
def log_heartbeat(describe_progress: Callable[[], str]) -> Iterator[None]:
    """Unless standard error is a terminal, log `describe_progress()` there every `HEARTBEAT_SECONDS`."""
    stream, start_time, stopped = sys.stderr, time.monotonic(), threading.Event()

    def log_lines() -> None:
        with suppress(OSError):
            while not (stream.isatty() or stopped.wait(HEARTBEAT_SECONDS)):
                click.echo(f"{describe_progress()} ({time.monotonic() - start_time:,.0f} s)", stream)

    (thread := threading.Thread(target=log_lines, daemon=True)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@contextmanager
def open_progress_display() -> Iterator["ProgressCallback"]:
    """Yield a callback that updates a progress bar on a terminal, and otherwise logs stages and progress."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

    class Counters:
        """Formatted at each refresh, so that the query count also updates during a long step."""

        simulator: "CountedSimulator | None" = None
        misfit: float | None = None

        def __str__(self) -> str:
            queries = f"{self.simulator.queries:,} queries" if self.simulator else ""
            return queries + ("" if self.misfit is None else f"  misfit {self.misfit:.3g}")

    console, counters = Console(stderr=True, markup=False, highlight=False), Counters()
    columns = (TextColumn("{task.description:<18}"), BarColumn(), TextColumn("{task.fields[counters]}"))
    time_columns = (TimeElapsedColumn(), TextColumn("left"), TimeRemainingColumn())
    progress = Progress(
        *columns,
        *time_columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=1e6,
    )
    task = progress.add_task("loading", total=1, counters=counters)

    def describe_progress() -> str:
        return f"{progress.tasks[0].description}: {progress.tasks[0].percentage:.0f}% {counters}".rstrip()

    with progress, log_heartbeat(describe_progress):

        def update_progress(status: "Status", simulator: "CountedSimulator | None") -> None:
            if simulator and not counters.simulator and simulator.backend.notes:
                console.print("\n".join(simulator.backend.notes))
            counters.simulator, counters.misfit = simulator, status.misfit
            if not console.is_terminal and status.stage != progress.tasks[0].description:
                console.print(f"{status.stage}: {counters}".rstrip(": "))
            progress.update(task, completed=status.fraction, description=status.stage)

        yield update_progress


def run_and_summarize(job: "Job", output: Path, device: str | None, resume: bool, overwrite: bool) -> None:
    from zoapmc.runs.loop import run_job

    try:
        with open_progress_display() as update_progress:
            result = run_job(
                job, output, device=device, resume=resume, overwrite=overwrite, on_progress=update_progress
            )
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Run the same command with --resume to continue.") from None
    count = len(next(iter(result.parts.values())))
    metrics = ({} if result.chi2 is None else {"chi2": result.chi2}) | result.metrics
    if len(metrics) > _MAX_METRICS:  # per-part and per-group metrics appear only in summary.json
        metrics = {name: value for name, value in metrics.items() if "." not in name}
    click.echo(f"{count:,} samples from {result.queries:,} queries in {result.seconds:.1f} s")
    if metrics:
        click.echo(", ".join(f"{name} {value:.5g}" for name, value in metrics.items()))
    print_outcome(result, output)


def print_outcome(result: "Result", output: Path) -> None:
    from zoapmc.formats.forecasts import build_forecast_row, iter_forecasts
    from zoapmc.formats.results import FORECASTS_FILE

    if result.outputs and len(result.outputs.forecasts):
        click.echo(f"Forecasts, from {len(result.outputs.rows):,} runs: {output / FORECASTS_FILE}")
        for row in map(build_forecast_row, islice(iter_forecasts(result), _MAX_FORECASTS)):
            if row["runs"]:
                line = "  {name}: {median:.5g}, with 90% from {q05:.5g} to {q95:.5g}"
                line += ", in the {runs:,} runs that gave a value" * (row["runs"] != len(result.outputs.rows))
                click.echo(line.format_map(row))
    for warning in result.warnings:
        if warning not in result.reason:
            click.secho(f"Warning: {warning}", err=True, fg="yellow")
    click.secho(f"Verdict: {result.verdict or 'none'}. {result.reason}", fg=VERDICT_COLORS[result.verdict])
    click.echo(f"Report: {output / 'report.html'}")
