"""Jobs from PEST files, all made from the bundled example."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm, truncnorm

import zoapmc
from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.fingerprint import compute_fingerprint
from zoapmc.jobs.job import load_job
from zoapmc.runs.assembly import open_problem
from zoapmc.runs.preflight import list_job_resources
from zoapmc.runs.simulation import simulate

pyemu = pytest.importorskip("pyemu")
NAMES = ["t1", "t2", "t3", "t4", "recharge"]
TRUTH = np.array([160, 45, 220, 90, 0.62])
"""The example's data were made from these values."""
INITIAL_VALUES = np.array([2, 2, 2, 2, 0.5])
FORECASTS = "++forecasts(head_at_well,flow_with_well)"


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(get_example_directory("pest"), tmp_path / "my model")


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def add_option(model_directory, option):
    replace_in_file(model_directory / "aquifer.pst", FORECASTS, f"{FORECASTS}\n++{option}")


def open_pest_problem(model_directory, *overrides):
    return open_problem(
        load_job(model_directory / "job.yaml", overrides),
        torch.device("cpu"),
        model_directory.parent / "work",
    )


def convert_to_version_2(model_directory, change=lambda pst: None):
    pst = pyemu.Pst(str(model_directory / "aquifer.pst"))
    change(pst)
    pst.write(str(model_directory / "aquifer.pst"), version=2)


def simulate_once(model_directory, *overrides, **parts):
    """Return the output of one run, and the input file that the model received."""
    np.savez(model_directory.parent / "x.npz", **(parts or {"x": TRUTH}))
    command_override = 'simulator.command=[[python3, aquifer.py], [cp, aquifer.in, "{job_dir}/../seen"]]'
    job = load_job(model_directory / "job.yaml", [command_override, *overrides])
    simulate(job, model_directory.parent / "x.npz", model_directory.parent / "y.npy", False, "cpu")
    return np.load(model_directory.parent / "y.npy"), (model_directory.parent / "seen").read_text()


def estimate_prior_moments(problem):
    """Return the prior's sample mean and covariance of the transformed values, before bounds are applied."""
    prior = problem.unknown.parts[0].prior
    draws = prior.decode(prior.draw(20_000, torch.Generator().manual_seed(0))).numpy()
    return draws.mean(0), np.cov(draws.T)


def test_example_is_fitted_and_its_files_are_unchanged(model_directory, monkeypatch):
    monkeypatch.setattr("zoapmc.report.page.write_report", lambda result, directory: [])
    before = {path: path.read_bytes() for path in model_directory.iterdir() if path.is_file()}
    zoapmc.run(model_directory / "job.yaml", model_directory / "out")
    result = zoapmc.read_result(model_directory / "out")
    assert result.chi2 < 1.5 and result.queries <= 400 and not result.failed_queries
    assert (np.abs(result.mean - TRUTH) < 3 * result.std).all() and result.std[0] < 25
    assert result.details["parameter_names"].astype(str).tolist() == NAMES
    assert before == {path: path.read_bytes() for path in model_directory.iterdir() if path.is_file()}


@pytest.mark.parametrize("version", [1, 2])
def test_fixed_tied_and_scaled_parameters_are_written_and_outputs_match_pyemu(model_directory, version):
    replace_in_file(
        model_directory / "aquifer.pst",
        "15     25  rivers   1      0  1\nt5",
        "15     25  rivers   1      0.5  1\nt5",
    )
    if version == 2:
        convert_to_version_2(model_directory)
    output, deck = simulate_once(model_directory)
    values = [float(token) for line in deck.splitlines() for token in line.split()[1:]]
    np.testing.assert_allclose(values, [20, 18.5, 160, 45, 220, 90, 45, 0.00062, -0.4], rtol=1e-12)
    template = (model_directory / "aquifer.in.tpl").read_text().splitlines()[1:]
    assert list(map(len, deck.splitlines())) == list(map(len, template))
    (model_directory / "aquifer.in").write_text(deck)
    pyemu.os_utils.run("python3 aquifer.py", cwd=str(model_directory))
    pyemu_control = pyemu.Pst(str(model_directory / "aquifer.pst"))
    instruction_file = pyemu.pst_utils.InstructionFile(str(model_directory / "aquifer.lst.ins"))
    assert (
        output.tolist()
        == instruction_file.read_output_file(str(model_directory / "aquifer.lst"))
        .obsval[pyemu_control.obs_names]
        .tolist()
    )


