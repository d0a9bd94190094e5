"""`zoapmc simulate`."""

from pathlib import Path

import click

from zoapmc.commands._running import add_job_options


@click.command("simulate")
@add_job_options
@click.option(
    "--input", "values", required=True, type=click.Path(path_type=Path), help="The unknown's values."
)
@click.option("--output", required=True, type=click.Path(path_type=Path), help="The file to write.")
@click.option("--noise", is_flag=True, help="Add the job's measurement noise, drawn from its seed.")
@click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
def command(
    source: str,
    overrides: tuple[str, ...],
    device: str | None,
    values: Path,
    output: Path,
    noise: bool,
    overwrite: bool,
) -> None:
    """Run the simulator of JOB once. With named parts, the input file holds an array under each name."""
    from zoapmc.errors import JobError
    from zoapmc.jobs.job import load_job
    from zoapmc.runs.simulation import simulate

    if output.exists() and not overwrite:
        raise JobError(f"{output} already exists. Choose another name, or --overwrite.")
    simulate(load_job(source, overrides), values, output, noise, device)
    click.echo(f"Wrote {output}")
