"""`zoapmc solve`."""

from typing import Any

import click

from zoapmc.commands._running import add_run_options, run_and_summarize
from zoapmc.errors import JobError


@click.command("solve")
@add_run_options
def command(source: str, overrides: tuple[str, ...], **options: Any) -> None:
    """Sample the posterior of JOB: a YAML file, or example:NAME."""
    from zoapmc.jobs.job import load_job

    job = load_job(source, overrides)
    if not job.simulator:
        raise JobError(f"{source} has no 'simulator'. For a target or a prior alone, use: zoapmc sample")
    run_and_summarize(job, **options)
