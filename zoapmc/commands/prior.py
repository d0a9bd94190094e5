"""`zoapmc prior train` and `zoapmc prior list`."""

from pathlib import Path
from typing import Any

import click

from zoapmc.commands._running import log_heartbeat
from zoapmc.errors import JobError


@click.group()
def command() -> None:
    """Train a prior, or list the bundled ones."""


@command.command("list")
def list_priors() -> None:
    """List the bundled priors."""
    from importlib.metadata import entry_points

    from rich.console import Console
    from rich.table import Table

    from zoapmc.prior import PriorSpec

    table = Table("Model", "Type", "Size", "Description", box=None, pad_edge=False)
    for point in entry_points(group=PriorSpec.group):
        for name, *details in getattr(point.load(), "list_bundled", list)():
            table.add_row(name, point.name, *details)
    Console().print(table)


@command.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The output directory.")
@click.option("--key", help="The array's name, in a file that holds several.")
@click.option("--minutes", type=float, help="Time to train for.  [default: 15, unless --steps is given]")
@click.option("--steps", type=int, help="Steps to train for.")
@click.option("--size", "sizes", type=int, multiple=True, help="Resize to this longer side. May be repeated.")
@click.option(
    "--range", type=(float, float), help="The values that become -1 and 1.  [default: the extremes]"
)
@click.option("--flip", is_flag=True, help="Augment with reflections and rotations.")
@click.option("--periodic", is_flag=True, default=None, help="The fields wrap around their edges.")
@click.option("--seed", type=int)
@click.option("--device", help="cpu, cuda or cuda:N.  [default: cuda where there is one]")
@click.option(
    "--resume", is_flag=True, help="Continue from the checkpoint, to the same limit or a later one."
)
@click.option("--overwrite", is_flag=True, help="Replace the prior in the output directory.")
def train(
    source: Path,
    output: Path,
    key: str | None,
    sizes: tuple[int, ...],
    flip: bool,
    device: str | None,
    resume: bool,
    overwrite: bool,
    **options: Any,
) -> None:
    """Train a diffusion prior on your own fields.

    SOURCE is an array file of shape [count, height, width] or [count, channels, height, width], or a YAML
    recipe.
    """
    from zoapmc.formats.yamlfile import read_yaml
    from zoapmc.numerics.devices import choose_device
    from zoapmc.prior import PriorSpec

    settings: dict[str, Any]
    if source.suffix.lower() in (".yaml", ".yml"):
        if key or sizes or flip:
            raise JobError("--key, --size and --flip are for an array file; with a recipe, set them there")
        settings = read_yaml(source)
    else:
        settings = {"data": [{"fields": {"file": source.name, "key": key}, "sizes": list(sizes)}]}
        settings["augment"] = {"mirror": flip, "turn": float(flip)}
    overrides = {name: value for name, value in options.items() if value is not None}
    if overrides.keys() & {"minutes", "steps"}:
        settings |= {"minutes": None, "steps": None}
    # The engine knows no network: training belongs to the plug-in.
    plugin: Any = PriorSpec.lookup("diffusers")
    trainer = plugin.get_trainer_class()(
        settings | overrides, source.parent, str(source), output, choose_device(device), resume, overwrite
    )
    _run_trainer(trainer)
    click.echo(
        f"Wrote {output}. Look at samples.png there, then use it as {{type: diffusers, model: {output}}}"
    )


def _run_trainer(trainer: Any) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console, data = Console(stderr=True, highlight=False), trainer.data
    sizes = ", ".join(view.label for view in data.views)
    console.print(f"Training on {data.field_count:,} fields at {sizes}, on {trainer.device}")
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("", total=1)

        def update_progress(status: Any) -> None:
            text = f"step {status.step:,}"
            if status.validated_step:
                text += f", held-out error {status.error:.4f} of the noise"
            progress.update(task, completed=status.fraction, description=text)
            if status.validated_step == status.step and not console.is_terminal:
                console.print(f"{status.fraction:4.0%} {text}")

        with log_heartbeat(lambda: progress.tasks[0].description or "starting"):
            trainer.run(update_progress)
    if trainer.status.best_step < 0.8 * trainer.status.step:
        console.print(
            f"The held-out error was lowest at step {trainer.status.best_step:,}, so those weights were "
            "kept. More fields would help more than more time."
        )
