"""`zoapmc batch`."""

from collections import Counter
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from zoapmc.commands._running import VERDICT_COLORS, log_heartbeat, open_progress_display
from zoapmc.errors import JobError, RunError

_STATUS_COLORS = {"done": "green", "skipped": "dim", "failed": "red", "invalid": "red"}
_MAX_REASONS = 10
_METRIC_FORMATS = {
    "queries": "{:,}",
    "seconds": "{:,.1f}",
    "chi2": "{:.3g}",
    "psnr": "{:.2f}",
    "ssim": "{:.3f}",
    "nrmse": "{:.3g}",
    "log_z": "{:.5g}",
}


@click.command("batch")
@click.argument("source", metavar="FILE")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Gets a directory per job.")
@click.option("--device", help="cpu, cuda or cuda:N. By default, CUDA where there is one.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the jobs on this Dask cluster.")
@click.option("--list", "only_list", is_flag=True, help="List the jobs' names, and run nothing.")
def command(
    source: str, output: Path | None, device: str | None, scheduler: str | None, only_list: bool
) -> None:
    """Run the jobs of a batch FILE, or of example:NAME. A rerun skips what is done and resumes the rest."""
    from zoapmc.jobs.batch_file import SUMMARY, load_batch
    from zoapmc.runs.batch import FAILED, INVALID, BatchRun

    batch = load_batch(source)
    if only_list:
        click.echo("\n".join(entry.name for entry in batch.entries))
        return
    if output is None:
        raise click.UsageError("Missing option '-o' / '--output'.")
    run = BatchRun(replace(batch, scheduler=scheduler or batch.scheduler), output, device)
    total = len(run.rows)

    def open_display(name: str) -> Any:
        click.echo(f"Running {name}", err=True)
        return open_progress_display()

    # Jobs on a cluster have no progress display of their own.
    heartbeat = (
        log_heartbeat(lambda: "waiting for the cluster") if scheduler or batch.scheduler else nullcontext()
    )
    try:
        with heartbeat, closing(run.run(open_display)) as rows:
            for number, row in enumerate(rows, 1):
                message = row["message"] and f": {row['message']}"
                click.echo(f"[{number}/{total}] {row['job']} {row['status']}{message}", err=True)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Run the same command again to continue.") from None
    _print_table(list(run.rows.values()))
    counts = Counter(row["status"] for row in run.rows.values())
    click.echo(f"{', '.join(f'{n:,} {status}' for status, n in counts.items())}. Summary: {output / SUMMARY}")
    if unfinished := counts[FAILED] + counts[INVALID]:
        raise (RunError if counts[FAILED] else JobError)(f"{unfinished:,} of {total:,} jobs did not finish.")


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    keys = [key for key in _METRIC_FORMATS if any(row.get(key) is not None for row in rows)]
    metric_columns = (Column(key, justify="right", no_wrap=True) for key in keys)
    columns = (
        Column("job", overflow="fold"),
        Column("status"),
        Column("verdict", no_wrap=True),
        *metric_columns,
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        status = Text(row["status"], _STATUS_COLORS[row["status"]])
        if row["message"] and "queries" in row:
            status.append(", warned", "yellow")
        cells = ("" if row.get(key) is None else _METRIC_FORMATS[key].format(row[key]) for key in keys)
        verdict = Text(row["verdict"] or "none", VERDICT_COLORS[row["verdict"]]) if "reason" in row else ""
        table.add_row(Text(row["job"]), status, verdict, *cells)
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 400
    console.print(table)
    jobs_by_reason: dict[str, list[str]] = {}
    for row in rows:
        if "reason" in row and row["verdict"] != "verified":
            jobs_by_reason.setdefault(row["reason"], []).append(row["job"])
    for reason, (first, *others) in list(jobs_by_reason.items())[:_MAX_REASONS]:
        click.echo(f"{first}{f' and {len(others):,} more' if others else ''}: {reason}")
    if len(jobs_by_reason) > _MAX_REASONS:
        click.echo("The summary has the other reasons.")
