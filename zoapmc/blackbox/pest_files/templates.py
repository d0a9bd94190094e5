"""PEST template files, filled from the adjustable parameters."""

import re
from collections.abc import Callable
from math import prod
from pathlib import Path

import numpy as np

from zoapmc.blackbox.fixed_width import FieldFormatError, format_fixed_width, format_without_exponent
from zoapmc.blackbox.pest_files.interface import ModelInterface
from zoapmc.blackbox.pest_files.lines import Line, decode_name, read_byte_lines
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.blackbox.runner import InputRows, flatten_rows
from zoapmc.errors import JobError
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import Shape, format_suggestion


class PestTemplate:
    def __init__(
        self,
        path: Path,
        compute_values: Callable[[InputRows], np.ndarray],
        parameter_indices: dict[str, int],
        interface: ModelInterface,
    ) -> None:
        try:
            header, *lines = read_byte_lines(path)
        except OSError as error:
            raise JobError(f"Cannot read {path}: {error.strerror}") from None
        if not (match := re.fullmatch(r"\s*[pj]tf\s+(\S)\s*", header, re.IGNORECASE)):
            raise JobError(f"{path} is not a PEST template: it should begin with a line such as 'ptf ~'")
        self.names: list[str] = []
        for line in (Line(path, number, text) for number, text in enumerate(lines, 2)):
            if line.text.count(match[1]) % 2:
                raise line.make_error(f"a parameter lacks its closing {match[1]}")
            for name in map(decode_name, line.text.split(match[1])[1::2]):
                if name not in parameter_indices:
                    raise line.make_error(f"it names '{name}', which is not a parameter of the control file")
                self.names.append(name)
        self._compute_values, self._pieces = compute_values, "\n".join(lines).split(match[1])
        self.widths = [len(placeholder) + 2 for placeholder in self._pieces[1::2]]
        self.min_widths = self.widths
        """Each field's parameter's minimum width over all templates, so that it has one value everywhere."""
        self._parameter_indices = np.array([parameter_indices[name] for name in self.names], dtype=int)
        self._format = format_without_exponent if interface.forces_decimal else format_fixed_width
        self._pad = str.zfill if interface.fills_zeros else str.rjust

    def render(self, rows: InputRows, seed: int) -> bytes:
        values, pieces = self._compute_values(rows)[self._parameter_indices].tolist(), self._pieces.copy()
        for field, (value, width) in enumerate(zip(values, self.min_widths, strict=True)):
            if (text := self._format(value, width)) is None:
                name = self.names[field]
                raise FieldFormatError(
                    f"The value {value!r} of '{name}' does not fit its {width} characters."
                )
            pieces[2 * field + 1] = self._pad(text, self.widths[field])
        return "".join(pieces).encode("latin-1")


class _ModelValues:
    """Maps the parts of the job's unknown to the values of all model parameters.

    The unknown is all the adjustable parameters, or has parts named after parameters or their groups.
    """

    def __init__(self, parameters: PestParameters, shapes: dict[str, Shape]) -> None:
        members: dict[str, list[int]] = {}
        for index, group in enumerate(parameters.groups):
            members.setdefault(group, []).append(index)
        members |= {name: [index] for index, name in enumerate(parameters.names)}
        if list(shapes) == [DEFAULT_PART_NAME]:
            members[DEFAULT_PART_NAME] = list(range(len(parameters.names)))
        indices: list[int] = []
        for part, shape in shapes.items():
            if part.lower() not in members:
                hint = format_suggestion(part.lower(), list(members)[:100])
                raise JobError(
                    f"The part '{part}' is not an adjustable parameter or group of the control file; {hint}"
                )
            if prod(shape) != (count := len(members[part.lower()])):
                raise JobError(
                    f"The control file has {count:,} adjustable parameters for '{part}', not {list(shape)}"
                )
            indices += members[part.lower()]
        counts = np.bincount(indices, minlength=len(parameters.names))
        parameters.adjustable.reject_rows(counts == 0, "is adjustable, but is in none of the job's parts")
        if counts.max() > 1:
            raise JobError("unknown.parts names a parameter both by itself and by its group")
        self._parameters, self._order = parameters, np.argsort(indices)

    def __call__(self, rows: InputRows) -> np.ndarray:
        return self._parameters.compute_model_values(flatten_rows(rows)[0][self._order])


def read_templates(
    interface: ModelInterface, parameters: PestParameters, shapes: dict[str, Shape]
) -> list[PestTemplate]:
    """Read the templates of `interface`, for an unknown with the parts in `shapes`."""
    values = _ModelValues(parameters, shapes)
    indices = {name: index for index, name in enumerate(parameters.table.names)}
    templates = [
        PestTemplate(path, values, indices, interface)
        for path in map(interface.find_pest_file, interface.inputs)
    ]
    min_widths: dict[str, int] = {}
    for template in templates:
        for name, width in zip(template.names, template.widths, strict=True):
            min_widths[name] = min(width, min_widths.get(name, width))
    for template in templates:
        template.min_widths = [min_widths[name] for name in template.names]
    is_written = np.isin(
        range(len(indices)), parameters.parent_indices[[indices[name] for name in min_widths]]
    )
    parameters.table.reject_rows(
        parameters.is_adjustable & ~is_written, "is adjustable, but is in no template"
    )
    return templates
