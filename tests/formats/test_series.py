"""Columns of times: numbers, and dates in ISO 8601, compact and stated formats."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.formats.series import read_series

JANUARY_31 = (datetime(2020, 1, 31) - datetime(1970, 1, 1)).days


def read_times(directory, times, separator=",", **keys):
    rows = [("t", "q"), *zip(times, ["1.5", "NaN"], strict=True)]
    (directory / "y.csv").write_text("".join(separator.join(row) + "\n" for row in rows))
    series = read_series(ArrayFile(file=directory / "y.csv", columns="q", **keys), "t")
    assert_array_equal(series.values, [[1.5], [np.nan]])
    return series


@pytest.mark.parametrize(
    ("times", "keys", "days"),
    [
        (["2020-01-31", "2020-02-01"], {}, [0, 1]),
        (["2020-01-31", "2020-02-01"], {"separator": " "}, [0, 1]),
        (["2020/01/31", "NA"], {}, [0, np.nan]),
        (["2020-01-31T06:00", "2020-03-01 12:00:00"], {}, [0.25, 30.5]),
        (["2020-01-31T00:00Z", "2020-01-31T00:00-06:00"], {}, [0, 0.25]),
        (["20200131", "20200201"], {}, [0, 1]),
        (["2020013118", "2020020100"], {}, [0.75, 1]),
        (["201912", "202002"], {}, [-61, 1]),
        (["2019365", "2020031"], {}, [-31, 0]),
        (["31.01.2020", "1.2.2020"], {"time_format": "%d.%m.%Y"}, [0, 1]),
        (["013120", "020120"], {"time_format": "%m%d%y"}, [0, 1]),
        (["31 Jan 2020", "01 Feb 2020"], {"time_format": "%d %b %Y", "separator": ";"}, [0, 1]),
    ],
)
def test_dates_are_days(tmp_path, times, keys, days):
    assert_array_equal(read_times(tmp_path, times, **keys).times - JANUARY_31, days)


@pytest.mark.parametrize(
    ("times", "keys"),
    [
        (["2019", "2020"], {}),
        (["20200131", "20200132"], {}),
        (["20200131", "20200201"], {"time_format": "number"}),
    ],
)
def test_other_times_stay_numbers(tmp_path, times, keys):
    series = read_times(tmp_path, times, **keys)
    assert (series.time_kind, series.times.tolist()) == ("numbers", list(map(float, times)))


@pytest.mark.parametrize(
    ("times", "keys", "message"),
    [
        (["01/02/2020", "02/02/2020"], {}, "'01/02/2020' is not an ISO 8601 date.*'time_format'"),
        (["2020-01-31", "5"], {}, "'5' is not an ISO 8601 date"),
        (["31.01.2020", "31.02.2020"], {"time_format": "%d.%m.%Y"}, "'31.02.2020' does not match"),
        (["2020-01-31T00:00+02:00", "2020-02-01"], {}, "only some .* have a time zone"),
        (["1", "late"], {}, "line 3: 'late' is not a number"),
    ],
)
def test_ambiguous_times_are_rejected(tmp_path, times, keys, message):
    with pytest.raises(JobError, match=message):
        read_times(tmp_path, times, **keys)


def test_date_cells_of_a_workbook(tmp_path):
    frame = pd.DataFrame({"t": [datetime(2020, 1, 31), datetime(2020, 2, 1, 12)], "q": [1, 2]})
    frame.to_excel(tmp_path / "y.xlsx", index=False)
    series = read_series(ArrayFile(file=tmp_path / "y.xlsx", columns="q"), "t")
    assert_array_equal(series.times - JANUARY_31, [0, 1.5])
