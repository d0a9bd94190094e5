"""Multiple files, listings and time series as a command's output, and the measurement's label columns."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import zoapmc
from tests.problems import make_job
from zoapmc.blackbox.pest_files.instructions import InstructionFile, OutputParseError
from zoapmc.jobs.job import load_job
from zoapmc.runs.assembly import open_problem
from zoapmc.runs.simulation import simulate

AWK_SUMS = "{v[NR] = $1} END {a = v[1] + v[2]; b = v[1] - v[2]; c = 2 * v[1] + v[2]; "
AWK_TABLES = r'printf "h1,h2\n%.17g,%.17g\n", a, b > "heads.csv"; printf "q\n%.17g\n", c > "flow.csv";'
AWK_LISTING = r"""print " DEMO MODEL 2.1" > "run.lst"
    for (i = 1; i <= 3 + int(5 * a); i++) printf " ITERATION %d  RESIDUAL %g\n", i, 1 / i > "run.lst"
    printf " RIVER LEAKAGE = %.8f\n WELLS = %.8f\n STORAGE = %.8f\n End of run\n", a, b, c > "run.lst";"""
AWK_SERIES = r"""n = 4 + int(4 * a); print "time,q,twice" > "y.csv"
    for (i = 0; i <= n; i++) printf "%.10g,%.10g,%.10g\n", 3*i/n, a * exp(-b*3*i/n), 6*i/n > "y.csv";"""
INSTRUCTIONS = "pif ~\n~RIVER LEAKAGE =~ !river!\n~WELLS~ ~=~ !wells!\nl1 w w w !storage!\n"
TIME_SERIES_OUTPUT = {"file": "y.csv", "columns": "q", "time": "time"}
EXPECTED_DECAY = [0.584, 0.455, 0.354]


def write_job(directory, output, table="1\n0.2\n1.7\n", **measurement):
    (directory / "model.awk").write_text(f"{AWK_SUMS}{AWK_TABLES}\n{AWK_LISTING}\n{AWK_SERIES}}}")
    (directory / "run.ins").write_text(INSTRUCTIONS)
    (directory / "obs.csv").write_text(table)
    command = ["awk", "-f", "{job_dir}/model.awk", "x.txt"]
    keys = {
        "unknown": {"shape": [2]},
        "simulator": {
            "type": "command",
            "command": command,
            "input": "x.txt",
            "output": output,
            "retries": 0,
        },
        "measurement": {"file": "obs.csv", "noise_std": 0.1} | measurement,
        "prior": {"type": "normal"},
    }
    (directory / "job.yaml").write_text(yaml.safe_dump(keys))
    return load_job(directory / "job.yaml")


def query_job(job):
    with open_problem(job, torch.device("cpu"), job.directory / "work") as problem:
        outputs, _ = problem.simulator.evaluate_full_outputs(torch.tensor([[0.5, 0.25]], dtype=torch.float64))
        return outputs[0][0].numpy(), problem.simulator


@pytest.mark.parametrize(
    "output",
    [["heads.csv", "flow.csv"], {"file": "run.lst", "instructions": "run.ins"}],
    ids=["several", "listing"],
)
def test_outputs_are_concatenated_in_order(tmp_path, output):
    assert query_job(write_job(tmp_path, output))[0].tolist() == [0.75, 0.25, 1.25]


def test_missing_output_file_is_reported(tmp_path):
    assert (
        "did not write absent.csv"
        in query_job(write_job(tmp_path, ["heads.csv", "absent.csv"]))[1].failure_message
    )


def test_instruction_values_are_ordered_by_measurement_names(tmp_path):
    output = ["flow.csv", {"file": "run.lst", "instructions": "run.ins"}]
    table = "id,y\nq,1\nStorage,1\nriver,1\nwells,1\n"
    assert query_job(write_job(tmp_path, output, table, columns="y", name="id"))[0].tolist() == [
        1.25,
        1.25,
        0.75,
        0.25,
    ]


@pytest.mark.parametrize(
    "measurement",
    [
        {"columns": "q"},
        {"columns": "q", "time": 0},
        {"file": {"file": "obs.csv", "columns": "q", "time": "time"}},
    ],
)
def test_varying_time_steps_are_interpolated_to_the_observed_times(tmp_path, measurement):
    job = write_job(tmp_path, TIME_SERIES_OUTPUT, "time,q\n1,0.58\n2,0.45\n3,0.35\n", **measurement)
    np.testing.assert_allclose(query_job(job)[0], EXPECTED_DECAY, atol=0.002)
    np.save(tmp_path / "x.npy", [0.5, 0.25])
    simulate(job, tmp_path / "x.npy", tmp_path / "y.npy", False, "cpu")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), EXPECTED_DECAY, atol=0.002)


@pytest.mark.parametrize(("second_series_time", "keys"), [(1.5, {}), (2.5, {"group": "kind"})])
def test_multiple_time_series_are_concatenated_with_other_outputs(tmp_path, second_series_time, keys):
    output = ["flow.csv", TIME_SERIES_OUTPUT, TIME_SERIES_OUTPUT | {"columns": "twice"}, "heads.csv"]
    table = f"kind,t,y\nflow,,1\nq,1,1\nq,2,1\ntwice,{second_series_time},1\nhead,,1\nhead,,1\n"
    values = query_job(write_job(tmp_path, output, table, columns="y", time="t", **keys))[0]
    np.testing.assert_allclose(
        values, [1.25, *EXPECTED_DECAY[:2], 2 * second_series_time, 0.75, 0.25], atol=0.002
    )


def test_several_columns_share_their_times(tmp_path):
    columns = ["q", "twice"]
    job = write_job(
        tmp_path,
        TIME_SERIES_OUTPUT | {"columns": columns},
        "time,q,twice\n3,1,1\n1,1,\n",
        columns=columns,
        time="time",
    )
    values, simulator = query_job(job)
    np.testing.assert_allclose(values, [EXPECTED_DECAY[2], 6, EXPECTED_DECAY[0], 2], atol=0.002)
    assert simulator.measurement.labels.groups == columns * 2


def test_time_series_are_not_extrapolated(tmp_path):
    simulator = query_job(write_job(tmp_path, TIME_SERIES_OUTPUT, "time,q\n1,0.58\n4,0.3\n", columns="q"))[1]
    assert "from time 0 to 3, but there is an observation at 4" in simulator.failure_message
    values, simulator = query_job(
        write_job(tmp_path, TIME_SERIES_OUTPUT, "time,q\n1,0.58\n4,NaN\n", columns="q")
    )
    assert np.isnan(values[1]) and not simulator.failure_message


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_observations_have_names_groups_times_and_noise(tmp_path, separator):
    table = "id,kind,t,y,sd\n007,head,1,1.0,0.1\nNA,head,2,0.2,0.2\n=q,flow,3,NaN,NaN\n".replace(
        ",", separator
    )
    keys = {"columns": "y", "name": "id", "group": "kind", "time": "t", "noise_std": {"columns": "sd"}}
    measurement = query_job(write_job(tmp_path, ["heads.csv", "flow.csv"], table, **keys))[1].measurement
    labels = measurement.labels
    assert (labels.names, labels.groups) == (["007", "NA", "=q"], ["head", "head", "flow"])
    assert (labels.times.tolist(), measurement.observed.tolist()) == ([1, 2, 3], [True, True, False])
    assert measurement.fitted.likelihood.std.tolist() == [0.1, 0.2]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"columns": "y", "name": "idd"}, "'id'"), ({"time": "t"}, "measurement.columns must say")],
)
def test_invalid_column_is_reported(tmp_path, keys, message):
    with pytest.raises(zoapmc.JobError, match=message):
        query_job(write_job(tmp_path, "heads.csv", "id,t,y\n1,1,1\n2,2,2\n", **keys))


@pytest.mark.parametrize("datum", [0.2, 0.0])
@pytest.mark.parametrize("noise", [1e-200, 1e-15])
def test_too_small_noise_std_is_rejected(noise, datum):
    with pytest.raises(zoapmc.JobError, match="at entry 2, too small"):
        zoapmc.run(make_job(np.negative, [1, datum, 1.7], [3], np.array([0.1, noise, 0.1])))


@pytest.mark.parametrize("skip_keys", [{}, {"skip_rows": 1}])
@pytest.mark.parametrize("name", ["obs.csv", "obs.xlsx"])
def test_named_rows_with_no_value_are_unobserved_outputs(tmp_path, name, skip_keys):
    table = "Survey of 2020\nid,t,y\nfirst,1,\nsecond,2,0.45\nlast,3,\n"
    rows = [line.split(",") for line in table.splitlines()]
    pd.DataFrame(rows).to_excel(tmp_path / "obs.xlsx", header=False, index=False)
    keys = {"file": name, "columns": "y", "name": "id", "time": "t"}
    values, simulator = query_job(write_job(tmp_path, TIME_SERIES_OUTPUT, table, **keys, **skip_keys))
    np.testing.assert_allclose(values, EXPECTED_DECAY, atol=0.002)
    assert simulator.measurement.labels.names == ["first", "second", "last"]
    assert simulator.measurement.observed.tolist() == [False, True, False]


def read_with_instructions(directory, instructions, listing):
    (directory / "run.ins").write_bytes(f"pif %\n{instructions}\n".encode())
    (directory / "run.lst").write_bytes(listing.encode())
    return InstructionFile(directory / "run.ins").read(directory / "run.lst")


@pytest.mark.parametrize(
    ("instructions", "listing", "expected"),
    [
        ("l1 !a!\r\n\r\nL2 !b! !DUM! !c!", "1\r\n2\r\n3, x,4\r\n", [1, 3, 4]),
        ("%STEP 10% %STRAIN% %=% !a!", "STEP 10 STRESS = 1\nSTEP 10 STRAIN = 2\n", [2]),
        ("%Q:% w w !a!", "Q: 1.5 2.5\n", [2.5]),
        ("l1 w w !a!", "1,2,3\n", [3]),
        ("l1 %=% !a! %(%", "WATER=21.3(NO CORRECTION)\n", [21.3]),
        ("l1 !a! %-% !b!", "-1.5-2.5\n", [-1.5, 2.5]),
        ("l1 t8 %=% !a!", "A = 1   B = 2\n", [2]),
        ("l1 [a]1:4 [b]5:9", "1.25-3.50\n", [1.25, -3.5]),
        ("l1 (a)8:9", "12.5  12.5 7\n", [12.5]),
        ("l1 (a)6:8 !b!", "2.5    2.5 7\n", [2.5, 7]),
        ("l1 !a!\n& !b! !c!", "1.0D-03 1.234-105 ****\n", [1e-3, 1.234e-105, np.nan]),
        ("%°C% !a!", "T °C 4\n", [4]),
    ],
)
def test_instructions_follow_the_pest_specification(tmp_path, instructions, listing, expected):
    np.testing.assert_array_equal(read_with_instructions(tmp_path, instructions, listing), expected)


@pytest.mark.parametrize(
    ("instructions", "error", "message"),
    [
        (
            "l1\n%HEAD% !a!",
            OutputParseError,
            "Line 3 of run.ins, in run.lst: no line after line 1 has 'HEAD'",
        ),
        ("l3 !a!", OutputParseError, "ends after 2 lines"),
        ("l2 !a!", OutputParseError, "line 2 has 'dry' where 'a' should be a number"),
        ("l1 [a]20:30", OutputParseError, "where 'a' should be"),
        ("l1 !a! !b!", OutputParseError, "no number for 'b'"),
        ("l1 !a! !A!", zoapmc.JobError, "'a' twice"),
        ("!a!", zoapmc.JobError, "line 2: should begin"),
        ("l1 %x !a!", zoapmc.JobError, "closing %"),
        ("l1 q", zoapmc.JobError, "'q' is not an instruction"),
    ],
)
def test_instruction_errors_report_their_location(tmp_path, instructions, error, message):
    with pytest.raises(error, match=message):
        read_with_instructions(tmp_path, instructions, "1\ndry\n")


def test_workbook_column_is_read_as_a_flat_list(tmp_path):
    pd.DataFrame({"y": [1.0, 2, 3, 4]}).to_excel(tmp_path / "y.xlsx", index=False)
    keys = make_job(lambda x: x, [], [2, 2]) | {
        "measurement": {"file": tmp_path / "y.xlsx", "noise_std": 0.01}
    }
    np.testing.assert_allclose(zoapmc.run(keys).mean, [[1, 2], [3, 4]], atol=0.01)


@pytest.mark.parametrize("table", ["1,2\n,\n3,4\n", "1,2,\n3,4,\n", "1,2,\n3,4,5\n"])
def test_shape_mismatch_from_blank_rows_or_columns_suggests_skip_blanks(tmp_path, table):
    (tmp_path / "y.csv").write_text(table)
    keys = make_job(lambda x: x, [], [2, 2]) | {
        "measurement": {"file": tmp_path / "y.csv", "noise_std": 0.01}
    }
    with pytest.raises(zoapmc.JobError, match="returns the shape") as caught:
        zoapmc.run(keys)
    assert ("skip_blanks: true" in str(caught.value)) == ("5" not in table)
    if "5" not in table:
        keys["measurement"]["skip_blanks"] = True
        np.testing.assert_allclose(zoapmc.run(keys).mean, [[1, 2], [3, 4]], atol=0.01)
