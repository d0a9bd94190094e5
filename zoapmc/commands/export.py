"""`zoapmc export`."""

from pathlib import Path

import click

from zoapmc.errors import JobError


@click.command("export")
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--to", "format", required=True, help="decks, pest, arviz, or an array format such as npy or nifti."
)
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The file or directory to write."
)
@click.option("--job", "source", metavar="JOB", help="For decks: another scenario's job.")
@click.option("--part", help="For an array: which part of the unknown.")
@click.option(
    "--what", type=click.Choice(["samples", "mean", "std"]), help="For an array. By default, samples."
)
@click.option("--like", type=click.Path(path_type=Path), help="For an array: a file whose geometry it takes.")
@click.option("--overwrite", is_flag=True, help="Replace the output file if it exists.")
def command(
    directory: Path,
    format: str,
    output: Path,
    source: str | None,
    part: str | None,
    what: str | None,
    like: Path | None,
    overwrite: bool,
) -> None:
    """Write the samples in DIR for another program."""
    from zoapmc.formats import exports
    from zoapmc.formats.results import RESULT_FILE, read_result

    result, is_array = read_result(directory), format not in ("decks", "pest", "arviz")
    if not is_array and (part or what or like):
        raise JobError("--part, --what and --like are for array formats")
    if source and format != "decks":
        raise JobError("--job is for decks")
    output = exports.resolve_array_path(format, output) if is_array else output
    if output.resolve() == (directory / RESULT_FILE).resolve():
        raise JobError(f"{output} is the result itself. Choose another name.")
    if output.exists() and format != "decks" and not overwrite:
        raise JobError(f"{output} already exists. Choose another name, or --overwrite.")
    output.parent.mkdir(parents=True, exist_ok=True)
    model = None
    if is_array:
        model = exports.write_part(result, part, what or "samples", output, like)
    else:
        from zoapmc.runs.decks import get_element_names, write_decks
        from zoapmc.runs.scenario import load_scenario_job

        if format == "decks":
            write_decks(result, load_scenario_job(result, source), output)
        else:
            write = exports.write_ensemble if format == "pest" else exports.write_arviz
            write(result, get_element_names(result), output)
    click.echo(f"Wrote {output}" + (f", with the geometry of {model}" if model else ""))
    if result.verdict != "verified":
        click.secho(f"Warning: these samples are not verified. {result.reason}", err=True, fg="yellow")
