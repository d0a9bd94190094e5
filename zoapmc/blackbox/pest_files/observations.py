"""The data, noise, inequalities and labels that a control file's observations define."""

import numpy as np

from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.lines import (
    abbreviate_names,
    normalize_path,
    parse_number,
    read_names,
    split_names,
)
from zoapmc.blackbox.pest_files.tables import Table
from zoapmc.errors import JobError
from zoapmc.problem.labels import Labels
from zoapmc.problem.measurement import MeasurementSpec, Observation

LESS_THAN_PREFIXES = ("l_", "less", ">@")
GREATER_THAN_PREFIXES = ("g_", "greater", "<@")
NOISE_OPTIONS = ("obscov", "ies_obs_en", "ies_weights_en", "ies_phi_factor_file")
CYCLE_OPTIONS = ("da_parameter_cycle_table", "da_observation_cycle_table", "da_weight_cycle_table")
_NOISE_ADVICE = "is not supported. Give the job's 'measurement' a noise_std or a covariance."


def build_observation(control: PestControlFile, section: MeasurementSpec) -> Observation:
    """Return the data and noise from `control` and `section`. Zero-weight entries are kept as unobserved."""
    table = control.observations
    weights = table.get_numbers("weight")
    table.reject_rows(weights < 0, "needs a weight of zero or more")
    weighted = table.select(is_weighted := weights > 0)
    _reject_other_objectives(control, weighted)
    _reject_cycles(control)
    data, std, limits = np.full(len(table), np.nan), np.full(len(table), np.nan), np.zeros((2, len(table)))
    data[is_weighted] = (
        _read_job_values(table, section)[is_weighted] if section.file else weighted.get_numbers("obsval")
    )
    if not (section.noise_std or section.covariance):
        _reject_other_noise(control, weighted)
        explicit_std = weighted.get_numbers("standard_deviation")
        std[is_weighted] = np.where(explicit_std > 0, explicit_std, 1 / weights[is_weighted])
    limits[:, is_weighted] = _compute_limits(weighted, data[is_weighted])
    labels = Labels(table.names, table.get_labels("obgnme"), _read_times(control), _read_forecasts(control))
    return Observation(data, std, labels=labels, limits=limits)


def _read_job_values(table: Table, section: MeasurementSpec) -> np.ndarray:
    """Return the values of the job's measurement file, which has one for each row of `table`."""
    if len(section.file) > 1:
        raise JobError(f"measurement.file should name one file for this simulator, not {len(section.file)}")
    values = section.file[0].read((len(table),))
    table.reject_rows(
        (
            name != other.lower()
            for name, other in zip(table.names, section.read_labels().names or (), strict=False)
        ),
        f"is not in the same row of {section.file[0].file.name}",
    )
    return values


def _compute_limits(weighted: Table, values: np.ndarray) -> np.ndarray:
    """Return the lower and upper limits of the `weighted` observations. An equality's are both 0.

    A group's prefix makes `values` the limit, and takes precedence over the columns, as in PESTPP-IES.
    """
    groups = weighted.get_labels("obgnme")
    is_less, is_greater = (
        np.array([group.startswith(prefixes) for group in groups], dtype=bool)
        for prefixes in (LESS_THAN_PREFIXES, GREATER_THAN_PREFIXES)
    )
    limits = np.stack([weighted.get_numbers(column, True) for column in ("greater_than", "less_than")])
    limits[:, is_less | is_greater] = np.nan
    limits[0, is_greater], limits[1, is_less] = values[is_greater], values[is_less]
    is_inequality = ~np.isnan(limits).all(0)
    limits = np.where(np.isnan(limits), [[-np.inf], [np.inf]], limits)
    weighted.reject_rows(limits[0] > limits[1], "has a greater_than above its less_than")
    weighted.reject_rows(is_inequality & np.isinf(limits).all(0), "has no finite greater_than or less_than")
    return np.where(is_inequality, limits, 0)


