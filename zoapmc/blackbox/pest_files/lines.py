"""Lines, fields and numbers of PEST's text files. An error names its file and line."""

import math
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from zoapmc.errors import JobError

MIN_MISSPELLING_SIMILARITY = 0.9
"""The most similar pair of a supported name and another PEST++ name has a `difflib` ratio of 0.89."""
_QUOTED = r""""[^"]*"|'[^']*'"""
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^#]|(?<=\S)#)*+")
_FIELD = re.compile(rf"(?:{_QUOTED}|\S)++")
_FORTRAN_NUMBER = re.compile(r"([-+]?(?:\d++\.?\d*+|\.\d++))(?:[dDqQ]([-+]?\d+)|([-+]\d+))")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    path: Path
    number: int
    text: str

    def make_error(self, message: str) -> JobError:
        printable = message.encode(errors="surrogateescape").decode(errors="backslashreplace")
        return JobError(f"{self.path}, line {self.number}: {printable}")

    def check_encoding(self, text: str) -> str:
        """Return `text`, a part of this line, or raise `JobError` if it has a byte that is not UTF-8."""
        if not text.isascii() and _UNDECODED_BYTE.search(text):
            raise self.make_error(f"'{text[:60]}' has a byte that is not UTF-8. Save the file as UTF-8.")
        return text

    def split_fields(self) -> list[str]:
        """Return the whitespace-separated fields, without the quotes that protect spaces."""
        if '"' not in self.text and "'" not in self.text:
            return self.text.split()
        return [re.sub(_QUOTED, lambda match: match[0][1:-1], field) for field in _FIELD.findall(self.text)]

    def read_number(self, text: str, description: str) -> float:
        """Return the value of `text`, a part of this line, or raise `JobError` that names `description`."""
        if not math.isfinite(value := parse_number(text)):
            raise self.make_error(f"{description} should be a finite number, not '{text[:40]}'")
        return value

    def find_file(self, name: str, *directories: Path, advice: str = "") -> Path:
        """Return the file `name`, which this line names, from the first of `directories` that has it."""
        for directory in directories:
            if (path := directory / normalize_path(self.check_encoding(name))).is_file():
                return path
        raise self.make_error(f"it names {name}, which does not exist{advice}")


def read_lines(path: Path, has_trailing_comments: bool = True) -> Iterator[Line]:
    """Yield the stripped lines of `path`, except blank lines and comments.

    A comment starts at a `#` that begins a line or, with `has_trailing_comments`, at an unquoted one that
    follows whitespace. Bytes that are not UTF-8 are kept: they are an error only in text that is used.
    """
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(file, 1):
                if has_trailing_comments and "#" in text and (match := _BEFORE_COMMENT.match(text)):
                    text = match[0]
                if (text := text.strip().removesuffix("\x1a")) and not text.startswith("#"):
                    yield Line(path, number, text)
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}") from None


def read_byte_lines(path: Path) -> list[str]:
    """Return the lines of `path` as one character per byte, since PEST counts columns in bytes.

    Only a line feed ends a line, and a carriage return before it is kept.
    """
    return path.read_bytes().decode("latin-1").removeprefix("\xef\xbb\xbf").split("\n")


def decode_name(text: str) -> str:
    """Return the stripped, lower-case UTF-8 text that `text` from `read_byte_lines` encodes."""
    return text.encode("latin-1").decode(errors="backslashreplace").strip().lower()


def read_names(path: Path) -> list[str]:
    """Return the lower-case names in `path`, which are separated by whitespace or commas."""
    return [name for line in read_lines(path) for name in split_names(line.check_encoding(line.text))]


def split_names(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def parse_number(text: str) -> float:
    """Return the value of `text`, or NaN if it is not a number. Fortran's `2.0D+00` and `0.2+1` are 2."""
    if "_" in text:
        return math.nan
    try:
        return float(text)
    except ValueError:
        match = _FORTRAN_NUMBER.fullmatch(text)
        return (
            float(f"{match[1]}e{match[2] or match[3]}") if match and (match[2] or "." in text) else math.nan
        )


def normalize_path(text: str) -> str:
    """Return the path `text` with forward slashes: a data set may come from Windows."""
    return text.replace("\\", "/")


def reject_misspelling(line: Line, name: str, supported_names: Iterable[str]) -> None:
    """Raise `JobError` if `name` is nearly one of `supported_names`, which define the posterior."""
    matches = get_close_matches(name, supported_names, 1, MIN_MISSPELLING_SIMILARITY)
    if matches and matches[0] != name:
        raise line.make_error(f"PEST++ has no '{name}'; did you mean '{matches[0]}'?")


def abbreviate_names(names: list[str]) -> str:
    """Return the first of `names`, quoted, and the number of the others."""
    return f"'{names[0]}'" + f" (and {len(names) - 1:,} more)" * (len(names) > 1)
