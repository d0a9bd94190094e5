"""One random PEST problem, written in many legal ways, gives the same prior, data and noise."""

import csv
import io
import struct
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.blackbox.pest_cases import read_data_set, write_data_set
from zoapmc.blackbox.pest_files.control import SCHEMAS
from zoapmc.blackbox.pest_files.matrices import read_matrix

NAMES = ["k1", "001", "untied", "ca++", "nan", "r#2", "end", "é"]
BINARY_FORMATS = ["original", "extended", "dense"]


def draw_problem(rng):
    """Return a problem whose parameters and observations have units from 1e-12 to 1e6."""
    count = int(rng.integers(2, 7))
    is_log, unit = rng.random(count) < 0.5, 10.0 ** rng.integers(-12, 7, count)
    start = unit * rng.uniform(1, 2, count)
    bounds = start * np.array([rng.uniform(0.01, 0.5, count), rng.uniform(2, 90, count)])
    members = rng.uniform(*bounds, (9, count))

    def transform(values):
        return np.where(is_log, np.log10(values), values)

    kind = str(rng.choice(["independent", "correlated", "ensemble"]))
    mean, covariance = transform(start), np.cov(transform(members).T)
    if kind == "ensemble":
        mean = transform(members).mean(0)
    elif kind == "independent":
        covariance = np.diag((np.diff(transform(bounds), axis=0)[0] / 6) ** 2)
    data = 10.0 ** rng.integers(-12, 7, 4) * rng.normal(size=4)
    return SimpleNamespace(
        kind=kind,
        names=rng.permutation(NAMES)[:count].tolist(),
        is_log=is_log,
        start=start,
        bounds=bounds,
        members=members,
        mean=mean,
        covariance=covariance,
        observation_names=rng.permutation(NAMES)[:4].tolist(),
        data=data,
        noise_std=np.abs(data) * rng.uniform(0.01, 1, 4),
    )


def encode_binary(layout, values, row_names, column_names):
    """Return the bytes of a PEST binary matrix in one of `BINARY_FORMATS`."""
    rows, columns = ([name.encode() for name in names] for names in (row_names, column_names))
    if layout == "dense":
        header = struct.pack(f"<{3 + len(columns)}i", 0, -len(columns), -len(columns), *map(len, columns))
        records = (
            struct.pack("<i", len(name)) + name + row.tobytes()
            for name, row in zip(rows, values, strict=True)
        )
        return b"".join([header, *columns, *records])
    indices, is_original = np.argwhere(values).tolist(), layout == "original"
    sign, widths = (-1, (12, 20)) if is_original else (1, (200, 200))
    entries = [
        struct.pack("<id", 1 + i + j * len(rows), values[i, j])
        if is_original
        else struct.pack("<iid", i, j, values[i, j])
        for i, j in indices
    ]
    names = [name.ljust(width) for axis, width in zip((columns, rows), widths, strict=True) for name in axis]
    return b"".join(
        [
            struct.pack("<3i", sign * len(columns), sign * len(rows), len(indices)),
            *entries,
            *names,
            b"appended data" * is_original,
        ]
    )