def _reject_other_noise(control: PestControlFile, weighted: Table) -> None:
    """Raise `JobError` if `control` states the noise other than by weights and standard deviations."""
    for name in NOISE_OPTIONS:
        control.options.reject_option(name, _NOISE_ADVICE)
    if control.options.get_flag("opt_std_weights"):
        control.options.reject_option("opt_std_weights", _NOISE_ADVICE)
    weighted_groups, groups = set(weighted.get_labels("obgnme")), control.tables["observation groups"]
    groups = groups.select(name in weighted_groups for name in groups.names)
    # A line of the control file may omit GTARG, a number, before the name of the covariance file.
    groups.reject_rows(
        ("covfle" in cells or np.isnan(parse_number(cells.get("gtarg", "0"))) for _, cells in groups.rows),
        f"has a covariance matrix file, which {_NOISE_ADVICE}",
    )


def _reject_other_objectives(control: PestControlFile, weighted: Table) -> None:
    """Raise `JobError` if `control` adds terms to the objective function, removes some, or constrains it."""
    options, equations = control.options, control.tables["prior information"]
    is_regularization = [group.startswith("regul") for group in equations.get_labels("obgnme")]
    equations.reject_rows(
        (equations.get_numbers("weight") != 0) & ~np.array(is_regularization, dtype=bool),
        "is prior information, which is not supported. Give it no weight, and put it in the prior.",
    )
    if equations:
        equations.used_columns.update(equations.list_unused_columns())
        control.unused.append("the regularisation equations, which the prior replaces")
    weighted.reject_rows(
        (flag == "true" for flag in weighted.get_labels("drop_violations")),
        "has drop_violations, a hard constraint, which is not supported. Use a large weight instead.",
    )
    if options.get_flag("ies_drop_conflicts"):
        options.reject_option(
            "ies_drop_conflicts",
            "is not supported. Remove it, and give no weight to the observations that should be dropped.",
        )
    if (mode := options.get_option("pestmode")) and (mode_name := mode.value.lower()) != "estimation":
        control.unused.append(f"the {mode_name} mode")
        weighted.reject_rows(
            (mode_name == "prediction" and group == "predict" for group in weighted.get_labels("obgnme")),
            "is the target of a predictive analysis, which is not supported. Give it no weight.",
        )


def _reject_cycles(control: PestControlFile) -> None:
    """Raise `JobError` if `control` describes sequential data assimilation. The cycle −1 means all cycles."""
    reason = "sequential data assimilation, which is not supported"
    for name in CYCLE_OPTIONS:
        control.options.reject_option(name, f"is for {reason}")
    cycles = {name: table.get_texts("cycle") for name, table in control.tables.items()}
    specific_cycles = [
        text for texts in cycles.values() for text in texts if not parse_number(text or "-1") < 0
    ]
    for name, texts in cycles.items() if specific_cycles else ():
        values = np.array([parse_number(text or "-1") for text in texts])
        control.tables[name].reject_rows(
            ~(values < 0) & (values != parse_number(specific_cycles[0])), f"is in another cycle of {reason}"
        )


def _read_times(control: PestControlFile) -> np.ndarray | None:
    """Return the numbers in the column `time`, which pyEMU writes, or None if it has none."""
    times = np.array([parse_number(cells.get("time", "nan")) for _, cells in control.observations.rows])
    if np.isnan(times).all():
        return None
    control.observations.used_columns.add("time")
    return times


def _read_forecasts(control: PestControlFile) -> list[str]:
    """Return the observations that the option `forecasts` lists, or that a file of that name lists."""
    if not (option := control.options.get_option("forecasts")):
        return []
    names, known_names = split_names(option.value), set(control.observations.names)
    if len(names) == 1 and names[0] not in known_names:
        path = control.directory / normalize_path(option.value)
        names = read_names(path) if path.is_file() else names
    if unknown_names := [name for name in names if name not in known_names]:
        raise option.line.make_error(
            f"{abbreviate_names(unknown_names)} is named as a forecast, but is not an observation"
        )
    return names