def test_outputs_are_in_control_file_order(model_directory):
    before = simulate_once(model_directory)[0]
    replace_in_file(model_directory / "aquifer.lst.ins", "[h200]", "[first]")
    replace_in_file(model_directory / "aquifer.lst.ins", "[h400]", "[H200]")
    replace_in_file(model_directory / "aquifer.lst.ins", "[first]", "[h400]")
    assert simulate_once(model_directory)[0].tolist() == [before[1], before[0], *before[2:]]


def test_a_parameter_has_one_value_in_fields_of_different_widths(model_directory):
    replace_in_file(model_directory / "aquifer.in.tpl", "~ east         ~", "~t1  ~")
    deck = simulate_once(model_directory, x=TRUTH + 1 / 7)[1].split()
    assert deck[2] == deck[4] == "160.14"


def test_weights_groups_and_forecasts_are_read(model_directory):
    add_option(model_directory, "ies_num_reals(50)")
    with open_pest_problem(model_directory) as problem:
        measurement, notes = problem.simulator.measurement, problem.simulator.backend.notes
        outputs, fitted = problem.simulator.evaluate_full_outputs(torch.zeros(1, 5, dtype=torch.float64))
    assert measurement.fitted.likelihood.std.tolist() == [0.05] * 9 + [0.04]
    assert measurement.labels.names[10:] == measurement.labels.forecasts == ["head_at_well", "flow_with_well"]
    assert measurement.labels.groups[8:11] == ["heads", "flows", "forecasts"]
    assert (outputs[0].shape, fitted.shape) == ((1, 12), (1, 10)) and outputs[0].isfinite().all()
    assert notes[1] == (
        "Not used: ies_num_reals; the solver settings in * control data; * parameter groups; "
        "the column parchglim of * parameter data; the column dercom of * parameter data."
    )


@pytest.mark.parametrize("sigma_range", [4, 6])
def test_bounds_set_the_prior_std_and_truncate_the_prior(model_directory, sigma_range):
    if sigma_range != 4:
        add_option(model_directory, f"par_sigma_range({sigma_range})")
    replace_in_file(model_directory / "aquifer.pst", "relative  0.5  0.1", "relative  0.3  0.1")
    quantiles = np.array([1e-9, 0.1, 0.5, 0.99])
    with open_pest_problem(model_directory) as problem:
        values = problem.unknown.to_physical(torch.tensor(norm.ppf(quantiles))[:, None].expand(4, 5))["x"]
    np.testing.assert_allclose(
        values[:, 0], 10 ** truncnorm.ppf(quantiles, -sigma_range / 2, sigma_range / 2, 2, 2 / sigma_range)
    )
    np.testing.assert_allclose(
        values[:, 4], truncnorm.ppf(quantiles, -sigma_range / 4, 3 * sigma_range / 4, 0.3, 0.8 / sigma_range)
    )


def test_standard_deviation_columns_take_precedence(model_directory):
    def change(pst):
        pst.parameter_data.loc["t1", "standard_deviation"] = 0.1
        pst.observation_data.loc["flow", "standard_deviation"] = 0.5

    convert_to_version_2(model_directory, change)
    with open_pest_problem(model_directory) as problem:
        assert problem.simulator.measurement.fitted.likelihood.std[-2:].tolist() == [0.05, 0.5]
        np.testing.assert_allclose(estimate_prior_moments(problem)[1].diagonal()[:2], [0.01, 0.25], rtol=0.05)


def test_uncertainty_file_sets_the_prior_std(model_directory):
    block = "".join(f"{name.upper()} {0.1 * (index + 1)}\n" for index, name in reversed([*enumerate(NAMES)]))
    (model_directory / "prior.unc").write_text(f"START STANDARD_DEVIATION\n{block}END STANDARD_DEVIATION\n")
    add_option(model_directory, "parcov(prior.unc)")
    with open_pest_problem(model_directory) as problem:
        np.testing.assert_allclose(
            estimate_prior_moments(problem)[1].diagonal() ** 0.5, np.arange(1, 6) / 10, rtol=0.03
        )


