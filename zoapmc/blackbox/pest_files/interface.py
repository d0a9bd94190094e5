"""The model interface of a control file: its templates and instruction files, and their options."""

from pathlib import Path
from typing import NamedTuple

from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.instructions import InstructionFile
from zoapmc.blackbox.pest_files.lines import Line, normalize_path
from zoapmc.blackbox.pest_files.tables import reject_duplicates


class FilePair(NamedTuple):
    line: Line
    pest_file: str
    """A template or an instruction file."""
    model_file: str


class ModelInterface:
    def __init__(self, control: PestControlFile) -> None:
        self._control, options = control, control.options
        self.inputs, self.outputs = map(self._read_pairs, ("model input", "model output"))
        reject_duplicates((pair.line, pair.model_file) for pair in self.inputs)
        self.forces_decimal = options.get_flag("tpl_force_decimal")
        self.fills_zeros = options.get_flag("fill_tpl_zeros")
        delimiters = options.get_option("additional_ins_delimiters")
        self._delimiters = delimiters.value if delimiters else ""

    def _read_pairs(self, section: str) -> list[FilePair]:
        table = self._control.tables[section]
        pest_files, model_files = (
            map(normalize_path, table.get_texts(name)) for name in table.schema.columns
        )
        return list(map(FilePair, (row.line for row in table.rows), pest_files, model_files))

    def find_pest_file(self, pair: FilePair) -> Path:
        return pair.line.find_file(pair.pest_file, self._control.directory)

    def configure_instructions(self, files: list[InstructionFile]) -> None:
        """Set the delimiters of `files`, and raise `JobError` unless they read each observation once."""
        observations = self._control.observations
        reads, names = (
            [(line, name) for file in files for name, line in file.lines.items()],
            observations.names,
        )
        reject_duplicates(reads)
        read_names, known_names = {name for _, name in reads}, set(names)
        observations.reject_rows(
            (name not in read_names for name in names), "is an observation that no instruction file reads"
        )
        for line, name in reads:
            if name not in known_names:
                raise line.make_error(f"'{name}' is in an instruction file, but is not an observation")
        for file in files:
            file.additional_delimiters = self._delimiters
