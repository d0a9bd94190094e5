"""Reads a program's output files, and concatenates them into one output."""

from pathlib import Path
from typing import Self

import numpy as np
from pydantic import model_validator

from zoapmc.blackbox.deck import RunFile
from zoapmc.blackbox.interpolation import check_series, interpolate_series
from zoapmc.blackbox.pairing import OutputPairing
from zoapmc.blackbox.pest_files.instructions import InstructionFile, OutputParseError
from zoapmc.blackbox.runner import Failure, OutputRequirements
from zoapmc.errors import JobError
from zoapmc.formats.array_utils import get_columns
from zoapmc.formats.arrays import read_array
from zoapmc.formats.series import read_series
from zoapmc.problem.labels import Column, Labels
from zoapmc.spec import JobPath


class OutputFile(RunFile):
    instructions: JobPath | None = None
    time: Column | None = None
    """The column of times, from which `columns` are interpolated to the measurement's times."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        other_keys = self.model_dump(exclude_defaults=True, exclude={"file", "instructions"})
        if self.instructions and other_keys:
            raise ValueError(
                f"'{next(iter(other_keys))}' does not apply to a file that is read by instructions"
            )
        if self.time is not None and self.columns is None:
            raise ValueError("with 'time', give the 'columns' to interpolate")
        if self.time is None and self.time_format:
            raise ValueError("with 'time_format', name the column of times as 'time'")
        return self


class OutputReader:
    """Reads `files` into one array.

    Values read by instruction files are in reading order, unless `labels` has the same names in another
    order.
    """

    def __init__(self, files: list[OutputFile], labels: Labels) -> None:
        self.files, self._labels = files, labels
        self.instructions = {
            i: InstructionFile(f.instructions) for i, f in enumerate(files) if f.instructions
        }
        self._names = [name.lower() for name in labels.names or ()]
        self._pairing = OutputPairing(
            [str(file.file) for file in files],
            [get_columns(file) if file.order == "C" or file.time is not None else [] for file in files],
            labels,
        )

    def read(self, directory: Path, expected: OutputRequirements) -> np.ndarray | Failure:
        for file in self.files:
            if not (directory / file.file).exists():
                return Failure(f"The program exited with status 0, but did not write {file.file}.")
        try:
            return expected.validate_output(self._read_concatenated(directory, expected))
        except (JobError, OutputParseError) as error:
            return Failure(f"The output cannot be used. {error}".replace(f"{directory}/", ""))

    def _read_concatenated(self, directory: Path, expected: OutputRequirements) -> np.ndarray:
        if len(self.files) == 1 and not self.instructions and self.files[0].time is None:
            values = read_array(self.files[0].resolve_in(directory), expected.shape, overflow_as_nan=True)
            self._pairing.check_order([values.size])
            return values
        arrays = {i: self._read_file(i, directory) for i, file in enumerate(self.files) if file.time is None}
        entries, columns = self._pairing.assign_entries(
            [len(arrays[i]) if i in arrays else None for i in range(len(self.files))]
        )
        for index in range(len(self.files)):
            if index not in arrays:
                arrays[index] = self._read_interpolated(
                    self.files[index], directory, entries[index], columns[index], expected.observed
                )
        order = np.concatenate(entries).argsort()[self._compute_permutation(entries)]
        return np.asarray(np.concatenate([arrays[index] for index in range(len(self.files))])[order])

    def _read_file(self, index: int, directory: Path) -> np.ndarray:
        file = self.files[index]
        if index in self.instructions:
            return np.array(self.instructions[index].read(directory / file.file))
        return read_array(file.resolve_in(directory), overflow_as_nan=True).ravel()

    def _compute_permutation(self, entries: list[np.ndarray]) -> np.ndarray:
        """Return the permutation that sorts the values read by instructions into the measurement's order.

        `entries` has the entry indices of each file. It is the identity unless the names match.
        """
        order = np.arange(sum(map(len, entries)))
        if len(self._names) != len(order):
            return order
        indices_by_name = {
            name: entry_index
            for i, file in self.instructions.items()
            for entry_index, name in zip(entries[i].tolist(), file.names, strict=True)
        }
        entry_indices = list(indices_by_name.values())
        if indices_by_name.keys() == {self._names[entry_index] for entry_index in entry_indices}:
            order[entry_indices] = [
                indices_by_name[self._names[entry_index]] for entry_index in entry_indices
            ]
        return order

    def _read_interpolated(
        self,
        file: OutputFile,
        directory: Path,
        entries: np.ndarray,
        columns: np.ndarray,
        observed: np.ndarray | None,
    ) -> np.ndarray:
        """Return the series in `file` at the times of `entries`, each from its one of `columns`."""
        assert self._labels.times is not None and file.time is not None
        series = read_series(file.resolve_in(directory), file.time, overflow_as_nan=True)
        check_series(series, str(file.file), self._labels.time_kind)
        is_observed = np.ones(len(entries), bool) if observed is None else observed[entries]
        return interpolate_series(series, str(file.file), self._labels.times[entries], columns, is_observed)
