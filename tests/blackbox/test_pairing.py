"""Pairing the rows of a measurement's table with the columns and times of a program's output."""

import pytest

from zoapmc.blackbox.outputs import OutputFile, OutputReader
from zoapmc.blackbox.runner import OutputRequirements
from zoapmc.problem.measurement import MeasurementSpec

WELLS = "t,w1,w2\n0,0,100\n10,10,110\n"
SERIES = {"file": "y.csv", "columns": ["w1", "w2"], "time": "t"}
LONG_KEYS = {"columns": "y", "group": "id", "time": "t"}


def read_outputs(directory, table, keys, outputs, output_text=WELLS):
    """Return the values of `outputs` for the measurement `table`, or the failure's message."""
    (directory / "obs.csv").write_text(table)
    (directory / "y.csv").write_text(output_text)
    (directory / "total.txt").write_text("-7\n")
    labels = MeasurementSpec.model_validate({"file": directory / "obs.csv"} | keys).read_labels()
    reader = OutputReader(list(map(OutputFile.model_validate, outputs)), labels)
    outcome = reader.read(directory, OutputRequirements(None, None, None))
    return getattr(outcome, "message", None) or outcome.ravel().tolist()


def make_long_table(rows):
    return "id,t,y\n" + "".join(f"{row},1\n" for row in rows.split())


@pytest.mark.parametrize(
    ("rows", "outputs", "expected"),
    [
        ("w1,1 w1,2 w2,1 w2,2", [SERIES], [1, 2, 101, 102]),
        ("W2,5 w1,2 w2,1", [SERIES], [105, 2, 101]),
        ("w2,5 w2,1", [SERIES], [105, 101]),
        ("w2,1 w1,2 w2,3", [SERIES | {"columns": "w1"}, SERIES | {"columns": "w2"}], [101, 2, 103]),
        ("w2,1 sum, w1,2", [SERIES, "total.txt"], [101, -7, 2]),
        ("a,1 b,1 a,2 b,2", [SERIES], [1, 101, 2, 102]),
        ("w1,0 w2,0 w1,10 w2,10", [SERIES | {"time": None}], [0, 100, 10, 110]),
    ],
)
@pytest.mark.parametrize("label_key", ["group", "name"])
def test_a_long_table_is_matched_by_label_and_time(tmp_path, rows, outputs, expected, label_key):
    keys = {"columns": "y", label_key: "id", "time": "t"}
    assert read_outputs(tmp_path, make_long_table(rows), keys, outputs) == expected


def test_the_columns_of_a_wide_table_are_matched_by_name(tmp_path):
    keys = {"columns": ["w2", "w1"], "time": "t"}
    assert read_outputs(tmp_path, "t,w1,w2\n1,0,0\n2,0,0\n", keys, [SERIES]) == [101, 1, 102, 2]


@pytest.mark.parametrize(
    ("rows", "keys", "output", "message"),
    [
        ("a,1 a,2 b,1 b,2", LONG_KEYS, SERIES, "do not alternate"),
        ("a,1 b,1 b,2 a,2", LONG_KEYS, SERIES, "do not alternate"),
        ("w1,1 w1,2 w2,1 w2,2", LONG_KEYS | {"group": None}, SERIES, "measurement.group"),
        ("w2,1 w3,1", LONG_KEYS, SERIES, "'w2' of y.csv would give entry 2"),
        ("w1,0 w1,10 w2,0 w2,10", LONG_KEYS, SERIES | {"time": None}, "'w2' of y.csv would give entry 2"),
        ("w1,2020-01-31", LONG_KEYS, SERIES, "y.csv are numbers, but the measurement's are dates"),
    ],
)
def test_labels_that_contradict_the_output_are_reported(tmp_path, rows, keys, output, message):
    assert message in read_outputs(tmp_path, make_long_table(rows), keys, [output])


def test_an_output_with_several_rows_for_each_time_is_rejected(tmp_path):
    output_text = "t,id,q\n0,w1,0\n0,w2,100\n10,w1,10\n10,w2,110\n"
    arguments = (make_long_table("w1,1 w2,1"), LONG_KEYS, [SERIES | {"columns": "q"}], output_text)
    assert "several values for each time" in read_outputs(tmp_path, *arguments)


def test_dates_are_interpolated_across_months_and_formats(tmp_path):
    arguments = (LONG_KEYS, [SERIES], "t,w1,w2\n20200129,0,0\n20200203,5,0\n")
    assert read_outputs(tmp_path, make_long_table("w1,2020-01-31 w1,2020-02-01T12:00"), *arguments) == [
        2,
        3.5,
    ]
    message = read_outputs(tmp_path, make_long_table("w1,2020-02-03T00:20"), *arguments)
    assert "to 2020-02-03 00:00, but there is an observation at 2020-02-03 00:20" in message
