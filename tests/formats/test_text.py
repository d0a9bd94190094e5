import bz2
import gzip
import lzma

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from zoapmc.errors import JobError
from zoapmc.formats import text
from zoapmc.formats.arrays import ArrayFile, read_array

NAN = np.nan
TABLE = [[1.5, -2.0], [0.003, 4000.25]]


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    directory = tmp_path_factory.mktemp("text")

    def read_content(content, shape=None, name="y.csv", overflow_as_nan=False, **keys):
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_array(ArrayFile(file=directory / name, **keys), shape, overflow_as_nan=overflow_as_nan)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2\n0.003,4000.25",
        "\ufeff1.5,-2\r\n0.003,4000.25\r\n\r\n",
        "1.5,-2\r0.003,4000.25\r",
        "1.5,-2\r\r\n0.003,4000.25\r\r\n\x1a",
        "  1.5   -2\n\n  3e-3  4000.25  \n",
        "a,b,\n1.5, -2,\n0.003, 4000.25,\n",
        ',"head\n(m)",flow\n,1.5,-2\n,0.003,4000.25\n',
        "Survey,\n,\n1.5,-2\n0.003,4000.25\n",
        "| 1.5 | -2 |\n \t\n| 0.003 | 4000.25 |\n",
        "sep=;\na;b\n1,5;-2\n0,003;4000,25\n",
        "1,5 -2,0\n0,003 4000,25\n",
        '"a","b, c"\n"1.5","\u22122"\n"0.003","4000.25"\n',
        "Survey of 3 May 2024\n\nhead,flow\nm,-\n1.5,-2\n0.003,4000.25\n",
        "head flow\n-    -\n1.5 -2\n0.003 4000.25\n",
        "# made by a script\n% and MATLAB\n1.5 -2  # first\n! Fortran\n0.003 4000.25\n# end\n",
        "0.15D+01 -2.0d0\n3.0D-03 0.400025+004\n",
        "Höhe;°C\n1.5;-2\n0.003;4000.25\n".encode("cp1252"),
    ],
)
def test_common_table_dialects(read_content, content):
    assert_array_equal(read_content(content), TABLE)
    assert_array_equal(read_content(content, (2, 2)), TABLE)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,,3\nNA,#N/A,nan\n", [[1, NAN, 3], [NAN, NAN, NAN]]),
        (",2.0\n3,4\n", [[NAN, 2], [3, 4]]),
        ("head\n1\n\n3\n4\n\n", [1, NAN, 3, 4]),
        ('head\n1\n""\n3\n', [1, NAN, 3]),
        ("1\n\n2\n\n3\n\n", [1, 2, 3]),
        ("1.234-105 1.0D-03 -.5+100", [1.234e-105, 1e-3, -0.5e100]),
        ("1 2 3\n4 5\n", [1, 2, 3, 4, 5]),
        ("1+2i,(3-4j),5\n", [1 + 2j, 3 - 4j, 5]),
        ("TRUE,FALSE\n", [1, 0]),
        ("7", [7]),
        ("ncols 3\nnrows 1\nNODATA_value -9999\n1 -9999 3\n", [1, NAN, 3]),
    ],
)
def test_missing_values_and_number_formats(read_content, content, expected):
    assert_array_equal(read_content(content), expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5\t-2\t\n0.003\t4000.25\t\n", np.pad(TABLE, [(0, 0), (0, 1)], constant_values=NAN)),
        ("1.5, -2,\n0.003, 4000.25,\n,,\n", np.pad(TABLE, (0, 1), constant_values=NAN)),
        (",,\n,1.5,-2\n,0.003,4000.25\n", np.pad(TABLE, (1, 0), constant_values=NAN)),
        ("1.5,-2\n,\n0.003,4000.25\n", np.insert(TABLE, 1, NAN, 0)),
        ("a,b,c\n,1.5,-2\n,0.003,4000.25\n", np.insert(TABLE, 0, NAN, 1)),
    ],
)
def test_blank_rows_and_columns_are_unobserved(read_content, content, expected):
    assert_array_equal(read_content(content), expected)
    assert_array_equal(read_content(content, expected.shape), expected)
    assert_array_equal(read_content(content, (2, 2)), TABLE)
    assert_array_equal(read_content(content, skip_blanks=True), TABLE)


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("head\n\n2\n3\n", {}, [NAN, 2, 3]),
        ('""\n2\n""\n', {}, [NAN, 2, NAN]),
        ("# made by a script\n\n2\n3\n", {}, [2, 3]),
        ("well,y\nA,\n,\nB,2\nC,\n,\n", {"columns": "y"}, [NAN, 2, NAN]),
        ("well,head\nB,2.5\nC,3.5\n", {"columns": 1, "shape": (2,)}, [2.5, 3.5]),
        ("well,head\nB,2.5\nC,3.5\n", {"columns": 1, "skip_rows": 1}, [2.5, 3.5]),
        ("well,head,error\nB,2.5,1\nC,3.5,1\n", {"columns": 1}, [2.5, 3.5]),
        ("well,head\n-,m\nB,2.5\n", {"columns": "head"}, [2.5]),
        ("day,head\nUTC,m\nMon,2.5\n", {"columns": "head", "skip_rows": 2}, [2.5]),
        ("%O2,21\nN2,78\n", {"columns": 1, "comment": ""}, [21, 78]),
        ("%O2,21\n#Ar,1\nN2,78\n", {"columns": 1, "comment": "#"}, [21, 78]),
        ("# Ar,1\nN2,78\n", {"columns": 1}, [78]),
        ("%O2,t\n21,5\n20,6\n", {"columns": "%O2"}, [21, 20]),
        ("0\n1.5\n2.5\n", {"shape": (2,)}, [1.5, 2.5]),
        ("0\n1.5\n2.5\n", {"shape": (3,)}, [0, 1.5, 2.5]),
        ("0\n1.5\n2.5\n", {"skip_rows": 0}, [0, 1.5, 2.5]),
        ("0\n1\n0\n", {}, [0, 1, 0]),
        (",0\n0,1.5\n1,2.5\n", {"columns": "0"}, [1.5, 2.5]),
        ("1 2\n3 4\n\nEnd of run\n\n", {"skip_footer": 1}, [[1, 2], [3, 4]]),
        ("   5.75000-117.40000\n   6.75000 -17.65000\n", {}, [[5.75, -117.4], [6.75, -17.65]]),
        ("1.5D+00-2.5D-01-1.0-100-3.0\n", {}, [1.5, -0.25, -1e-100, -3]),
        (" 1.50*****-2.50\n", {"overflow_as_nan": True}, [1.5, NAN, -2.5]),
        (" 5.7511.40\n12.00\n", {"widths": 5}, [5.75, 11.4, 12]),
        ("W1 5.75100\nW2     200\n", {"widths": [2, 5, 3], "columns": [1, 2]}, [[5.75, 100], [NAN, 200]]),
        ("1,234;5\n", {"decimal": ","}, [1.234, 5]),
        ("1.234;1.234,5\n", {"decimal": ","}, [1234, 1234.5]),
        ('"1,234";"1,234.5"\n', {"decimal": "."}, [1234, 1234.5]),
        ("1,5\n2,25\n", {"decimal": ","}, [1.5, 2.25]),
        ("1,5\n2,25\n", {"separator": ","}, [[1, 5], [2, 25]]),
        ("1:5\n2:25\n", {"separator": ":"}, [[1, 5], [2, 25]]),
        ("Höhe\t°C\r\n1\t2\r\n".encode("utf-16"), {"encoding": "utf-16", "columns": "°C"}, [2]),
        ("Höhe\n1\n".encode("cp1252"), {"encoding": "cp1252", "columns": "Höhe"}, [1]),
    ],
)
def test_content_or_key_resolves_ambiguity(read_content, content, keys, expected):
    assert_array_equal(read_content(content, **keys), expected)


