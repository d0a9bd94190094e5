"""Tables saved by common tools are read back exactly, or raise an error that names the key to set."""

import csv
import gzip
import io
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile, read_array, read_labels

NUMBERS = st.floats(-1e9, 1e9) | st.integers(-5, 2000) | st.integers(0, 99999).map(lambda n: n / 1000)
CELLS = NUMBERS | st.none()
LABELS = st.sampled_from(["A", "W12", "Old mill", "north, deep", "2024-05-03", "%O2", "#4", "Brücke"])
TITLES = st.sampled_from([[], ["Survey of 3 May 2024"], ["# by a script", ""], ["Wells", "Site: north", ""]])


@st.composite
def tables(draw, cells=CELLS):
    width = draw(st.integers(1, 4))
    rows = st.lists(st.lists(cells, min_size=width, max_size=width), min_size=1, max_size=6)
    return draw(rows.filter(lambda rows: any(cell is not None for row in rows for cell in row)))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@settings(max_examples=500)
@given(
    rows=tables(),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    title=TITLES,
    has_names=st.booleans(),
    labels=st.none() | st.lists(LABELS, min_size=6, max_size=6),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    name=st.sampled_from(["y.csv", "y.csv.gz"]),
    has_shape=st.booleans(),
)
def test_csv_round_trip(
    directory, rows, marks, line_ending, title, has_names, labels, quoting, name, has_shape
):
    expected, (separator, decimal) = np.array(rows, float), marks
    assume(has_shape or expected.size > 1 or decimal == ".")  # A lone 1,5 is two numbers
    assume(separator != "|" or not np.isnan(expected[:, [0, -1]]).all())  # Those would be a border
    names = [f"head {i} (m)" for i in range(expected.shape[1])]
    lines = [["" if cell is None else repr(cell).replace(".", decimal) for cell in row] for row in rows]
    keys = {}
    if labels:
        labels[len(rows) - 1] = "Z"  # Not every row looks like a comment
        lines = [[label, *line] for label, line in zip(labels, lines, strict=False)]
        keys["columns"] = names if has_names else list(range(1, len(names) + 1))
    if has_names:
        lines = [["well"] * bool(labels) + names, *lines]
    buffer = io.StringIO(newline="")
    # Below a title, an empty line in a table of one column is a blank cell.
    buffer.writelines(line + line_ending for line in title if line or has_names)
    csv.writer(buffer, delimiter=separator, lineterminator=line_ending, quoting=quoting).writerows(lines)
    data = buffer.getvalue().encode("utf-8-sig" if line_ending == "\r\n" else "utf-8")
    (directory / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)

    shape = expected.shape if has_shape else None
    try:
        actual = read_array(ArrayFile(file=directory / name, **keys), shape)
    except JobError as error:
        assert re.search("decimal: |'comment'|'skip_rows: ", str(error))
        comment = "# " if "# by a script" in title else ""
        keys |= {"decimal": decimal, "separator": separator, "comment": comment, "skip_rows": 0}
        actual = read_array(ArrayFile(file=directory / name, **keys), shape)
    assert_array_equal(actual.squeeze(), expected.squeeze())
    if labels:
        source = ArrayFile(file=directory / name, **keys)
        assert read_labels(source, "well" if has_names else 0) == labels[: len(rows)]


@settings(max_examples=100)
@given(
    values=st.lists(st.floats(-999, 9999), min_size=1, max_size=20),
    values_per_line=st.integers(1, 6),
    number_format=st.sampled_from(["10.5f", "14.6E", "13.6E"]),
    exponent_letter=st.sampled_from("ED"),
)
def test_fortran_fixed_width_records(directory, values, values_per_line, number_format, exponent_letter):
    fields = [format(round(value, 5), number_format) for value in values]
    records = [
        "".join(fields[i : i + values_per_line]).replace("E", exponent_letter)
        for i in range(0, len(fields), values_per_line)
    ]
    (directory / "fort.10").write_text("\n".join(records) + "\n")
    try:
        actual = read_array(directory / "fort.10", (len(values),))
    except JobError as error:
        assert "'widths'" in str(error)
        actual = read_array(ArrayFile(file=directory / "fort.10", widths=len(fields[0])), (len(values),))
    assert_array_equal(actual, list(map(float, fields)))


@given(rows=tables(st.integers(-9999, 9999).map(lambda n: n / 8)), name=st.sampled_from(["y.csv", "y.xlsx"]))
def test_pandas_index_header_is_not_read_as_data(directory, rows, name):
    frame = pd.DataFrame(rows)
    (frame.to_csv if name == "y.csv" else frame.to_excel)(directory / name, index=False)
    assert_array_equal(read_array(directory / name, frame.shape), rows)
    with pytest.raises(JobError, match="'skip_rows: 1'"):
        read_array(directory / name)


def test_workbooks(tmp_path):
    path, workbook = tmp_path / "a.xlsx", openpyxl.Workbook()
    rows = [
        ["Wells, 2024"],
        [],
        [None, "well", "head; m", "error"],
        [None, "A", None, 0.1],
        [None, "B", 1 / 3, 2],
    ]
    for row in rows:
        workbook.active.append(row)
    workbook.create_sheet("flows").append(["Only words, so far"])
    workbook.save(path)
    assert_array_equal(read_array(ArrayFile(file=path, columns="head; m")), [np.nan, 1 / 3])
    assert read_labels(ArrayFile(file=path, columns="error"), "well") == ["A", "B"]
    with pytest.raises(JobError, match=r"line 4: 'A' is not a number.*'columns'"):
        read_array(path)

    workbook["flows"].append([1.5, "2.5"])
    workbook.save(path)
    assert_array_equal(read_array(ArrayFile(file=path, key="flows")), [1.5, 2.5])
    with pytest.raises(JobError, match="'key': Sheet, flows"):
        read_array(path)

    workbook["flows"]["XFD1048576"] = 1
    workbook.save(path)
    with pytest.raises(JobError, match="extends to XFD1048576"):
        read_array(path)


@pytest.mark.parametrize(("decimal", "texts"), [(",", ["2,5", "1.234,5"]), (".", ["2.5", "1,234.5"])])
def test_decimal_applies_only_to_text_cells_of_a_workbook(tmp_path, decimal, texts):
    numbers = [1.234, -12.345, 1e-7, 1234]
    pd.DataFrame({"y": [*numbers, *texts]}).to_excel(tmp_path / "a.xlsx", index=False)
    assert_array_equal(
        read_array(ArrayFile(file=tmp_path / "a.xlsx", decimal=decimal)), [*numbers, 2.5, 1234.5]
    )
