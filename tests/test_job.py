import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoapmc import JobError
from zoapmc.formats.yamlfile import parse_yaml
from zoapmc.jobs.examples import list_examples
from zoapmc.jobs.job import load_job

JOB = """\
unknown:
  shape: [4]
simulator: {type: python, function: model.py:forward}
measurement:
  file: y.npy
  noise_std: 1e-3
prior: {type: normal, mean: 0, std: 1.0e4}
"""


def write_and_load_job(directory, text=JOB, *overrides, encoding="utf-8"):
    (directory / "job.yaml").write_bytes(text.encode(encoding))
    return load_job(directory / "job.yaml", overrides)


def test_exponents_are_numbers_and_paths_are_relative_to_the_job(tmp_path):
    job = write_and_load_job(tmp_path, JOB, "sampler.max_queries=5e3")
    assert (job.measurement.noise_std, job.prior.std, job.sampler.max_queries) == (1e-3, 1e4, 5000)
    assert job.measurement.file[0].file == tmp_path / "y.npy"


def test_a_noise_in_quotes_is_a_number(tmp_path):
    assert write_and_load_job(tmp_path, JOB.replace("1e-3", '"0.1"')).measurement.noise_std == 0.1


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_floats_round_trip_through_yaml(value):
    assert parse_yaml(f"{value!r}", "text") == value == parse_yaml(f"{value:.17E}", "text")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(JOB.replace("\n", "\r\n"), "utf-8-sig"), (JOB, "utf-16"), (JOB.replace("  ", "\xa0\xa0"), "utf-8")],
)
def test_encodings_and_line_endings_do_not_change_the_job(tmp_path, text, encoding):
    assert write_and_load_job(tmp_path, text, encoding=encoding) == write_and_load_job(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("measurement.noise_sdt=1", "unknown key 'noise_sdt'; did you mean 'noise_std'"),
        ("simulator.bached=true", "simulator: unknown key 'bached'; did you mean 'batched'"),
        ("prior.type=gausian-field", "did you mean 'gaussian-field'"),
        ("measurement.noise_std=0", "measurement.noise_std: .*greater than 0"),
        ("measurement.noise_std=-1", "measurement.noise_std: .*greater than 0"),
        ("measurement.noise_std=.nan", "measurement.noise_std: .*finite"),
        ("unknown.bounds=[1, 0]", "unknown.bounds: .*low below high"),
        ("unknown.shape=[100000, 100000]", "more than the limit"),
        ("sampler.samples=0", "sampler.samples"),
        ("unknown.shape.x=1", "'shape' is not a section"),
        ("seed", "key=value"),
    ],
)
def test_an_invalid_key_is_named_in_the_error(tmp_path, change, message):
    with pytest.raises(JobError, match=message):
        write_and_load_job(tmp_path, JOB, change)


ALIAS_EXPANSION = "a0: &a0 [0, 0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "prior: {}\n", "line 8: duplicate key 'prior'"),
        ("seed: " + "[" * 5000, "nested more than"),
        (ALIAS_EXPANSION, "more than 1,000,000 values"),
        ("a: &a [*a]", "refers to itself"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "should hold keys"),
    ],
    ids=range(6),
)
def test_invalid_yaml_is_rejected(tmp_path, text, message):
    with pytest.raises(JobError, match=message):
        write_and_load_job(tmp_path, text)


@pytest.mark.parametrize("name", list_examples())
def test_every_example_is_valid(name):
    job = load_job(f"example:{name}")
    assert job.simulator or job.target or job.prior
