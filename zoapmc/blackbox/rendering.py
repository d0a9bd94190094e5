"""Text templates in which `{{part}}`, `{{part[3]}}` or `{{part:format}}` is replaced by a number."""

import re
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from zoapmc.blackbox.fixed_width import FieldFormatError, format_fixed_width
from zoapmc.blackbox.runner import InputRows
from zoapmc.errors import JobError
from zoapmc.spec import Shape, format_suggestion

SEED = "seed"
_FIELD = re.compile(rb"\{\{ *([^{}:,\[\n]+?) *((?:\[[^{}:\n]*\])?) *(?::([^{}\n]*))?\}\}")
_FORMAT = re.compile(r"(?:.?([<>=^]))?[-+ ]?z?#?0?(\d*)[,_]?(?:\.\d+)?(.?)")


@dataclass(frozen=True)
class _Field:
    label: str
    part: str
    flat_index: int
    format: str

    def format_value(self, value: float) -> str:
        match = _FORMAT.fullmatch(self.format)
        assert match
        align, width, format_type = match[1], int(match[2] or 0), match[3]
        if format_type == "d" and value != round(value):
            raise FieldFormatError(f"{self.label} requires an integer, not {value!r}.")
        text = format(round(value) if format_type == "d" else value, self.format)
        # A width too small even for the value 1, as in 1.6e, is a printf idiom and not a fixed width.
        if len(text) <= width or len(format(1, self.format)) > width:
            return text
        is_integer = not re.search("[.e]", text, re.IGNORECASE)
        if is_integer or (shorter := format_fixed_width(float(value), width)) is None:
            raise FieldFormatError(
                f"The value {value!r} does not fit the {width} characters of {self.label}."
            )
        return format(shorter, f"{'<' if align == '<' else '>'}{width}")


class RenderedFile:
    """The template at `source`. Bytes outside the placeholders are copied unchanged.

    `{{seed}}` is the query's seed, unless a part has that name.
    """

    def __init__(self, source: Path, shapes: dict[str, Shape]) -> None:
        try:
            pieces = _FIELD.split(source.read_bytes())
        except OSError as error:
            raise JobError(f"simulator.render: cannot read {source}: {error.strerror}") from None
        self._literals = pieces[::4]
        field_groups = zip(pieces[1::4], pieces[2::4], pieces[3::4], strict=True)
        known_shapes = {SEED: ()} | shapes
        self._fields = [
            _parse_field(source, known_shapes, *((group or b"").decode(errors="replace") for group in groups))
            for groups in field_groups
        ]
        self.parts = {field.part for field in self._fields}
        if not self.parts:
            raise JobError(f"simulator.render: {source} holds no {{{{part}}}} to replace.")

    def render(self, rows: InputRows, seed: int) -> bytes:
        values = {SEED: np.array(seed)} | rows
        numbers = [
            field.format_value(values[field.part].item(field.flat_index)).encode() for field in self._fields
        ]
        return b"".join(text + number for text, number in zip(self._literals, [*numbers, b""], strict=True))


def _parse_field(source: Path, shapes: dict[str, Shape], name: str, index: str, format_spec: str) -> _Field:
    label = f"{{{{{name}{index}}}}} in {source.name}"
    location = f"simulator.render: {{{{{name}{index}}}}} in {source}"
    if name not in shapes:
        raise JobError(f"{location} is not a part of the unknown; {format_suggestion(name, list(shapes))}")
    shape = shapes[name]
    if not index and prod(shape) != 1:
        raise JobError(
            f"{location} is not a scalar. Name one entry, as in {{{{{name}[0]}}}}, "
            "or give that part a file under simulator.inputs."
        )
    try:
        indices = (
            [int(component) for component in index[1:-1].replace("][", ",").split(",")] if index else [0]
        )
        flat_index = int(np.ravel_multi_index(indices, shape if len(indices) > 1 else (prod(shape),)))
    except ValueError:
        raise JobError(f"{location} is out of range for shape {list(shape)}; indices start at 0") from None
    format_spec = format_spec.strip()
    try:
        format(1 if format_spec.endswith("d") else 1.0, format_spec)
    except ValueError:
        raise JobError(f"{location} needs a format such as 12.5e, or 4d for an integer") from None
    return _Field(label, name, flat_index, format_spec)