COVARIANCE = 0.002 * (np.eye(5) + np.outer([1, 2, 3, -1, 1], [1, 2, 3, -1, 1]))
PERMUTATION = [3, 0, 4, 2, 1]


@pytest.mark.parametrize("is_set_in_job", [False, True])
@pytest.mark.parametrize("name", ["prior.cov", "prior.jcb"])
def test_a_covariance_is_matched_by_name(model_directory, name, is_set_in_job):
    matrix = pyemu.Cov(
        COVARIANCE[np.ix_(PERMUTATION, PERMUTATION)], names=[NAMES[index] for index in PERMUTATION]
    )
    (matrix.to_ascii if name.endswith("cov") else matrix.to_coo)(str(model_directory / name))
    add_option(model_directory, f"parcov({'absent.cov' if is_set_in_job else name})")
    with open_pest_problem(
        model_directory, *[f"prior={{type: gaussian, covariance: {name}}}"] * is_set_in_job
    ) as problem:
        mean, covariance = estimate_prior_moments(problem)
        extreme = problem.unknown.to_physical(torch.full((1, 5), 1e3, dtype=torch.float64))["x"]
    np.testing.assert_allclose(mean, INITIAL_VALUES, atol=0.005)
    np.testing.assert_allclose(covariance, COVARIANCE, atol=0.0006)
    assert extreme.tolist() == [[1000] * 4 + [0.9]]


@pytest.mark.parametrize("is_set_in_job", [False, True])
@pytest.mark.parametrize("name", ["prior.csv", "prior.jcb"])
def test_ensemble_file_contains_physical_values(model_directory, name, is_set_in_job):
    members = np.random.default_rng(0).multivariate_normal(INITIAL_VALUES + 0.1, COVARIANCE, 30)
    pst = pyemu.Pst(str(model_directory / "aquifer.pst"))
    table = pd.DataFrame(np.c_[10 ** members[:, :4], members[:, 4]], columns=NAMES).iloc[:, PERMUTATION]
    ensemble = pyemu.ParameterEnsemble(pst, table.assign(west=20.0))
    (ensemble.to_csv if name.endswith("csv") else ensemble.to_binary)(str(model_directory / name))
    add_option(model_directory, f"ies_par_en({'absent.jcb' if is_set_in_job else name})")
    with open_pest_problem(
        model_directory, *[f"prior={{type: ensemble, file: {name}}}"] * is_set_in_job
    ) as problem:
        mean, covariance = estimate_prior_moments(problem)
    np.testing.assert_allclose(mean, members.mean(0), atol=0.005)
    np.testing.assert_allclose(covariance, np.cov(members.T), atol=0.0006)


def test_npy_ensemble_contains_transformed_values(model_directory):
    members = np.random.default_rng(0).multivariate_normal(INITIAL_VALUES, COVARIANCE, 30)
    np.save(model_directory / "logs.npy", members)
    np.save(model_directory / "values.npy", np.c_[10 ** members[:, :4], members[:, 4]])
    with open_pest_problem(model_directory, "prior={type: ensemble, file: logs.npy}") as problem:
        np.testing.assert_allclose(estimate_prior_moments(problem)[0], members.mean(0), atol=0.005)
    with (
        pytest.raises(zoapmc.JobError, match="logarithms"),
        open_pest_problem(model_directory, "prior={type: ensemble, file: values.npy}"),
    ):
        pass


def test_parameter_missing_from_the_prior_is_reported(model_directory):
    pyemu.Cov(COVARIANCE[:4, :4], names=NAMES[:4]).to_ascii(str(model_directory / "prior.cov"))
    add_option(model_directory, "parcov(prior.cov)")
    with (
        pytest.raises(zoapmc.JobError, match="'recharge' is adjustable, but is not in prior"),
        open_pest_problem(model_directory),
    ):
        pass


