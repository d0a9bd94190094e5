from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits

from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc_simulators.blackhole import table as tables
from zoapmc_simulators.blackhole.averaging import average_visibilities
from zoapmc_simulators.blackhole.reading import read_visibilities
from zoapmc_simulators.blackhole.visibilities import Visibilities

FREQUENCY = 2.3e11
MIDNIGHT = 2457854.5


def read_table(*paths):
    return read_visibilities([ArrayFile(file=path) for path in paths])[0]


def assert_tables_equal(actual, expected, tolerance=1e-5):
    assert (actual.stations == expected.stations).all()
    np.testing.assert_allclose(actual.time, expected.time, atol=0.01)
    for column in ("uv", "value", "sigma"):
        np.testing.assert_allclose(getattr(actual, column), getattr(expected, column), rtol=tolerance)


def write_uvfits(path, table, edit=None, spacing=1, scaled=False, bands=1, setups=None):
    """Write RR and LL in single precision. `edit(data, parameters)` may modify them first."""
    names, pairs = np.unique(table.stations, return_inverse=True)
    numbers = 1 + spacing * np.arange(len(names))[::-1]
    data = np.zeros((len(table), 1, 1, bands, 1, 2, 3), "f4")
    data[:] = np.column_stack([table.value.real, table.value.imag, table.sigma**-2 / 2]).reshape(
        -1, *[1] * 5, 3
    )
    u, v = table.uv.T / (1 if scaled else FREQUENCY)
    day = np.full(len(u), 0 if scaled else MIDNIGHT)
    parameters = np.array([u, v, numbers[pairs] @ [256, 1] + 0.01, day, table.time / 86400], "f4")
    if edit:
        edit(data[:, 0, 0, 0, 0], parameters)
    parnames = ["UU---SIN", "VV---SIN", "BASELINE", "DATE", "DATE"]
    if setups is not None:
        parnames, parameters = [*parnames, "FREQSEL"], np.vstack([parameters, setups])
    groups = fits.GroupsHDU(fits.GroupData(data, parnames=parnames, pardata=list(parameters), bitpix=-32))
    axes = {"COMPLEX": 1, "STOKES": -1, "FREQ": FREQUENCY, "IF": 1, "RA": 187.7, "DEC": 12.4}
    for n, (name, value) in enumerate(axes.items(), 2):
        groups.header.update({f"CTYPE{n}": name, f"CRVAL{n}": value, f"CDELT{n}": np.sign(value)})
    columns = fits.Column("ANNAME", "8A", array=names), fits.Column("NOSTA", "J", array=numbers)
    offsets = (
        fits.Column("FRQSEL", "J", array=[1, 2]),
        fits.Column("IF FREQ", f"{bands}D", array=2e9 * np.arange(bands) + [[0], [FREQUENCY]]),
    )
    extras = [
        fits.BinTableHDU.from_columns(c, name=n) for c, n in ((columns, "AIPS AN"), (offsets, "AIPS FQ"))
    ]
    groups.header.update(SPARE1=0, SPARE2=0, SPARE3=0)
    fits.HDUList([groups, *extras]).writeto(path)
    if scaled:  # Written into the bytes, so that the reader is not tested against its own library's scaling.
        content = path.read_bytes()
        for n, card in enumerate(
            [("PSCAL1", 1 / FREQUENCY), ("PSCAL2", 1 / FREQUENCY), ("PZERO4", MIDNIGHT)], 1
        ):
            content = content.replace(*(fits.Card(*c).image.encode() for c in ((f"SPARE{n}", 0), card)))
        path.write_bytes(content)
    return path


@pytest.fixture(scope="module")
def clean_table(example_file):
    return read_table(example_file)


@pytest.mark.parametrize("options", [{}, {"scaled": True}, {"spacing": 3}])
def test_scaled_baselines_split_dates_and_gaps_in_station_numbers(tmp_path, clean_table, options):
    assert_tables_equal(read_table(write_uvfits(tmp_path / "a.uvfits", clean_table, **options)), clean_table)


@pytest.mark.parametrize("weight", [0, -3, np.nan, np.inf])
def test_values_in_flagged_rows_are_ignored(tmp_path, clean_table, weight):
    def corrupt(data, parameters):
        data[::7] = [1e30, np.nan, weight]
        data[::14, :, 1] = 5
        parameters[:, ::7] = np.nan
        parameters[:, ::14] = -1e9

    assert_tables_equal(
        read_table(write_uvfits(tmp_path / "a.uvfits", clean_table, corrupt)),
        clean_table[np.arange(len(clean_table)) % 7 > 0],
    )


def test_reversed_baselines_and_a_missing_feed_give_the_same_closures(tmp_path, clean_table, build_telescope):
    def corrupt(data, parameters):
        data[::2, :, 1] *= -1
        parameters[:2, ::2] *= -1
        parameters[2, ::2] = np.array(np.divmod(parameters[2, ::2].astype(int), 256)).T @ [1, 256] + 0.01
        data[::3, 0] = [9, 9, 0]
        data[::3, 1, 2] *= 2

    corrupted = write_uvfits(
        tmp_path / "a.uvfits", clean_table[np.random.default_rng(0).permutation(len(clean_table))], corrupt
    )
    actual, expected = (
        build_telescope(*files, closures=True).observation.data for files in ([corrupted], [])
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["SOURCE.UVP", "3c273.1"])
def test_uvfits_is_detected_by_content(tmp_path, clean_table, name):
    assert_tables_equal(read_table(write_uvfits(tmp_path / name, clean_table)), clean_table)


