"""The syntax of a PEST control file, of either version: its sections, tables and options."""

from collections.abc import Iterator
from pathlib import Path

from zoapmc.blackbox.pest_files.lines import Line, read_lines, reject_misspelling
from zoapmc.blackbox.pest_files.options import Options
from zoapmc.blackbox.pest_files.tables import Row, Schema, Table, reject_duplicates
from zoapmc.errors import JobError

_FILE_PAIR = Schema(("pest_file", "model_file"))
SCHEMAS = {
    "parameter data": Schema(
        (
            "parnme", "partrans", "parchglim", "parval1", "parlbnd", "parubnd", "pargp", "scale", "offset",
            "dercom",
        ),
        ("parchglim", "dercom"),
        {
            "parnme": "name",
            "partrans": "transform",
            "parchglim": "change_limit",
            "parval1": "value",
            "parlbnd": "lower_bound",
            "parubnd": "upper_bound",
            "pargp": "group",
        },
        ("standard_deviation", "mean"),
    ),
    "observation data": Schema(
        ("obsnme", "obsval", "weight", "obgnme"),
        aliases={"obsnme": "name", "obsval": "value", "obgnme": "group"},
        extra_columns=("standard_deviation", "less_than", "greater_than", "drop_violations"),
    ),
    "observation groups": Schema(("obgnme", "gtarg", "covfle"), ("gtarg", "covfle")),
    "prior information": Schema(("pilbl", "equation", "weight", "obgnme")),
    "model input": _FILE_PAIR,
    "model output": _FILE_PAIR,
}  # fmt: skip
_SECTIONS = (
    *SCHEMAS,
    *(f"{name} external" for name in SCHEMAS),
    "control data",
    "control data keyword",
    "model command line",
    "model input/output",
    "parameter groups",
    "parameter groups external",
)


class PestControlFile:
    """The contents of a control file and of its external tables, as text."""

    def __init__(self, path: Path) -> None:
        self.path, self.directory, self.options = path, path.parent, Options()
        self.tables = {name: Table(schema) for name, schema in SCHEMAS.items()}
        self.table_paths: list[Path] = []
        """The external files of all sections, including those that are not used."""
        self.unused: list[str] = []
        """Descriptions of the unused contents, other than options and columns. Other readers add to it."""
        sections = self._split_sections()
        self.commands = [line.check_encoding(line.text) for line in sections.pop("model command line", [])]
        self._parse_control_data(sections.pop("control data", []), sections.pop("model input/output", []))
        for name, lines in sections.items():
            self._parse_section(name, lines)
        self.parameters, self.observations = self.tables["parameter data"], self.tables["observation data"]
        for name in ("parameter data", "observation data"):
            if not (table := self.tables[name]):
                raise JobError(f"{path}: the section '* {name}' is missing or empty")
            reject_duplicates(zip((row.line for row in table.rows), table.names, strict=True))

    def _split_sections(self) -> dict[str, list[Line]]:
        """Return the lines of each section by its lower-case name, and parse the `++` lines among them."""
        lines = read_lines(self.path)
        first_line = next(lines, Line(self.path, 1, ""))
        if first_line.check_encoding(first_line.text).lower().split()[:1] != ["pcf"]:
            raise first_line.make_error("a PEST control file should begin with 'pcf'")
        sections: dict[str, list[Line]] = {}
        name = None
        for line in lines:
            if line.text.startswith("++"):
                self.options.parse_plus_line(line)
            elif line.text.startswith("*"):
                name = " ".join(line.check_encoding(line.text).strip("*").lower().split())
                reject_misspelling(line, name, _SECTIONS)
                if name in sections and name in _SECTIONS:
                    raise line.make_error(f"the section '* {name}' appears twice")
                sections[name] = []
            elif name is None:
                self.unused.append(f"line {line.number}")
            else:
                sections[name].append(line)
        return sections

    def _parse_control_data(self, control_lines: list[Line], file_lines: list[Line]) -> None:
        """Read PESTMODE, and divide `file_lines` into templates and instruction files by NTPLFLE."""
        if control_lines:
            self.options.add(control_lines[0], "pestmode", control_lines[0].split_fields()[-1])
            self.unused.append("the solver settings in * control data")
        if not file_lines:
            return
        if len(control_lines) < 3:
            raise file_lines[0].make_error(
                "'* model input/output' needs NTPLFLE, on the third line of '* control data'"
            )
        template_count = control_lines[2].read_number(control_lines[2].split_fields()[0], "NTPLFLE")
        for index, line in enumerate(file_lines):
            table = self.tables["model input" if index < template_count else "model output"]
            table.rows.append(_parse_file_pair(line))

    def _parse_section(self, name: str, lines: list[Line]) -> None:
        table = self.tables.get(name.removesuffix(" external"))
        if name == "control data keyword":
            for line in lines:
                self.options.parse_keyword_line(line)
        elif table is None:
            self.unused += [f"* {name}"] * bool(lines)
            if name.endswith(" external"):
                self.table_paths += [self.directory / line.split_fields()[0] for line in lines]
        elif name.endswith(" external"):
            for line in lines:
                self.table_paths.append(line.find_file(line.split_fields()[0], self.directory))
                table.rows.extend(table.schema.read_file(self.table_paths[-1], line))
        else:
            parsers = {"parameter data": _parse_parameters, "prior information": _parse_equations}
            parse_line = _parse_file_pair if table.schema is _FILE_PAIR else table.schema.parse_line
            table.rows.extend(parsers[name](lines) if name in parsers else map(parse_line, lines))

    def list_unused(self) -> list[str]:
        """Return descriptions of the options, sections and columns that have not been read so far."""
        columns = [
            f"the column {column} of * {name}"
            for name, table in self.tables.items()
            for column in table.list_unused_columns()
        ]
        return list(dict.fromkeys([*self.options.list_unused(), *self.unused, *columns]))


def _parse_file_pair(line: Line) -> Row:
    if len(line.split_fields()) != 2:
        raise line.make_error(
            "it should name a template or instruction file, and a model file. Quote a name that has spaces."
        )
    return _FILE_PAIR.parse_line(line)


def _parse_parameters(lines: list[Line]) -> list[Row]:
    """Return the rows of `* parameter data`. A line of two names gives a tied parameter's `partied`."""
    rows: list[Row] = []
    tied_rows: dict[str, Row] = {}
    for line in lines:
        if len(fields := line.split_fields()) != 2:
            rows.append(row := SCHEMAS["parameter data"].parse_line(line))
            if row.cells["partrans"].lower() == "tied":
                tied_rows[fields[0].lower()] = row
        elif tied_row := tied_rows.pop(fields[0].lower(), None):
            tied_row.cells["partied"] = fields[1]
        else:
            raise line.make_error(
                f"it ties '{fields[0]}', which is tied already, or is not listed above as 'tied'"
            )
    return rows


def _parse_equations(lines: list[Line]) -> Iterator[Row]:
    """Yield the rows of `* prior information`. A line that begins with `&` continues an equation."""
    equations: list[tuple[Line, list[str]]] = []
    for line in lines:
        if line.text.startswith("&") and equations:
            equations[-1][1].extend(line.text[1:].split())
        else:
            equations.append((line, line.text.split()))
    for line, fields in equations:
        if "=" not in (equation := " ".join(fields[1:-2])):
            raise line.make_error("it should have a label, an equation, a weight and a group")
        yield Row(
            line, {"pilbl": fields[0], "equation": equation, "weight": fields[-2], "obgnme": fields[-1]}
        )