def test_job_sections_override_the_pest_files(model_directory):
    add_option(model_directory, "ies_par_en(absent.jcb)")
    np.save(model_directory / "y.npy", np.arange(12.0))
    overrides = ["prior={type: uniform, low: 0.2, high: 3}", "measurement={file: y.npy, noise_std: 2}"]
    with open_pest_problem(model_directory, *overrides, "unknown.bounds=[0.5, 50]") as problem:
        likelihood = problem.likelihood
        assert (likelihood.data.tolist(), set(likelihood.std.tolist())) == (list(range(10)), {2})
        values = problem.unknown.to_physical(torch.zeros(1, 5, dtype=torch.float64))["x"]
        np.testing.assert_allclose(values[0], [10**1.6] * 4 + [1.6])
        assert problem.unknown.bounds[1].isfinite().tolist() == [True] * 4 + [False]


def test_parts_may_be_named_after_groups_and_parameters(model_directory):
    parts = "unknown.parts={recharge: {}, aquifer: {shape: [2, 2]}}"
    by_parts = simulate_once(model_directory, parts, recharge=TRUTH[4], aquifer=TRUTH[:4].reshape(2, 2))
    assert by_parts[1] == simulate_once(model_directory)[1]
    with pytest.raises(zoapmc.JobError, match="'recharge' is adjustable, but is in none"):
        simulate_once(model_directory, "unknown.parts={aquifer: {shape: [4]}}", aquifer=TRUTH[:4])


EQUATION = "* prior information\npi1 1.0 * log(t1) = 2.0 1.0 {}\n++"


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("pst", "++", EQUATION.format("heads"), "'pi1' is prior information"),
        ("pst", "++", "++obscov(noise.cov)\n++", "'obscov' is not supported"),
        ("pst", "++", "++parcov(absent.cov)\n++", "absent.cov, which does not exist"),
        ("pst", "t5 t4", "t5 west", "'t5' should be tied to an adjustable"),
        ("pst", "t1        log    factor    100  10 ", "t1 log factor 100 0 ", "'t1' is log"),
        ("pst", "(head_at_well", "(head_at_wel", "'head_at_wel' is named as a forecast"),
        ("pst", "tpl aquifer.in", "tpl ../aquifer.in", "inside the query's working directory"),
        ("pst", "* parameter data", "", "'. parameter data' is missing"),
        ("in.tpl", "~ t2 ", "~ t1 ", "'t2' is adjustable, but is in no template"),
        ("in.tpl", "~ t2 ", "~ t9 ", "names 't9', which is not a parameter"),
        ("in.tpl", "~ west", "  west", "line 2: a parameter lacks"),
        ("lst.ins", "!flow!", "!dum!", "'flow' is an observation that no instruction file reads"),
        ("lst.ins", "!dum!", "!where!", "'where' is in an instruction file"),
    ],
)
def test_invalid_or_unsupported_input_is_reported(model_directory, name, old, new, message):
    replace_in_file(model_directory / f"aquifer.{name}", old, new)
    with pytest.raises(zoapmc.JobError, match=message), open_pest_problem(model_directory):
        pass


def test_a_command_for_only_some_parameters_is_refused(model_directory):
    replace_in_file(model_directory / "aquifer.pst", "0.001  0  1", "0.001  0  2")
    replace_in_file(
        model_directory / "aquifer.pst", "python3 aquifer.py", "python3 aquifer.py\npython3 other.py"
    )
    with (
        pytest.raises(zoapmc.JobError, match="line 21: 'recharge' has a model command of its own"),
        open_pest_problem(model_directory),
    ):
        pass


def test_regularization_is_ignored_and_reported(model_directory):
    replace_in_file(model_directory / "aquifer.pst", "++", EQUATION.format("regul_t"))
    with open_pest_problem(model_directory) as problem:
        assert "regularisation equations" in problem.simulator.backend.notes[1]


def test_fingerprint_includes_files_named_by_the_control_file(model_directory):
    convert_to_version_2(model_directory)
    job = load_job(model_directory / "job.yaml")
    assert ("would run", "python3 aquifer.py") in list_job_resources(job)
    before = compute_fingerprint(job)
    (model_directory / "nohup.out").write_text("a log")
    assert (
        compute_fingerprint(
            load_job(shutil.copytree(model_directory, model_directory.parent / "moved") / "job.yaml")
        )
        == before
    )
    for name in ("aquifer.obs_data.csv", "aquifer.in.tpl"):
        (model_directory / name).write_text((model_directory / name).read_text() + "\n")
        assert before != (before := compute_fingerprint(job))
