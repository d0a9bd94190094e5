"""Every part of a PEST data set is used as in PEST++, refused with its line, or listed as unused."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tests.blackbox.pest_cases import (
    FILES,
    VERSION_1,
    VERSION_2,
    add_columns,
    make_job,
    open_pest_problem,
    read_data_set,
    write_data_set,
)
from zoapmc.blackbox.pest_files.instructions import InstructionFile, OutputParseError
from zoapmc.errors import JobError
from zoapmc.jobs.fingerprint import compute_fingerprint
from zoapmc.runs.output_directory import OutputDirectory
from zoapmc.runs.simulation import simulate

STD_BLOCK = "START STANDARD_DEVIATION\nk1 0.5\nk2 0.25\nEND STANDARD_DEVIATION\n"
MATRIX_BLOCK = "START COVARIANCE_MATRIX\nfile Prior.mat\n{}END COVARIANCE_MATRIX\n"
NAME_LIST = "* row and column names\nk1\nk2\n"
THIRD_PARAMETER = "k3 {} relative {} 1 6 cond 1.0 0.0 1\n{}* observation groups"


@pytest.fixture
def read(tmp_path):
    def write_and_read(control=VERSION_1, files=(), **keys):
        return read_data_set(write_data_set(tmp_path, control, files), **keys)

    return write_and_read


def add_parameter(transform, value, tie=""):
    return VERSION_1.replace("* observation groups", THIRD_PARAMETER.format(transform, value, tie))


def run_model(path, values=(2, 0.5)):
    np.save(path.parent / "x.npy", values)
    simulate(make_job(path), path.parent / "x.npy", path.parent / "y.npy", False, "cpu")
    return np.load(path.parent / "y.npy").tolist()


def test_column_names_are_trimmed(read):
    table = "obsnme,obsval, weight ,obgnme, Standard Deviation\nh1,2.5,10,a,2\nh2,1.5,5,a,\nh3,4.5,0,b,\n"
    observation = read(VERSION_2, {"observations.csv": table}).observation
    assert_array_equal(observation.noise_std, [2, 0.2, np.nan])
    assert_array_equal(observation.data, [2.5, 1.5, np.nan])


def test_adjacent_blanks_enclose_an_empty_cell_where_a_row_would_be_short(read):
    table = "name value weight note group\nh1   2.5  10 x a\nh2 1.5 5  a\nh3 4.5 0  b\n"
    control = VERSION_2.replace("observations.csv", "a.dat sep w")
    assert read(control, {"a.dat": table}).observation.labels.groups == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("observations.csv", "weight", "wieght", "line 1: the required column 'weight' is missing"),
        ("observations.csv", ",5,", ",,", "line 3: the required column 'weight' has no value"),
        ("observations.csv", ",5,", ",nan,", "line 3: weight of 'h2' should be a finite number"),
        ("observations.csv", ",5,", ",-5,", "line 3: 'h2' needs a weight of zero or more"),
        ("observations.csv", "1.5", "1,5", "line 3: it has 5 cells, but the header has 4"),
        ("observations.csv", ",", ";", "line 1: the required column 'obsnme' is missing. Is its separator"),
        ("observations.csv", "obgnme", "Weight", "line 1: 'weight' is listed twice"),
        ("observations.csv", "obgnme", "obgnme,standard_deviaton", "line 1: .* mean 'standard_deviation'"),
        ("observations.csv", "h2", "H1", "line 3: 'h1' is listed twice"),
        ("parameters.csv", "scale", "factor", "line 1: the required column 'scale' is missing"),
        ("parameters.csv", "0.5", "1_0", "line 3: parval1 of 'k2' should be a finite number"),
        ("parameters.csv", "8.5", "inf", "line 3: 'k2' needs finite bounds"),
    ],
)
def test_an_invalid_table_is_refused_with_its_line(read, name, old, new, message):
    with pytest.raises(JobError, match=f"{name}, {message}"):
        read(VERSION_2, {name: FILES[name].replace(old, new)})


@pytest.mark.parametrize(
    "control",
    [
        VERSION_1 + "* prior information\n* regularisation\n1e-10 1.05e-10\n{}",
        VERSION_1.replace("* parameter data", "{}* parameter data"),
        VERSION_1.replace("h2 1.5", "{}h2 1.5"),
    ],
)
def test_options_are_read_anywhere(read, control):
    options = "++parcov(prior.unc)\n ++ FORECASTS( H3 ) noptmax(1) # note\n++# parcov(other.unc)\n"
    data_set = read(control.format(options), {"prior.unc": STD_BLOCK})
    assert data_set.std.tolist() == [0.5, 0.25] and data_set.observation.labels.forecasts == ["h3"]


def test_only_a_leading_double_plus_marks_an_option(tmp_path):
    control = VERSION_1.replace("sh model.sh", "sh model.sh\nsh post++.sh").replace("h1 ", "ca++ ")
    files = {"post++.sh": "echo 7 8 9 > model.out\n", "model.ins": FILES["model.ins"].replace("h1", "ca++")}
    assert run_model(write_data_set(tmp_path, control, files)) == [7, 8, 9]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"pcf", b"PCF"),
        (b"pcf", b"\xef\xbb\xbfpcf"),
        (b"relative 2.0", b"relative 2.0D+00"),
        (b"relative 2.0", b"relative 0.2+1"),
        (b"0.0 1\nk2", b"0.0 1 # tied to nothing\nk2"),
        (b"k2", b"untied"),
        (b"0.0 1\nk2", b"0.0 1 # in m\xb2/d\n# it's k2\nk2"),
        (
            b"model.out\n",
            b"model.out\n* prior information\npi1 1.0 * k1\n& - 1.0 * k2 = 0.0\n& 1.0 regul_k\n",
        ),
    ],
)
def test_legal_syntax_is_read(read, old, new):
    data_set = read(VERSION_1.encode().replace(old, new))
    assert (data_set.mean.tolist(), data_set.std.tolist()) == ([2, 0.5], [10, 4])


@pytest.mark.parametrize("names", [("001", "002", "1e3"), ("nan", "na", "true"), ("tête_à", "Å#2", "ÉTÉ")])
def test_names_stay_text(tmp_path, names):
    files = {name: FILES[name] for name in ("observations.csv", "model.ins")}
    for old, new in zip(("h1", "h2", "h3"), names, strict=True):
        files = {name: text.replace(old, new) for name, text in files.items()}
    path = write_data_set(tmp_path, VERSION_2, files)
    assert read_data_set(path).observation.labels.names == [name.lower() for name in names]
    assert run_model(path) == [2.5, 1.5, 4.5]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"pcf", b"ptf ~", "line 1: a PEST control file should begin with 'pcf'"),
        (b"h2 1.5", b"h\xb2 1.5", r"line 14: 'h\\xb2' has a byte that is not UTF-8"),
        (b"h2 1.5", b"h2 1.5.2", "line 14: obsval of 'h2' should be a finite number"),
        (b"h2 1.5 5.0", b"h2 1.5", "line 14: it has 3 fields"),
        (b"k2 none", b"k2 ln", "line 8: 'k2' should be none, log, fixed or tied"),
        (b"k2 none", b"k2 tied", "line 8: 'k2' should be tied to an adjustable parameter"),
        (b"* observation groups", b"k2 k1\n* observation groups", "line 9: it ties 'k2', which"),
        (b"* observation groups", b"* observation data", "line 12: the section .* appears twice"),
        (b"head\nfuture", b"head noise.cov\nfuture", "line 10: 'head' has a covariance matrix file"),
        (b"model.in", b"my model.in", "line 19: it should name a template"),
        (b"model.out\n", b"model.out\n* prior informaton\n", "line 21: .* did you mean 'prior information'"),
    ],
)
def test_an_invalid_control_file_is_refused_with_its_line(read, old, new, message):
    with pytest.raises(JobError, match=f"model.pst, {message}"):
        read(VERSION_1.encode().replace(old, new))


NOISE_OPTIONS = [
    "obscov(noise.cov)",
    "ies_obs_en(noise.csv)",
    "IES_Observation_Ensemble(noise.jcb)",
    "da_obs_en(noise.csv)",
    "ies_weight_en(weights.csv)",
    "ies_phi_factor_file(phi.csv)",
    "opt_std_weights(true)",
]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        *((option, "is not supported. Give the job's 'measurement'") for option in NOISE_OPTIONS),
        ("ies_drop_conflicts(true)", "is not supported"),
        ("da_observation_cycle_table(cycles.csv)", "sequential data assimilation"),
        ("parcv(prior.unc)", "did you mean 'parcov'"),
        ("tie_by_groups(true)", "did you mean 'tie_by_group'"),
        ("tie_by_group(maybe)", "should be true or false"),
        ("par_sigma_range(0)", "should be a positive number"),
        ("parcov()", "has no value"),
        ("parcov(a.unc) parameter_covariance(b.unc)", "has another value on line 21"),
        ("parcov prior.unc", r"should have the form \+\+name\(value\)"),
    ],
)
def test_an_option_that_could_change_the_posterior_is_refused_with_its_line(read, option, message):
    with pytest.raises(JobError, match=f"model.pst, line 21: .*{message}"):
        read(f"{VERSION_1}++{option}\n")


@pytest.mark.parametrize("option", NOISE_OPTIONS)
def test_noise_options_are_unused_if_the_job_gives_the_noise(read, option):
    unused = read(f"{VERSION_1}++{option}\n", noise_std=0.1).control.list_unused()
    assert unused[0] == option.partition("(")[0].lower()


def test_everything_unused_is_listed(tmp_path):
    control = VERSION_2.replace("estimation", "estimation\nnoptmax 3\nsqp_enforce_bounds true\nparcov a.unc")
    files = {
        **add_columns("parameters.csv", "standard_deviation", 1, 1),
        **add_columns("observations.csv", "std_dev,lower_bound,blank", "1,0,", "1,0,", "1,0,"),
        "a.unc": "A title\n" + STD_BLOCK.replace("k2 0.25", "k2 0.25\nk8 1\nk9 1"),
    }
    path = write_data_set(tmp_path, control + "* lsqr\n1\n", files)
    with open_pest_problem(path) as problem:
        assert problem.simulator.backend.notes[1].removeprefix("Not used: ").split("; ") == [
            "noptmax",
            "sqp_enforce_bounds",
            "* lsqr",
            "line 1 of a.unc",
            "'k8' (and 1 more) in a.unc",
            *(
                f"the column {name} of * parameter data"
                for name in ("parchglim", "dercom", "standard_deviation")
            ),
            "the column std_dev of * observation data",
            "the column lower_bound of * observation data.",
        ]
    with open_pest_problem(path, prior={"type": "normal", "mean": 0, "std": 1}) as problem:
        assert "; parcov; " in problem.simulator.backend.notes[1]


@pytest.mark.parametrize(
    "control",
    [VERSION_1 + "++parcov(Prior.unc)", VERSION_2.replace("estimation", "estimation\nPARCOV Prior.unc")],
)
def test_a_diagonal_matrix_is_independent_and_file_names_keep_their_case(read, control):
    files = {"Prior.unc": MATRIX_BLOCK.format(""), "Prior.mat": f"2 2 -1\n0.25\n0.25\n{NAME_LIST}"}
    assert_array_equal(read(control, files).covariance, np.eye(2) / 4)


@pytest.mark.parametrize("unit", [1, 1e-7, 1e-30])
def test_correlations_are_kept_in_any_units(read, unit):
    matrix = f"2 2 1\n{unit} {0.9 * unit}\n{0.9 * unit} {unit}\n{NAME_LIST}"
    covariance = read(VERSION_1 + "++parcov(a.cov)", {"a.cov": matrix}).covariance
    assert_allclose(covariance / unit, [[1, 0.9], [0.9, 1]])


@pytest.mark.parametrize(
    ("blocks", "matrix", "message"),
    [
        (STD_BLOCK.replace("k2", "k1"), "", "a.unc, line 3: 'k1' is listed twice"),
        (STD_BLOCK.replace("0.25", "-1"), "", "a.unc, line 3: .* should not be negative"),
        (STD_BLOCK.replace("0.25", "0"), "", "model.pst, line 8: 'k2' needs a positive variance in a.unc"),
        (STD_BLOCK.replace("k2", "std_multiplier"), "", "a.unc, line 3: std_multiplier should be the first"),
        (STD_BLOCK.partition("END")[0], "", "a.unc, line 1: this block has no END"),
        ("START PEST_CONTROL_FILE\n", "", "a.unc, line 1: a block should be"),
        (
            STD_BLOCK + MATRIX_BLOCK.format(""),
            f"2 2 -1\n1 1\n{NAME_LIST}",
            "a.unc, line 5: 'k1' is listed twice",
        ),
        (MATRIX_BLOCK.format("multiplier 2\n"), "", "a.unc, line 3: 'multiplier' should be one of"),
        (MATRIX_BLOCK.format(""), "2 2 -1\n1 1\n", "a.unc, line 1: Prior.mat has .* 0 parameter names"),
        (MATRIX_BLOCK.format("first_parameter k1\n"), "2 2 -1\n1 1\n", "a.unc, line 1: give both"),
        (MATRIX_BLOCK.format(""), f"2 2 1\n1 0 0\n{NAME_LIST}", "Prior.mat, line 3: .* after 3 values"),
        (MATRIX_BLOCK.format(""), f"2 2 1\n1 0\n0 ***\n{NAME_LIST}", "Prior.mat, line 3: value 2 should be"),
        (MATRIX_BLOCK.format(""), f"2 2 -1\n1 1\n{NAME_LIST}k3\n", "Prior.mat, line 6: the file should end"),
    ],
)
def test_an_invalid_uncertainty_file_is_refused_with_its_line(read, blocks, matrix, message):
    with pytest.raises(JobError, match=message):
        read(VERSION_1 + "++parcov(a.unc)", {"a.unc": blocks, "Prior.mat": matrix})


@pytest.mark.parametrize("header", [(), (-2, -2, 4), (2**30, 2**30, 2**30), (0, -2, -2), (0, 0, 0)])
def test_an_incomplete_binary_matrix_is_refused(read, header):
    with pytest.raises(JobError, match=r"a\.jcb is not a complete PEST binary matrix"):
        read(VERSION_1 + "++parcov(a.jcb)", {"a.jcb": np.array(header, "<i4").tobytes()})


def test_adjacent_fortran_fields_of_a_matrix_are_separated(read):
    files = {"a.cov": f"2 2 1\n 2.0E+00-1.0E+000\n-1.0E+00 3.0E+00\n{NAME_LIST}"}
    assert read(VERSION_1 + "++parcov(a.cov)", files).covariance.tolist() == [[2, -1], [-1, 3]]


def test_a_csv_matrix_with_another_separator_is_refused(read):
    with pytest.raises(JobError, match=r"a\.csv, line 1: it should be a header of comma-separated names"):
        read(VERSION_1 + "++ies_par_en(a.csv)", {"a.csv": "n;k1;k2\n0;1;2\n1;3;4\n"})


def test_fingerprint_includes_the_matrices_of_an_uncertainty_file(tmp_path):
    def compute(variance):
        files = {"a.unc": MATRIX_BLOCK.format(""), "Prior.mat": f"2 2 -1\n1 {variance}\n{NAME_LIST}"}
        return compute_fingerprint(make_job(write_data_set(tmp_path, VERSION_1 + "++parcov(a.unc)", files)))

    assert compute(1) != compute(2)


def test_a_checkpoint_that_lists_fewer_referenced_files_resumes(tmp_path):
    files = {"a.unc": MATRIX_BLOCK.format(""), "Prior.mat": f"2 2 -1\n1 1\n{NAME_LIST}"}
    job = make_job(write_data_set(tmp_path, VERSION_1 + "++parcov(a.unc)", files))
    fingerprint, directory = compute_fingerprint(job), OutputDirectory(tmp_path / "out")
    older = {key: value for key, value in fingerprint.items() if not key.endswith("Prior.mat")}
    with directory.lock():
        directory.save_checkpoint(replace(directory.begin_run(job), job=older))
        assert older != fingerprint == directory.load_checkpoint(job, torch.device("cpu"), True, False).job


def test_mean_column_centers_the_prior_in_physical_units(read):
    table = add_columns("parameters.csv", "mean", "", 4)["parameters.csv"]
    data_set = read(
        VERSION_2, {"parameters.csv": table.replace("none,relative,0.5,-7.5", "log,factor,0.5,0.1")}
    )
    assert_allclose(data_set.mean, [2, np.log10(4)])
    with pytest.raises(JobError, match=r"parameters\.csv, line 3: 'k2' has a mean outside its bounds"):
        read(VERSION_2, add_columns("parameters.csv", "mean", "", 9))


def test_a_standard_deviation_of_zero_falls_back_to_the_weight_or_the_bounds(read):
    files = add_columns("observations.csv", "standard_deviation", 0, 3, 0)
    data_set = read(VERSION_2, files | add_columns("parameters.csv", "standard_deviation", 0, 3))
    assert data_set.observation.noise_std[:2].tolist() == [0.1, 3] and data_set.std.tolist() == [10, 3]


def test_a_transposed_ensemble_is_read(read):
    files = {"a.csv": "name,0,1,base\nK2,0.25,0.75,0.5\nK1,1.5,2.5,2\n"}
    data_set = read(VERSION_1 + "++ies_par_en(a.csv) ies_csv_by_reals(false)", files)
    assert (data_set.mean.tolist(), data_set.std.tolist()) == ([2, 0.5], [0.5, 0.25])


def test_only_the_parameters_of_an_ensemble_need_numbers(read):
    control, table = VERSION_1 + "++ies_par_en(a.csv)", "n,k1,note,k2\n0,1,wet,2\n1,3,,{}\n"
    data_set = read(control, {"a.csv": table.format(4)})
    assert data_set.mean.tolist() == [2, 3] and "'note' in a.csv" in data_set.control.list_unused()
    with pytest.raises(JobError, match=r"a\.csv, line 3: value 3 should be a finite number"):
        read(control, {"a.csv": table.format("")})


def test_an_ensemble_that_changes_a_fixed_parameter_is_refused(read):
    control, table = (
        add_parameter("fixed", 3.1234567) + "++ies_par_en(a.csv)",
        "n,k1,k2,k3\n0,1,2,3.12346\n1,3,4,{}\n",
    )
    assert read(control, {"a.csv": table.format(3.12346)}).mean.tolist() == [2, 3]
    with pytest.raises(JobError, match=r"line 9: 'k3' is fixed, but a\.csv gives it other values"):
        read(control, {"a.csv": table.format(3.2)})


@pytest.mark.parametrize("table", [",k2,k1\nk2,4,1\nk1,1,9\n", "k2,k1\n4,1\n1,9\n"])
def test_a_csv_covariance_in_the_job_is_matched_by_name(tmp_path, table):
    path = write_data_set(tmp_path, files={"a.csv": table})
    job = make_job(path, prior={"type": "gaussian", "covariance": "a.csv"})
    assert read_data_set(path, job.parts["x"].prior).covariance.tolist() == [[9, 1], [1, 4]]


@pytest.mark.parametrize(
    ("control", "names", "values", "expected"),
    [
        (add_parameter("none", 3), ["k1"], [4], [4, 1, 6]),
        (add_parameter("tied", 3, "k3 k1\n"), ["k1", "k2"], [4, 5], [4, 5, 6]),
    ],
)
def test_tie_by_group_keeps_ratios_and_existing_ties(read, control, names, values, expected):
    parameters = read(control + "++tie_by_group(true)").parameters
    assert (
        parameters.names == names and parameters.compute_model_values(np.array(values)).tolist() == expected
    )


def test_parameters_that_start_at_zero_are_tied_with_a_ratio_of_one(read):
    control = VERSION_1.replace("relative 2.0", "relative 0") + "++tie_by_group(1)"
    parameters = read(control.replace("relative 0.5", "relative 0")).parameters
    assert parameters.compute_model_values(np.array([3])).tolist() == [3, 3]
    with pytest.raises(JobError, match="line 8: 'k2' is tied to a parameter that starts at zero"):
        read(control)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("", [-18, 22]),
        ("enforce_tied_bounds(true)", [0.5, 3]),
        ("ies_enforce_bounds(false)", [-np.inf, np.inf]),
    ],
)
def test_bound_options_change_the_truncation_but_not_the_std(read, option, expected):
    data_set = read(add_parameter("tied", 4, "k3 k1\n") + f"++{option}")
    assert data_set.bounds[:, 0].tolist() == expected and data_set.std[0] == 10


def test_forecasts_may_be_listed_in_a_file(read):
    labels = read(
        VERSION_1 + "++predictions(Names.txt)", {"Names.txt": "H3\n# no more\nh1\n"}
    ).observation.labels
    assert labels.forecasts == ["h3", "h1"]


@pytest.mark.parametrize(
    ("group", "cells", "expected"),
    [
        *((group, ",", [-np.inf, 1.5]) for group in ("less_than", "L_head", "lesshead", ">@a")),
        *((group, ",", [1.5, np.inf]) for group in ("greater_than", "g_head", "<@a")),
        ("head", "1,", [1, np.inf]),
        ("head", "nan,2", [-np.inf, 2]),
        ("head", "1,2", [1, 2]),
        ("l_head", "1,2", [-np.inf, 1.5]),
        ("level", ",", [0, 0]),
    ],
)
def test_groups_and_columns_define_inequalities(read, group, cells, expected):
    table = add_columns("observations.csv", "greater_than,less_than", ",", cells, "1,2")["observations.csv"]
    limits = read(VERSION_2, {"observations.csv": table.replace("5,head", f"5,{group}")}).observation.limits
    assert limits.T.tolist() == [[0, 0], expected, [0, 0]]


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("drop_violations", ["False", "True", "True"], "'h2' has drop_violations"),
        ("cycle", [0, 1, -1], "'h2' is in another cycle"),
        ("greater_than,less_than", [",", "2,1", ","], "'h2' has a greater_than above its less_than"),
        ("standard_deviation", [1, "1 m", 1], "standard_deviation of 'h2' should be a finite number"),
    ],
)
def test_a_column_that_could_change_the_posterior_is_refused_with_its_line(read, header, cells, message):
    with pytest.raises(JobError, match=f"observations.csv, line 3: {message}"):
        read(VERSION_2, add_columns("observations.csv", header, *cells))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "  1.25e-05     -300.5\n"),
        ("tpl_force_decimal(true)", "0.00001250 -300.50000\n"),
        ("fill_tpl_zeros(true)", "001.25e-05 -0000300.5\n"),
    ],
)
def test_template_options_set_the_number_format(tmp_path, options, expected):
    files = {"model.tpl": "ptf ~\n~ k1     ~ ~ k2     ~\n"}
    control = VERSION_1.replace("sh model.sh", f"sh model.sh\ncp model.in '{tmp_path}/seen'") + f"++{options}"
    run_model(write_data_set(tmp_path, control, files), [1.25e-5, -300.5])
    assert (tmp_path / "seen").read_text() == expected


def test_additional_delimiters_separate_numbers(tmp_path):
    files = {"model.sh": "echo 'a|1|2;3' > model.out\n", "model.ins": "pif ~\nl1 w !h1! !h2! !h3!\n"}
    assert run_model(write_data_set(tmp_path, VERSION_1 + "++additional_ins_delimiters(|;)", files)) == [
        1,
        2,
        3,
    ]


def read_listing(directory, instructions, listing):
    (directory / "a.ins").write_text(f"pif ~\n{instructions}\n")
    (directory / "a.lst").write_bytes(listing)
    return InstructionFile(directory / "a.ins").read(directory / "a.lst")


@pytest.mark.parametrize(
    ("instructions", "listing"),
    [
        ("l2 !a!", b"progress 10\r20\r30\n7\n"),
        ("l2 !a!", b"1\r\r\n7\r\r\n"),
        ("l1 !dum! !a!", b"\xc3\xa0x 7\n"),
        ("l1 ~HEAD~ !a!", b"title\nFLOW 1\nHEAD 7\n"),
        ("l2 ~HEAD~ !a!", b"title\nFLOW 1\nHEAD 2\nHEAD 7\n"),
        ("l1 w ~HEAD~ !a!", b"HEAD 1\n2 HEAD 7\n"),
    ],
)
def test_listings_are_navigated_as_in_pestpp(tmp_path, instructions, listing):
    assert read_listing(tmp_path, instructions, listing) == [7]


@pytest.mark.parametrize(
    ("instructions", "message"),
    [("l1 ~FLOW~ !a!", "no line after line 0 has 'FLOW'"), ("l1 !a! ~HEAD~", "line 1 lacks 'HEAD'")],
)
def test_a_missing_marker_is_reported(tmp_path, instructions, message):
    with pytest.raises(OutputParseError, match=message):
        read_listing(tmp_path, instructions, b"1\n2 HEAD\n")
