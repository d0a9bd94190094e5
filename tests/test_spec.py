"""Hints for misspelled names, and numbers that are written as text."""

import pytest

from zoapmc.errors import JobError
from zoapmc.jobs.job import parse_job
from zoapmc.spec import format_suggestion

NAMES = ["normal", "uniform", "mean", "noise_std", "max_time", "kx", "well1", "log"]


@pytest.mark.parametrize(
    ("word", "name"),
    [("Normal", "normal"), ("nromal", "normal"), ("unifom", "uniform"), ("noise-str", "noise_std")],
)
def test_a_misspelling_gets_a_hint(word, name):
    assert format_suggestion(word, NAMES) == f"did you mean '{name}'?"


@pytest.mark.parametrize(
    "word", ["lognormal", "loguniform", "median", "noise_var", "min_time", "ky", "well2", "log2"]
)
def test_a_similar_name_with_another_meaning_gets_the_list(word):
    assert format_suggestion(word, NAMES).startswith("choose from kx, log, ")


def test_a_quoted_number_is_a_number_and_a_malformed_one_is_named(tmp_path):
    def build_prior(std):
        return parse_job({"prior": {"type": "normal", "std": std}}, tmp_path).prior.build((1,), None, "cpu")

    assert build_prior("1.5").scale.tolist() == [1.5]
    for text in ("1,5", "1.5 m", "1d-3"):
        with pytest.raises(JobError, match="If a number is meant"):
            build_prior(text)