@pytest.mark.parametrize(("extension", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_text(read_content, monkeypatch, extension, module):
    compressed = module.compress(b"a;b\n1,5;-2\n0,003;4000,25\n")
    assert_array_equal(read_content(compressed, name=f"y.csv.{extension}"), TABLE)
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    with pytest.raises(JobError, match="limited to"):
        read_content(module.compress(b"1\n" * 1000), name=f"y.csv.{extension}")


def test_shape_determines_whether_empty_row_is_missing_value(read_content):
    assert_array_equal(read_content("1\n\n3\n", (2,)), [1, 3])
    assert_array_equal(read_content("1\n\n3\n", (3,), "y.txt"), [1, NAN, 3])
    assert_array_equal(read_content("head\n\n2\n\n", (3,)), [NAN, 2, NAN])
    assert_array_equal(read_content("1,\n3,\n", (2, 2)), [[1, NAN], [3, NAN]])
    assert_array_equal(read_content("1,2\n,\n3,4\n", (3, 2)), [[1, 2], [NAN, NAN], [3, 4]])


def test_shape_determines_whether_single_comma_is_decimal_mark(read_content):
    assert_array_equal(read_content("head\n1,5\n2\n-0,25\n", (3,)), [1.5, 2, -0.25])
    assert_array_equal(read_content("1,5\n2,25\n", (2, 2)), [[1, 5], [2, 25]])
    assert_array_equal(read_content("a,b\n1,5\n2,25\n"), [[1, 5], [2, 25]])
    with pytest.raises(JobError, match="decimal comma, or two integers"):
        read_content("1,5\n2,25\n")


def test_columns_by_name_or_number(read_content):
    wells = 'Wells, 2024\nwell,Head ,error\n"A, north",,0.1\nB,2.5,0.2\nC,3.5,0.3\n'
    assert_array_equal(read_content(wells, columns="head"), [NAN, 2.5, 3.5])
    assert_array_equal(read_content(wells, columns=["error", 1]), [[0.1, NAN], [0.2, 2.5], [0.3, 3.5]])
    assert_array_equal(read_content("# t y\n0 5\n1 6\n", columns="y"), [5, 6])
    assert_array_equal(read_content("water level\n1,5\n2,25\n", columns="water level"), [1.5, 2.25])
    assert_array_equal(read_content("A 5\nB 6\n", columns=-1), [5, 6])
    assert_array_equal(read_content("3 1\n1\n2\n3\n", skip_rows=1), [1, 2, 3])


def test_order_key_sets_element_order(read_content):
    assert_array_equal(read_content("1 2 3 4\n5 6\n", (2, 3)), [[1, 2, 3], [4, 5, 6]])
    assert_array_equal(read_content("1 2 3 4 5 6", (2, 3), order="F"), [[1, 3, 5], [2, 4, 6]])
    assert_array_equal(read_content("1 2\n3 4\n5 6", (2, 3), order="F"), [[1, 3, 5], [2, 4, 6]])


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("1 2\n3 *****\n", {}, r"line 2: '\*+' is not a number"),
        ("*****\n2\n", {}, r"line 1: '\*+' is not a number"),
        ("1,x\n3,4\n", {}, "line 1: 'x' is not"),
        ("head\nabout 1.5\n2.5\n", {}, "line 2: 'about' is not"),
        ("1.2.3\n4\n", {}, "line 1: '1.2.3' is not"),
        ("#DIV/0!\n4\n", {}, "line 1: '#DIV/0!' is not"),
        ("A,1\nB,2\n", {}, "line 1: 'A' is not.*'columns'"),
        ("1,2,3\n4,5\n", {}, "line 2 has 2 cells"),
        ("A 1 2\nB 3\n", {"columns": 1}, "line 2 has 2 cells"),
        ("1,234;5\n2,500;6\n", {}, "line 1: '1,234' .* could have a decimal comma"),
        ('"1,234.5",2\n', {}, "give decimal: ',' or decimal: '.'"),
        ("a,b\n1,2\n", {"columns": "bb"}, "did you mean 'b'"),
        ("a,a\n1,2\n", {"columns": "a"}, "2 columns are named 'a'"),
        ("a b\n1 2 3\n", {"columns": "a"}, "names 2 columns"),
        ("1,2\n", {"columns": 2}, "no column 2"),
        ("1,2\n", {"columns": "a"}, "no line names"),
        pytest.param("1,2\n" * 9999 + "1," * 9999, {}, "far more than the others", id="one long row"),
        ("head\n", {}, "no row of numbers"),
        ("1,2\n".encode("utf-16"), {}, "UTF-8.*'encoding'"),
        ("Höhe\n1\n".encode("cp1252"), {"columns": "Höhe"}, "'encoding', such as cp1252"),
        ("1 2\n3 4\nEnd of run\n", {}, "line 3: 'End' .*'skip_footer'"),
        ("1,2\n3,4\nEnd of run\n", {}, "line 3 .*'skip_footer'"),
        ("   5.750001117.40000\n", {}, "'widths'"),
        ("1 2\n1.5-2.5 3\n4 5\n", {}, "line 2: '1.5-2.5' is not"),
        ('1,2\n"3,4\n5,6\n', {}, "string|quotation"),
        ('"Old mill" dry\n"New mill" 2.5\n', {"columns": 1}, "line 1 could be a heading"),
        ("A,dry\nB,2.5\nC,3.5\n", {"columns": 1}, "line 1 could be a heading, or a row.*'skip_rows: 1'"),
        ("1,dry\n2,2.5\n", {"columns": 1}, "line 1 could be a heading"),
        ("A,dry,dry\nB,2.5,1\n", {"columns": 1}, "line 1 could be a heading"),
        ("well,head\nA,dry\nB,2.5\n", {"columns": "head"}, "line 2 could be a heading"),
        ("A,dry\nB,2.5\n", {"columns": 1, "shape": (2,)}, "line 1 could be a heading"),
        ("gas,y\nN2,78\n%O2,21\n", {"columns": "y"}, "line 3 could be a comment.*'comment'"),
        ("%O2 21\nN2 78\n", {"columns": 1}, "line 1 could be a comment"),
        ("0\n1.5\n2.5\n", {}, "line 1 could be a row, or pandas'.*'skip_rows: 1'"),
        (",0,1\n0,1.5,2\n1,2.5,3\n", {"columns": [1, 2]}, "line 1 could be a row"),
        ("1 2\n3 4\n5 6\n", {"shape": (2, 3)}, r"\(3, 2\), the transpose of \(2, 3\)"),
        ("1 2 3\n", {"shape": (2, 3)}, r"\(3,\), but shape \(2, 3\)"),
    ],
)
def test_ambiguous_or_invalid_file_raises(read_content, content, keys, message):
    with pytest.raises(JobError, match=f"y.csv.*{message}"):
        read_content(content, **keys)


def test_overflow_can_be_a_missing_value(read_content):
    assert_array_equal(read_content("***** 2\n3 ***\n", overflow_as_nan=True), [[NAN, 2], [3, NAN]])


def test_size_limit(read_content, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 8)
    with pytest.raises(JobError, match="limited to"):
        read_content("1 2 3 4 5")


@pytest.mark.parametrize("keys", [{"columns": "head"}, {"columns": 1, "skip_rows": 1}])
@pytest.mark.parametrize(
    "content",
    [
        "well,head,note\nA,1.5,dry; redrilled\nB,2.5,ok\n",
        "well,head,note\nA|1,1.5,see 3;4\nB,2.5,ok\n",
        "well,head,note\nA,1.5,a;b\nB,2.5,c;d\n",
        "well,head,note;remark\nA,1.5,ok\nB,2.5,ok\n",
        "well;head;note, if any\nA;1,5;wells 1, 2, 3\nB;2,5;ok\n",
        "well|head|note\nA|1.5|dry; redrilled\nB|2.5|ok\n",
    ],
)
def test_other_separators_in_text_cells_are_text(read_content, content, keys):
    assert_array_equal(read_content(content, **keys), [1.5, 2.5])