def test_bytes_after_a_station_name_are_ignored(tmp_path, clean_table):
    path = write_uvfits(tmp_path / "a.uvfits", clean_table)
    content = path.read_bytes()
    corrupted = content.replace(b"ALMA\0\0\0\0", b"ALMA\0\xfe7\x80").replace(b"PV\0\0\0", b"PV  \xa7")
    assert corrupted != content
    path.write_bytes(corrupted)
    assert_tables_equal(read_table(path), clean_table)


def test_subarrays_and_frequency_setups_are_never_mixed(tmp_path, clean_table):
    def second_subarray(data, parameters):
        parameters[2, ::2] += 0.01

    with pytest.raises(JobError, match="several subarrays"):
        read_table(write_uvfits(tmp_path / "a.uvfits", clean_table, second_subarray))
    with pytest.raises(JobError, match="several frequency setups"):
        read_table(
            write_uvfits(tmp_path / "b.uvfits", clean_table, setups=1 + np.arange(len(clean_table)) % 2)
        )
    second = read_table(write_uvfits(tmp_path / "c.uvfits", clean_table, setups=np.full(len(clean_table), 2)))
    assert_tables_equal(second, replace(clean_table, uv=2 * clean_table.uv))


def test_a_table_in_another_encoding(tmp_path, example_file, clean_table):
    (tmp_path / "a.csv").write_text(example_file.read_text(), encoding="utf-16")
    with pytest.raises(JobError, match="'encoding'"):
        read_table(tmp_path / "a.csv")
    assert_tables_equal(
        read_visibilities([ArrayFile(file=tmp_path / "a.csv", encoding="utf-16")])[0], clean_table
    )


def test_each_if_and_each_file_is_a_band(tmp_path, clean_table, example_file, build_telescope):
    table = read_table(write_uvfits(tmp_path / "a.uvfits", clean_table, bands=2))
    np.testing.assert_allclose(table[table.band == 1].uv, clean_table.uv * 232 / 230, rtol=1e-6)
    tables.write_table(tmp_path / "b.txt", replace(clean_table, value=2 * clean_table.value))
    assert len(build_telescope(example_file, tmp_path / "b.txt").closures.triangles) == 2 * len(
        build_telescope().closures.triangles
    )
    with pytest.raises(JobError, match="counted twice"):
        read_table(example_file, example_file)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,,,,,\r\n",
        lambda text: '"#SRC:M87,DATE(MJD):57854",,,,,,,\n\n' + text.replace(",", ", "),
        lambda text: "sep=,\nM87, April 2017\n" + "alma".join(text.rsplit("ALMA", 1)),
        lambda text: text.replace(",", ";").lstrip("#"),
        lambda text: text.replace(",", "\t").partition("\n")[2],
        lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.lstrip("#").split()),
        lambda text: text + "1.0,ALMA,PV,1e9,1e9,,,\n1.0,ALMA,LMT,1e9,1e9,5,0,-1\n1.0,PV,PV,0,0,9,0,1\n",
    ],
)
def test_csv_dialects_are_read(tmp_path, example_file, clean_table, resave):
    (tmp_path / "a.csv").write_bytes(resave(example_file.read_text()).encode())
    assert_tables_equal(read_table(tmp_path / "a.csv"), clean_table)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "1,A,B,1,2,3\n", "line 1 should have the columns"),
        ("a.csv", "\n1,A,B,1,2,three,4,5\n", "line 2: 'three' is not a number"),
        ("a.txt", "# nothing\n", "no visibility"),
        ("a.uvfits", "not FITS", "Cannot read .*a.uvfits"),
        ("a.npy", "", "reads .uvfits files"),
    ],
)
def test_invalid_files_raise_job_error(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(JobError, match=message):
        read_table(tmp_path / name)


def test_the_three_formats_of_one_release_agree(data_directory):
    stem = data_directory / "eht" / "SR1_M87_2017_101_lo_hops_netcal_StokesI"
    for suffix in (".csv", ".txt"):
        assert_tables_equal(
            read_table(stem.with_suffix(suffix)), read_table(stem.with_suffix(".uvfits")), 2e-5
        )


@pytest.mark.parametrize("drift", [0, 0.5, 10])
def test_a_scan_averages_to_the_same_closures_however_its_phases_drift(
    tmp_path, clean_table, build_telescope, drift
):
    rng = np.random.default_rng(0)
    count, pairs = clean_table.index_stations()
    snapshots = []
    for step in range(16):
        phase = rng.normal(0, drift, count)[pairs] @ [1, -1]
        snapshot = replace(
            clean_table, time=clean_table.time + 10 * step, value=clean_table.value * np.exp(1j * phase)
        )
        snapshots.append(replace(snapshot, sigma=4 * clean_table.sigma))
    tables.write_table(tmp_path / "a.csv", Visibilities.join(snapshots))
    actual, expected = (build_telescope(*files, closures=True) for files in ([tmp_path / "a.csv"], []))
    np.testing.assert_allclose(actual.fitted.sigma, expected.fitted.sigma, rtol=0.01)
    np.testing.assert_allclose(np.abs(actual.fitted.value), np.abs(expected.fitted.value), rtol=0.01)
    assert len(average_visibilities(actual.raw, 40)) == 4 * len(clean_table)
    assert len(average_visibilities(actual.raw, 0)) == 16 * len(clean_table)


def test_a_long_continuous_track_is_split_into_scans(clean_table):
    one = clean_table[np.zeros(360, int)]
    assert len(average_visibilities(replace(one, time=10.0 * np.arange(360)), None)) == 5