class DataSetWriter:
    """Writes a problem, and makes each choice that the formats leave open at random."""

    def __init__(self, problem, rng):
        self.problem, self.rng, self.files, self.options = problem, rng, {}, [("ies_num_reals", "50")]

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shuffle(self, items):
        return [items[index] for index in self.rng.permutation(len(items))]

    def format_cell(self, value):
        if isinstance(value, str):
            return self.choose(value, value.upper(), value.title())
        exponential = f"{value:.16e}"
        return self.choose(repr(float(value)), *(exponential.replace("e", e) for e in ("E", "D", "d", "")))

    def format_line(self, *values):
        return self.choose(" ", "   ", "\t").join(map(self.format_cell, values))

    def encode_lines(self, lines, has_trailing_comments=True):
        """Return `lines` with random indentation, comments, blank lines, line ends and byte order mark."""
        suffixes = [b"", b" ", b" # it's tied ++", b"\t# m\xb2"][: 4 if has_trailing_comments else 2]
        fillers, end = [[], [], [b""], [b"# * parameter data, m\xb2"]], self.choose(b"\n", b"\r\n")
        encoded = [
            part
            for line in lines
            for part in (
                self.choose(b"", b"  ") + line.encode() + self.choose(*suffixes),
                *self.choose(*fillers),
            )
        ]
        return self.choose(b"", b"\xef\xbb\xbf") + end.join(encoded) + self.choose(b"", end)

    def add_file(self, suffix, content):
        """Store `content` under a new name, and return a way to refer to it."""
        name = (
            self.choose("a", "Mixed Case", "Sub/b")
            + f"{len(self.files)}{self.choose(suffix, suffix.upper())}"
        )
        self.files[name] = content
        reference = self.choose(name, f"./{name}").replace("/", self.choose("/", "\\"))
        quote = self.choose('"', "'", *[""] * (" " not in name))
        return quote + reference + quote

    def add_delimited(self, rows, separator=","):
        def format_row(row):
            cells = list(map(self.format_cell, row))
            if separator == "w":
                return " ".join(cells)
            csv.writer(text := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL).writerow(cells)
            return self.choose(text.getvalue().strip(), separator.join(cells), f" {separator} ".join(cells))

        return self.add_file(".csv", self.encode_lines(map(format_row, rows), has_trailing_comments=False))

    def add_table(self, section, rows):
        """Return the lines of `section`, whose `rows` are dictionaries, inline or in one or two files."""
        schema = SCHEMAS[section]
        if all(set(row) <= {*schema.columns, "partied"} for row in rows) and self.choose(True, False):
            lines = [self.format_line(*(row[column] for column in schema.columns)) for row in rows]
            ties = [self.format_line(row["parnme"], row["partied"]) for row in rows if "partied" in row]
            return [self.format_line("*", section), *lines, *ties]
        lines = [self.format_line("*", section, "external")]
        for part in self.choose([rows], [rows[:1], rows[1:]]):
            columns = self.shuffle([*dict.fromkeys(column for row in part for column in row), "note"])
            separator, missing = self.choose(",", ";", "w"), self.choose("nan_", "-999", "missing")
            header = [self.choose(column, schema.aliases.get(column, column)) for column in columns]
            name = self.add_delimited(
                [header, *([row.get(c, missing) for c in columns] for row in part)], separator
            )
            lines.append(f"{name} sep{self.choose(' ', '=')}{separator} missing_value {missing}")
        return lines

    def add_matrix(self, values, row_names, column_names, layout):
        """Store a matrix with its rows and columns in a random order."""
        rows, columns = (self.rng.permutation(size) for size in values.shape)
        columns = rows if layout in (1, -1) else columns
        values = values[np.ix_(rows, columns)]
        row_names, column_names = [row_names[i] for i in rows], [column_names[j] for j in columns]
        if layout in BINARY_FORMATS:
            names = (list(map(self.format_cell, names)) for names in (row_names, column_names))
            return self.add_file(
                self.choose(".jcb", ".jco", ".bin"),
                encode_binary(layout, np.ascontiguousarray(values), *names),
            )
        if layout == "csv":
            return self.add_delimited(
                [["", *column_names], *([n, *row] for n, row in zip(row_names, values, strict=True))]
            )
        lists = ["* row names", *row_names, "* column names"] if layout == 2 else ["* row and column names"]
        return self.add_ascii(values, layout, [*lists, *column_names])

    def add_ascii(self, values, code, name_lines):
        rows = values.diagonal()[:, None] if code == -1 else values
        lines = [self.format_line(*row[start : start + 4]) for row in rows for start in range(0, len(row), 4)]
        lines = [f"{len(values)} {len(values)} {code}", *lines, *map(self.format_cell, name_lines)]
        return self.add_file(self.choose(".cov", ".mat"), self.encode_lines(lines))

    def add_uncertainty_block(self, indices, is_diagonal):
        names, factor = [self.problem.names[i] for i in indices], self.choose(1.0, 4.0)
        values = self.problem.covariance[np.ix_(indices, indices)] / factor
        code, naming = self.choose(1, -1 if is_diagonal else 1), self.choose("file", "range", "list")
        if is_diagonal and self.choose(True, False):
            entries = self.shuffle(
                [self.format_line(*pair) for pair in zip(names, values.diagonal() ** 0.5, strict=True)]
            )
            block, entries = "standard_deviation", [self.format_line("std_multiplier", factor**0.5), *entries]
        else:
            matrix = (
                self.add_matrix(values, names, names, code)
                if naming == "file"
                else self.add_ascii(values, code, [])
            )
            entries = [f"file {matrix}", self.format_line("variance_multiplier", factor)]
            if naming == "range":
                entries += [
                    self.format_line("first_parameter", names[0]),
                    self.format_line("last_parameter", names[-1]),
                ]
            elif naming == "list":
                entries.append(f"parameter_list_file {self.add_file('.txt', self.encode_lines(names))}")
            block, entries = "covariance_matrix", self.shuffle(entries)
        return [self.format_line("start", block), *entries, self.format_line("end", block)]

    def add_prior(self, rows):
        """State the prior by options and files, or by more columns in the parameters' `rows`."""
        problem, is_diagonal = self.problem, self.problem.kind == "independent"
        names, indices = problem.names, list(range(len(problem.names)))
        if problem.kind == "ensemble":
            layout, is_transposed = self.choose("csv", "csv", *BINARY_FORMATS), self.choose(True, False)
            arguments = (np.c_[problem.members, np.full(9, 3.0)], list("abcdefghi"), [*names, "constant"])
            if layout == "csv" and is_transposed:
                self.options.append(("ies_csv_by_reals", self.choose("false", "False", "0")))
                arguments = (arguments[0].T, arguments[2], arguments[1])
            self.options.append(
                (self.choose("ies_par_en", "ies_parameter_ensemble"), self.add_matrix(*arguments, layout))
            )
            return
        if self.choose(True, False):
            for row, upper in zip(rows, problem.bounds[1], strict=False):
                row["mean"], row["parval1"] = row["parval1"], upper
        layout = self.choose(
            "unc", "unc", "csv", 1, 2, *BINARY_FORMATS, *["bounds", "column", -1] * is_diagonal
        )
        option = self.choose("parcov", "parcov_filename", "parameter_covariance")
        if layout == "bounds":
            self.options.append(("par_sigma_range", self.format_cell(6.0)))
        elif layout == "column":
            for row, variance in zip(rows, problem.covariance.diagonal(), strict=False):
                row["standard_deviation"] = variance**0.5
        elif layout == "unc":
            blocks = self.shuffle([indices[:1], indices[1:]]) if is_diagonal else [indices]
            lines = [line for block in blocks for line in self.add_uncertainty_block(block, is_diagonal)]
            self.options.append((option, self.add_file(".unc", self.encode_lines(lines))))
        else:
            self.options.append((option, self.add_matrix(problem.covariance, names, names, layout)))

    def build_parameter_rows(self):
        problem = self.problem
        transforms = np.where(problem.is_log, "log", "none").tolist()
        fields = [*zip(problem.names, transforms, problem.start, *problem.bounds, strict=True)]
        fields += [("constant", "fixed", 3.0, 1.0, 5.0), ("child", "tied", 2.0, 1.0, 5.0)]
        rows = [
            dict(
                zip(
                    SCHEMAS["parameter data"].columns,
                    (*row[:2], "factor", *row[2:], "all", 1, 0, 1),
                    strict=True,
                )
            )
            for row in fields
        ]
        rows[-1]["partied"] = problem.names[0]
        return rows

    def build_observation_rows(self):
        problem, has_std_column, rows = self.problem, self.choose(True, False), []
        groups = ["head", "head", self.choose("less_than", "l_head", "head"), "future"]
        for name, value, std, group in zip(
            problem.observation_names, problem.data, problem.noise_std, groups, strict=True
        ):
            noise = {"weight": 7.0, "standard_deviation": std} if has_std_column else {"weight": 1 / std}
            rows.append({"obsnme": name, "obsval": value, "obgnme": group, **noise})
        rows[2] |= {"less_than": problem.data[2]} if groups[2] == "head" else {}
        rows[3]["weight"] = 0.0
        self.options.append((self.choose("forecasts", "predictions"), self.format_cell(rows[3]["obsnme"])))
        return rows

    def write(self, directory):
        self.add_prior(parameter_rows := self.build_parameter_rows())
        sections = [
            self.add_table("parameter data", parameter_rows),
            self.add_table("observation data", self.build_observation_rows()),
            *self.choose(
                [], [["* prior information"]], [["* prior information", "p 1 * a", "& = 0 1 regul"]]
            ),
        ]
        options = [(self.format_cell(name), value) for name, value in self.shuffle(self.options)]
        if self.choose(True, False):
            lines = ["* control data keyword", *(f"{name}  {value}" for name, value in options)]
            lines += [line for section in self.shuffle(sections) for line in section]
        else:
            lines = [
                "* control data",
                "restart estimation",
                *(line for section in sections for line in section),
            ]
            for name, value in options:
                lines.insert(self.rng.integers(len(lines) + 1), f"++{self.choose('', ' ')}{name}({value})")
        return write_data_set(directory, self.encode_lines([self.format_cell("pcf"), *lines]), self.files)


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_every_legal_form_gives_the_same_prior_data_and_noise(seed):
    problem = draw_problem(rng := np.random.default_rng(seed))
    with tempfile.TemporaryDirectory() as directory:
        data_set = read_data_set(DataSetWriter(problem, rng).write(Path(directory)))
    parameters, observation = data_set.parameters, data_set.observation
    assert parameters.names == problem.names and parameters.is_log.tolist() == problem.is_log.tolist()
    assert parameters.parent_indices[-1] == 0 and parameters.is_fixed[-2]
    assert observation.labels.names == problem.observation_names
    assert observation.labels.forecasts == problem.observation_names[3:]
    for actual, expected in [
        (data_set.bounds, problem.bounds),
        (data_set.mean, problem.mean),
        (data_set.covariance, problem.covariance),
        (observation.data, [*problem.data[:3], np.nan]),
        (observation.noise_std, [*problem.noise_std[:3], np.nan]),
        (observation.limits.T, [[0, 0], [0, 0], [-np.inf, problem.data[2]], [0, 0]]),
    ]:
        assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("method", "name"),
    [("to_binary", "a.jco"), ("to_coo", "a.jcb"), ("to_dense", "a.bin"), ("to_ascii", "a.mat")],
)
def test_matrices_that_pyemu_writes_are_read(tmp_path, method, name):
    pyemu = pytest.importorskip("pyemu")
    values, names = np.array([[1e-120, 0, 3], [4, -5, 0]]), (["r1", "r2"], ["c1", "c2", "c3"])
    getattr(pyemu.Matrix(values, *names), method)(str(tmp_path / name))
    matrix = read_matrix(tmp_path / name, [])
    assert (matrix.row_names, matrix.column_names) == names
    assert_allclose(matrix.values @ np.eye(3), values)
