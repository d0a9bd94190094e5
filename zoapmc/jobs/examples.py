"""The bundled example jobs: directories that contain a `job.yaml` whose first line describes it."""

from importlib.resources import files
from pathlib import Path

from zoapmc.errors import JobError
from zoapmc.spec import format_suggestion


def list_examples() -> dict[str, Path]:
    root = Path(str(files("zoapmc_configs"))) / "examples"
    return {job.parent.name: job.parent for job in sorted(root.glob("*/job.yaml"))}


def get_example_directory(name: str) -> Path:
    directories = list_examples()
    if name not in directories:
        raise JobError(f"There is no example '{name}'; {format_suggestion(name, list(directories))}")
    return directories[name]
