"""PEST++ options: `++name(value)` lines, and the lines of `* control data keyword`."""

import math
import re
from typing import NamedTuple

from zoapmc.blackbox.pest_files.lines import Line, parse_number, reject_misspelling

SYNONYMS = {
    "additional_ins_delimiters": (),
    "da_observation_cycle_table": (),
    "da_parameter_cycle_table": (),
    "da_weight_cycle_table": (),
    "enforce_tied_bounds": (),
    "fill_tpl_zeros": (),
    "forecasts": ("predictions",),
    "ies_csv_by_reals": (),
    "ies_drop_conflicts": (),
    "ies_enforce_bounds": (),
    "ies_obs_en": ("ies_observation_ensemble", "ies_obs_csv", "ies_observation_csv"),
    "ies_par_en": ("ies_parameter_ensemble", "ies_par_csv", "ies_parameter_csv"),
    "ies_phi_factor_file": (),
    "ies_weights_en": ("ies_weights_ensemble", "ies_weight_en", "ies_weight_ensemble"),
    "obscov": ("obscov_filename", "observation_covariance"),
    "opt_std_weights": (),
    "par_sigma_range": (),
    "parcov": ("parcov_filename", "parameter_covariance"),
    "pestmode": (),
    "tie_by_group": (),
    "tpl_force_decimal": (),
}
"""The options that define the problem, each with its other names. The rest tune PEST++'s algorithms."""
_CANONICAL_NAMES = {
    spelling: name
    for name, synonyms in SYNONYMS.items()
    for synonym in (name, *synonyms)
    for spelling in (synonym, re.sub("^ies_", "da_", synonym))
}
_OPTION = re.compile(r"[\s+,]*+(?:(\w++)\s*+\(([^)]*+)\)|#.*|$)")


class Option(NamedTuple):
    line: Line
    name: str
    value: str

    def reject(self, reason: str) -> None:
        raise self.line.make_error(f"'{self.name}' {reason}")


class Options:
    """The options of a control file. Names are in lower case, and values keep their case."""

    def __init__(self) -> None:
        self._options: list[Option] = []
        self._used_names: set[str] = set()

    def add(self, line: Line, name: str, value: str) -> None:
        reject_misspelling(line, name.lower(), _CANONICAL_NAMES)
        self._options.append(Option(line, name.lower(), re.sub("[\"']", "", value).strip()))

    def parse_plus_line(self, line: Line) -> None:
        """Add the options of a `line` such as `++parcov(prior.unc) ies_num_reals(50)`."""
        position = 0
        while position < len(line.text):
            if not (match := _OPTION.match(line.text, position)):
                raise line.make_error(f"'{line.text[position:][:60]}' should have the form ++name(value)")
            if match[1]:
                self.add(line, match[1], match[2])
            position = match.end()

    def parse_keyword_line(self, line: Line) -> None:
        """Add the option of a `line` such as `parcov prior.unc`."""
        if len(fields := line.text.split(maxsplit=1)) < 2:
            raise line.make_error(f"'{line.text[:60]}' should be a keyword, a space and a value")
        self.add(line, *fields)

    def get_option(self, name: str) -> Option | None:
        """Return the option `name` of `SYNONYMS`, under any of its names, and record it as used."""
        assert name in SYNONYMS
        self._used_names.add(name)
        matches = [option for option in self._options if _CANONICAL_NAMES.get(option.name) == name]
        for option in matches:
            if not option.line.check_encoding(option.value):
                option.reject("has no value")
            if option.value != matches[0].value:
                option.reject(f"has another value on line {matches[0].line.number}")
        return next(iter(matches), None)

    def get_number(self, name: str, default: float) -> float:
        """Return the positive value of the option `name`."""
        if not (option := self.get_option(name)):
            return default
        if not 0 < (value := parse_number(option.value)) < math.inf:
            option.reject(f"should be a positive number, not '{option.value}'")
        return value

    def get_flag(self, name: str, default: bool = False) -> bool:
        if not (option := self.get_option(name)):
            return default
        if not re.fullmatch(r"true|false|[-+]?\d+", value := option.value.lower()):
            option.reject(f"should be true or false, not '{option.value}'")
        return value != "false" and parse_number(value) != 0

    def reject_option(self, name: str, reason: str) -> None:
        """Raise `JobError` with `reason` if the option `name` is present."""
        if option := self.get_option(name):
            option.reject(reason)

    def list_unused(self) -> list[str]:
        names = {option.name for option in self._options}
        return sorted(name for name in names if _CANONICAL_NAMES.get(name) not in self._used_names)
