"""`zoapmc check`."""

import time
from itertools import chain

import click

from zoapmc.commands._running import add_job_options, log_heartbeat


@click.command("check")
@add_job_options
@click.option("--no-run", is_flag=True, help="Import and contact nothing; list what the job would run.")
def command(source: str, overrides: tuple[str, ...], device: str | None, no_run: bool) -> None:
    """Validate JOB, test its simulator with a few queries, and estimate the cost of a run."""
    start_time = time.process_time()  # CPU time, since a cold disk cache slows only the first command
    from zoapmc.jobs.job import load_job
    from zoapmc.runs.preflight import list_job_resources, run_preflight

    job = load_job(source, overrides)
    import_seconds = time.process_time() - start_time
    with log_heartbeat(lambda: "checking"):
        for name, text in chain(
            list_job_resources(job), () if no_run else run_preflight(job, device, import_seconds)
        ):
            click.echo(f"  {name:<18}{text}")
    if no_run:
        click.echo(f"The keys of {source} are valid. Its data, prior and simulator were not tried.")
    else:
        click.echo(f"{source} is a valid job.")
