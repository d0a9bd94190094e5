"""The files that are written to the working directory of a `command` simulator."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Protocol

import numpy as np
from pydantic import AfterValidator

from zoapmc.blackbox.launcher import STREAM_FILES
from zoapmc.blackbox.runner import InputRows, flatten_rows
from zoapmc.formats.arrays import ArrayFile, write_array


def _validate_run_path(path: PurePosixPath) -> PurePosixPath:
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"'{path}' must name a file inside the query's working directory, such as 'x.txt'")
    if str(path) in STREAM_FILES.values():
        raise ValueError(f"'{path}' is reserved for the program's standard output and standard error")
    return path


RunPath = Annotated[PurePosixPath, AfterValidator(_validate_run_path)]
"""A path relative to the working directory. Not a `Path`, since every `Path` in a job is an existing file."""


class RunFile(ArrayFile):
    """An array file whose path is relative to a query's working directory."""

    file: RunPath  # type: ignore[assignment]

    def resolve_in(self, directory: Path) -> ArrayFile:
        return self.model_copy(update={"file": directory / self.file})


def get_companion_paths(path: PurePosixPath) -> set[PurePosixPath]:
    """Return the paths of the files that store the array at `path`. A BART array has two."""
    is_pair = path.suffix.lower() in (".cfl", ".hdr")
    return {path, path.with_suffix(".cfl"), path.with_suffix(".hdr")} if is_pair else {path}


class Template(Protocol):
    def render(self, rows: InputRows, seed: int) -> bytes: ...


class Deck:
    """Fills a directory with the files of `template`, `arrays` (a file and its parts) and `rendered` files.

    Existing `outputs` are not copied, since they would be mistaken for the query's. Nor is any output
    directory.
    """

    def __init__(
        self,
        template: Path | None,
        arrays: list[tuple[RunFile, list[str]]],
        rendered: Mapping[PurePosixPath, Template],
        outputs: list[PurePosixPath],
        work_directory: Path | None,
    ) -> None:
        self._arrays, self._rendered = arrays, rendered
        generated_paths = set(rendered).union(
            *map(get_companion_paths, [*outputs, *(file.file for file, _ in arrays)])
        )
        self._directories = {path.parent for path in generated_paths}
        self._copies: list[tuple[Path, PurePosixPath]] = []
        self._executables: list[PurePosixPath] = []
        if template:
            output_directories = (
                {work_directory.resolve(), work_directory.resolve().parent} if work_directory else set()
            )
            self._scan_template(template, template, generated_paths, output_directories)
        self._directories.discard(PurePosixPath())

    def _scan_template(
        self, template: Path, directory: Path, generated_paths: set[PurePosixPath], skipped: set[Path]
    ) -> None:
        # A symbolic link to a parent directory would cause infinite recursion.
        skipped = skipped | {directory.resolve()}
        for source in sorted(directory.iterdir()):
            name = PurePosixPath(source.relative_to(template))
            if source.is_dir() and source.resolve() not in skipped and not (source / "run/.zoapmc").exists():
                self._directories.add(name)
                self._scan_template(template, source, generated_paths, skipped)
            elif source.is_file():
                if name not in generated_paths:
                    self._copies.append((source, name))
                if os.access(source, os.X_OK) and (name not in generated_paths or name in self._rendered):
                    self._executables.append(name)

    def write(self, directory: Path, rows: InputRows, seed: int) -> None:
        """Write the deck for the single row in `rows` to `directory`."""
        for name in self._directories:
            (directory / name).mkdir(parents=True, exist_ok=True)
        for source, name in self._copies:
            shutil.copyfile(source, directory / name)
        for name, template_file in self._rendered.items():
            (directory / name).write_bytes(template_file.render(rows, seed))
        for name in self._executables:
            (directory / name).chmod(0o755)
        for file, parts in self._arrays:
            values = rows[parts[0]] if len(parts) == 1 else flatten_rows({part: rows[part] for part in parts})
            write_array(file.resolve_in(directory), np.atleast_1d(values[0]))
