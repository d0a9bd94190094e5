"""The code shared by `command` and `worker`: an argument list that runs without a shell."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from zoapmc.blackbox.external import FAILED_DIRECTORY, ExternalSpec
from zoapmc.blackbox.launcher import Launcher
from zoapmc.blackbox.simulator import Simulator, SimulatorContext
from zoapmc.errors import JobError

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")


def _to_arguments(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(f"give a list of arguments, such as {shlex.split(value)}; no shell is used")
    for argument in value if isinstance(value, list | tuple) else ():
        if isinstance(argument, dict):
            raise ValueError('put a placeholder in quotes, as in "{input}"')
        if isinstance(argument, str) and "\0" in argument:
            raise ValueError("an argument cannot hold a zero byte")
    return [_to_argument(argument) for argument in value] if isinstance(value, list | tuple) else value


def _to_argument(argument: Any) -> Any:
    """Return a number or boolean `argument` as a string, since YAML parses a bare `3` or `true`."""
    return str(argument).lower() if isinstance(argument, int | float) else argument


Arguments = Annotated[list[str], Field(min_length=1), BeforeValidator(_to_arguments)]


def expand_placeholders(arguments: list[str], values: dict[str, str]) -> list[str]:
    """Return `arguments` with each `{name}` in `values` replaced. Other braces stay, for awk or a shell."""
    return [
        _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), argument) for argument in arguments
    ]


def get_job_placeholders(job_directory: Path) -> dict[str, str]:
    return {"job_dir": str(job_directory.absolute()), "python": sys.executable}


def resolve_program(arguments: list[str], job_directory: Path, template: Path | None = None) -> list[str]:
    """Return `arguments` with the program checked and its path made absolute.

    A relative path is first looked up in `template`, and stays relative if it is found there.
    """
    program, *other_arguments = arguments
    if "/" not in program:
        if executable := shutil.which(program):
            return [str(Path(executable).absolute()), *other_arguments]
        is_local_file = any(
            directory and (directory / program).is_file() for directory in (template, job_directory)
        )
        hint = f" For the file of that name in your directory, write ./{program}." if is_local_file else ""
        raise JobError(f"simulator.command: the program '{program}' is not on PATH.{hint}")
    is_copied = template is not None and not program.startswith("../") and (template / program).is_file()
    path = (template if template and is_copied else job_directory.absolute()) / program
    if not path.is_file():
        raise JobError(f"simulator.command: the program {path} does not exist.")
    if not shutil.which(path):
        raise JobError(f"simulator.command: {path} is not executable. Use chmod +x, or name its interpreter.")
    return [program if is_copied else str(path), *other_arguments]


class ProgramSpec(ExternalSpec):
    """A simulator that runs as child processes."""

    def build(self, context: SimulatorContext) -> Simulator:
        if os.name != "posix" and not self.scheduler:
            raise JobError(
                f"A {self.type} simulator needs Linux or another POSIX system. On Windows, use WSL."
            )
        return super().build(context)

    def create_launcher(self, context: SimulatorContext) -> Launcher:
        failed_runs_directory = (
            context.work_directory / FAILED_DIRECTORY if context.work_directory and self.keep_failed else None
        )
        return Launcher(context.job_directory, failed_runs_directory)
