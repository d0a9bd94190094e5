"""`zoapmc sample`."""

from typing import Any

import click

from zoapmc.commands._running import add_run_options, run_and_summarize


@click.command("sample")
@add_run_options
def command(source: str, overrides: tuple[str, ...], **options: Any) -> None:
    """Sample the target density of JOB or, if it has none, its prior alone, ignoring any measurement."""
    from zoapmc.jobs.job import load_job

    job = load_job(source, overrides)
    run_and_summarize(
        job.model_copy(update={"simulator": None, "measurement": None, "truth": None}), **options
    )
