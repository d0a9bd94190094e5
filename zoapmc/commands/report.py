"""`zoapmc report`."""

from pathlib import Path

import click


@click.command("report")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
def command(directory: Path) -> None:
    """Rebuild report.html and overview.png from the latest samples in DIR, without running its job."""
    from zoapmc.formats.results import RESULT_FILE
    from zoapmc.runs.preview import UNFINISHED, rebuild_report

    directory = directory.parent if directory.name == RESULT_FILE else directory
    result, notes = rebuild_report(directory)
    for note in notes:
        click.echo(f"Note: {note}", err=True)
    if result.reason == UNFINISHED.reason:
        click.secho(f"Verdict: {result.verdict}. {result.reason}", fg="yellow")
    click.echo(directory / "report.html")
