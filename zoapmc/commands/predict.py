"""`zoapmc predict`."""

from pathlib import Path
from typing import Any

import click

from zoapmc.commands._running import open_progress_display, print_outcome
from zoapmc.errors import JobError


@click.command("predict")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--job", "source", metavar="JOB", help="Another scenario's job. By default, the result's own.")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The output directory.")
@click.option("--samples", type=click.IntRange(1), metavar="N", help="Run only the first N samples.")
@click.option(
    "--prior", type=click.IntRange(0), default=0, metavar="N", help="Also run N draws of the prior."
)
@click.option("--set", "overrides", multiple=True, metavar="A.B=VALUE", help="Override a key of the job.")
@click.option("--device", help="cpu, cuda or cuda:N. By default, CUDA where there is one.")
@click.option(
    "--resume", is_flag=True, help="Accept a finished prediction. An unfinished one always continues."
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier prediction in the directory.")
def command(
    directory: Path, source: str | None, output: Path, overrides: tuple[str, ...], **options: Any
) -> None:
    """Run the samples in DIR through its job's simulator, or another's, and write the forecasts."""
    from zoapmc.formats.results import read_result
    from zoapmc.runs.prediction import predict
    from zoapmc.runs.scenario import load_scenario_job
    from zoapmc.samplers.sampler import Status

    result = read_result(directory)
    if output.resolve() == directory.resolve():
        raise JobError(f"{output} holds the samples. Give the prediction a separate directory.")
    job = load_scenario_job(result, source, overrides)
    try:
        with open_progress_display() as on_progress:
            result = predict(
                result,
                job,
                output,
                progress=lambda done, total: on_progress(Status("predicting", done / total), None),
                **options,
            )
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Run the same command again to continue.") from None
    assert result.outputs
    click.echo(
        f"{len(result.outputs.rows):,} samples run, in {result.queries:,} queries and {result.seconds:.1f} s"
    )
    print_outcome(result, output)
