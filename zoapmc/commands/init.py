"""`zoapmc init`."""

import shutil
from pathlib import Path

import click

from zoapmc.errors import JobError


@click.command("init")
@click.argument("example", required=False)
@click.option("-o", "--output", type=click.Path(path_type=Path), default=".", help="The output directory.")
def command(example: str | None, output: Path) -> None:
    """Write the commented job EXAMPLE, with its files. With no name, list the examples."""
    from zoapmc.jobs.examples import get_example_directory, list_examples

    if example is None:
        for label, directory in list_examples().items():
            title = (directory / "job.yaml").read_text(encoding="utf-8").partition("\n")[0]
            click.echo(f"{label:<16}{title.lstrip('# ')}")
        return
    source = get_example_directory(example.removeprefix("example:"))
    files = [path.relative_to(source) for path in sorted(source.rglob("*")) if path.is_file()]
    files = [name for name in files if "__pycache__" not in name.parts]
    for name in files:
        if (output / name).exists():
            raise JobError(f"{output / name} already exists. Choose another directory with -o.")
    for name in files:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, output / name)
    click.echo(f"Wrote {output / 'job.yaml'}")
