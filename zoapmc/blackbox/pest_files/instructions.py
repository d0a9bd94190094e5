"""PEST instruction files, which extract numbers from a program's listing file."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from zoapmc.blackbox.pest_files.lines import Line, decode_name, read_byte_lines
from zoapmc.errors import JobError
from zoapmc.formats import fortran

DUMMY_NAME = "dum"
_INSTRUCTION_PATTERNS = {
    "advance": re.compile(r"l(?P<start>0*[1-9]\d*)"),
    "tab": re.compile(r"t(?P<start>\d+)"),
    "whitespace": re.compile(r"w"),
    "non_fixed": re.compile(r"!(?P<text>[^!]+)!"),
    "fixed": re.compile(r"\[(?P<text>.+)\](?P<start>0*[1-9]\d*):(?P<end>\d+)"),
    "semi_fixed": re.compile(r"\((?P<text>.+)\)(?P<start>0*[1-9]\d*):(?P<end>\d+)"),
}
_READ_KINDS = ("non_fixed", "fixed", "semi_fixed")


class OutputParseError(Exception):
    """An output file does not have the expected format."""


class _MarkerNotFoundError(OutputParseError):
    """The current line lacks a marker."""


@dataclass(frozen=True)
class _Instruction:
    kind: str
    line: int
    text: str = ""
    """The text of a marker, or the name of an observation."""
    start: int = 0
    end: int = 0


class InstructionFile:
    def __init__(self, path: Path) -> None:
        self._name = path.name
        self.additional_delimiters = ""
        """The characters that separate numbers as whitespace does."""
        try:
            header, *lines = _read_lines(path)
        except OSError as error:
            raise JobError(f"Cannot read {path}: {error.strerror}") from None
        if not (match := re.fullmatch(r"\s*[pj]if\s+(\S)\s*", header, re.IGNORECASE)):
            raise JobError(
                f"{path} is not a PEST instruction file: it should begin with a line such as 'pif ~'"
            )
        self._steps: list[list[_Instruction]] = []
        for line_number, text in enumerate(lines, 2):
            is_continued = text.lstrip().startswith("&") and match[1] != "&" and bool(self._steps)
            instructions = list(_parse_line(text.lstrip()[is_continued:], match[1], path, line_number))
            if is_continued:
                self._steps[-1] += instructions
            elif instructions and instructions[0].kind not in ("advance", "marker"):
                raise JobError(
                    f"{path}, line {line_number}: should begin with a marker, or an advance such as l1"
                )
            elif instructions:
                self._steps.append(instructions)
        reads = (
            instruction for step in self._steps for instruction in step if instruction.kind in _READ_KINDS
        )
        self.lines: dict[str, Line] = {}
        """The line that reads each observation."""
        for instruction in reads:
            line = Line(path, instruction.line, "")
            if instruction.text in self.lines:
                raise line.make_error(f"it reads the observation '{instruction.text}' twice")
            if instruction.text != DUMMY_NAME:
                self.lines[instruction.text] = line
        self.names = list(self.lines)
        """The observation names, in lower case and in reading order."""

    def read(self, path: Path) -> list[float]:
        cursor = _Cursor(_read_lines(path), self.additional_delimiters)
        for step in self._steps:
            try:
                cursor.execute_step(step)
            except OutputParseError as error:
                raise OutputParseError(
                    f"Line {step[cursor.instruction_index].line} of {self._name}, in {path.name}: {error}."
                ) from None
        return cursor.values


def _read_lines(path: Path) -> list[str]:
    """Return the lines of `path` without their terminators."""
    *lines, last_line = read_byte_lines(path)
    return [line.rstrip("\r") for line in (*lines, *[last_line] * bool(last_line or not lines))]


def _parse_line(line: str, marker: str, path: Path, line_number: int) -> Iterator[_Instruction]:
    pieces = line.split(marker)
    if len(pieces) % 2 == 0 or "" in pieces[1::2]:
        raise JobError(f"{path}, line {line_number}: a marker is empty, or lacks its closing {marker}")
    for index, piece in enumerate(pieces):
        if index % 2:
            yield _Instruction("marker", line_number, piece)
            continue
        for token in decode_name(piece).split():
            for kind, pattern in _INSTRUCTION_PATTERNS.items():
                if match := pattern.fullmatch(token):
                    groups = match.groupdict()
                    yield _Instruction(
                        kind,
                        line_number,
                        groups.get("text", ""),
                        *(int(groups.get(k, 0)) for k in ("start", "end")),
                    )
                    break
            else:
                raise JobError(f"{path}, line {line_number}: '{token}' is not an instruction")


class _Cursor:
    def __init__(self, lines: list[str], additional_delimiters: str) -> None:
        self._lines, self._row, self._line = lines, -1, ""
        self._column = 0
        """The number of characters of the current line that have been consumed."""
        blanks = rf"\s{re.escape(additional_delimiters)}"
        self._token = re.compile(f"[^,{blanks}]+", re.ASCII)
        self._separator = re.compile(f"[^{blanks}]*+[{blanks}]++(?=.)|[^,]*+,+", re.ASCII)
        """Commas separate the tokens of a line that has no more whitespace, as in pyEMU."""
        self.instruction_index = 0
        self.values: list[float] = []

    def execute_step(self, step: list[_Instruction]) -> None:
        """Execute the instructions of one line.

        If a marker is not found before any number is read, they are repeated from there, as in PEST++.
        """
        first_row, is_repeating = self._row, False
        search_length = next((i for i, item in enumerate(step) if item.kind in _READ_KINDS), len(step))
        while True:
            try:
                for self.instruction_index in range(len(step)):
                    self._execute(step, self.instruction_index)
                return
            except _MarkerNotFoundError:
                if self.instruction_index >= search_length:
                    raise
                is_repeating = True
            except OutputParseError:
                if not is_repeating or self.instruction_index:
                    raise
                break
        markers = " and ".join(repr(item.text) for item in step[:search_length] if item.kind == "marker")
        raise OutputParseError(f"no line after line {first_row + 1} has {markers}")

    def _execute(self, step: list[_Instruction], index: int) -> None:
        instruction = step[index]
        if instruction.kind == "advance":
            self._move_to_row(self._row + instruction.start)
        elif instruction.kind == "marker":
            if index == 0:
                self._move_to_row(self._find_row(instruction.text))
            if (offset := self._line.find(instruction.text, self._column)) < 0:
                raise _MarkerNotFoundError(f"line {self._row + 1} lacks {instruction.text!r}")
            self._column = offset + len(instruction.text)
        elif instruction.kind == "tab":
            self._column = instruction.start
        elif instruction.kind == "whitespace":
            if not (separator := self._separator.match(self._line, self._column)):
                raise OutputParseError(f"line {self._row + 1} has too few words")
            self._column = separator.end()
        else:
            start, self._column = self._find_number_span(
                instruction, step[index + 1] if step[index + 1 : index + 2] else instruction
            )
            if instruction.text != DUMMY_NAME:
                self.values.append(
                    self._parse_number(self._line[start : self._column].strip(), instruction.text)
                )

    def _move_to_row(self, row: int) -> None:
        if row >= len(self._lines):
            raise OutputParseError(f"the file ends after {len(self._lines)} lines")
        self._row, self._line, self._column = row, self._lines[row], 0

    def _find_row(self, marker: str) -> int:
        """Return the next row that contains `marker`."""
        for row in range(self._row + 1, len(self._lines)):
            if marker in self._lines[row]:
                return row
        raise OutputParseError(f"no line after line {self._row + 1} has {marker!r}")

    def _find_number_span(self, instruction: _Instruction, next_instruction: _Instruction) -> tuple[int, int]:
        line = self._line
        if instruction.kind == "fixed":
            return instruction.start - 1, instruction.end
        token = self._token.search(line, max(self._column, instruction.start - 1))
        if not token or (instruction.kind == "semi_fixed" and token.start() >= instruction.end):
            raise OutputParseError(f"line {self._row + 1} has no number for '{instruction.text}'")
        start, end = token.span()
        while start > self._column and self._token.match(line[start - 1]):
            start -= 1
        if (
            next_instruction.kind == "marker"
            and 0 <= (offset := line.find(next_instruction.text, start + 1)) < end
        ):
            end = offset
        return start, end

    def _parse_number(self, text: str, name: str) -> float:
        with suppress(ValueError):
            return float(text)
        if (
            value := math.nan if fortran.is_overflow(text) else fortran.parse_number(text.lower())
        ) is not None:
            return value
        raise OutputParseError(f"line {self._row + 1} has {text[:40]!r} where '{name}' should be a number")
