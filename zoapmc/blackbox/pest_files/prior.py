"""The prior of a PEST job: from the bounds, or from a covariance or an ensemble in PEST's formats."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.lines import Line, abbreviate_names, read_lines
from zoapmc.blackbox.pest_files.matrices import read_matrix
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.blackbox.pest_files.tables import split_cells
from zoapmc.blackbox.pest_files.uncertainty import read_uncertainty_file
from zoapmc.errors import JobError
from zoapmc.prior import PriorSpec
from zoapmc.problem.parameters import apply_log_transform
from zoapmc.problem.unknown import PartSpec
from zoapmc.spec import Shape, validate_spec

DEFAULT_SIGMA_RANGE = 4
MAX_CORRELATED_COUNT = 30_000
"""The maximum number of parameters under a non-diagonal covariance, which is stored densely."""
FIXED_VALUE_TOLERANCE = 1e-5
"""The relative rounding error of an ensemble file: PEST++ writes six digits by default."""
_PEST_SUFFIXES = (".jcb", ".jco", ".cov", ".unc")
"""In a job, other extensions such as .bin and .mat name general array formats."""


class PestPrior:
    def __init__(self, control: PestControlFile, parameters: PestParameters) -> None:
        self._control, self._parameters = control, parameters

    def compute_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the physical bounds that truncate the prior."""
        parameters, options = self._parameters, self._control.options
        if not options.get_flag("ies_enforce_bounds", True):
            return np.where(parameters.is_log, 0, -np.inf), np.full(len(parameters.names), np.inf)
        if options.get_flag("enforce_tied_bounds"):
            return parameters.compute_bounds_with_ties()
        return parameters.lower, parameters.upper

    def select_prior(self, job_prior: PriorSpec | None, shape: Shape) -> PriorSpec:
        """Return the prior: `job_prior` if given, or else the control file's.

        `job_prior` may also name a covariance or an ensemble in a PEST format, which is then read here.
        """
        keys: dict[str, Any] = {}
        if job_prior is None:
            ensemble = self._find_option_file("ies_par_en")
            covariance = None if ensemble else self._find_option_file("parcov")
        else:
            keys = {key: getattr(job_prior, key) for key in job_prior.model_fields_set}
            ensemble = self._find_job_file(keys.get("file")) if job_prior.type == "ensemble" else None
            covariance = self._find_job_file(keys.get("covariance")) if job_prior.type == "gaussian" else None
            if not (ensemble or covariance):
                return job_prior
        if ensemble:
            keys |= {"type": "ensemble", "file": self._read_ensemble(ensemble).reshape(-1, *shape)}
        else:
            mean = keys["mean"] if "mean" in keys else self._compute_mean().reshape(shape)
            scale = self._read_covariance(covariance) if covariance else self._compute_std()
            keys = {"mean": mean} | (
                {"type": "gaussian", "covariance": scale}
                if scale.ndim == 2
                else {"type": "normal", "std": scale.reshape(shape)}
            )
        prior = validate_spec(
            PartSpec, {"prior": keys}, self._control.directory, str(self._control.path)
        ).prior
        assert prior
        return prior

    def _find_option_file(self, name: str) -> Path | None:
        if not (option := self._control.options.get_option(name)):
            return None
        advice = ". Supply it, or give the job a 'prior'."
        return option.line.find_file(option.value, self._control.directory, advice=advice)

    def _find_job_file(self, source: Any) -> Path | None:
        """Return the path of `source` if it has a PEST format, or is a CSV file that names a parameter."""
        if not isinstance(path := getattr(source, "file", None), Path):
            return None
        if path.suffix.lower() != ".csv":
            return path if path.suffix.lower() in _PEST_SUFFIXES else None
        header, first_column = _read_csv_labels(path)
        return None if set(self._parameters.names).isdisjoint(header + first_column) else path

    def _compute_mean(self) -> np.ndarray:
        """Return the transformed prior mean: the `mean` column, or else the initial value."""
        parameters = self._parameters
        mean = parameters.adjustable.get_numbers("mean")
        parameters.adjustable.reject_rows(parameters.is_outside_bounds(mean), "has a mean outside its bounds")
        initial_values = parameters.initial_values[parameters.is_adjustable]
        return apply_log_transform(np.where(np.isnan(mean), initial_values, mean), parameters.is_log)

    def _compute_std(self) -> np.ndarray:
        """Return the prior std: a positive `standard_deviation`, or else from the bounds, as in PEST++."""
        parameters = self._parameters
        lower, upper = apply_log_transform(np.stack([parameters.lower, parameters.upper]), parameters.is_log)
        sigma_range = self._control.options.get_number("par_sigma_range", DEFAULT_SIGMA_RANGE)
        explicit_std = parameters.adjustable.get_numbers("standard_deviation")
        std = np.where(explicit_std > 0, explicit_std, (upper - lower) / sigma_range)
        parameters.adjustable.reject_rows(np.isinf(std), "needs finite bounds, or a standard_deviation")
        return std

    def _read_covariance(self, path: Path) -> np.ndarray:
        """Return the covariance of the transformed values at `path`, or their std if it is diagonal."""
        names = self._parameters.names
        is_blocks = path.suffix.lower() == ".unc"
        matrix = (
            read_uncertainty_file(path, self._control, names)
            if is_blocks
            else read_matrix(path, self._parameters.table.names)
        )
        if matrix.values.shape != (len(matrix.row_names), len(matrix.column_names)):
            raise JobError(
                f"{path} lacks the names of its rows or columns. Add them, or name it in a .unc file."
            )
        rows, columns = (
            self._find_adjustable(axis, path) for axis in (matrix.row_names, matrix.column_names)
        )
        self._record_unused(matrix.row_names, names, path)
        covariance = sparse.csr_array(matrix.values)[rows][:, columns]
        variance = covariance.diagonal()
        is_diagonal = covariance.count_nonzero() == np.count_nonzero(variance)
        self._parameters.adjustable.reject_rows(
            ~np.isfinite(variance) | (variance <= 0 if is_diagonal else variance < 0),
            f"needs a positive variance in {path.name}",
        )
        if not is_diagonal and len(rows) > MAX_CORRELATED_COUNT:
            raise JobError(
                f"{path} correlates some of {len(rows):,} parameters, and the limit is "
                f"{MAX_CORRELATED_COUNT:,}. Use an ensemble."
            )
        return np.asarray(np.sqrt(variance) if is_diagonal else covariance.toarray())

    def _read_ensemble(self, path: Path) -> np.ndarray:
        """Return the transformed members of the ensemble at `path`, which holds physical values."""
        parameters = self._parameters
        matrix = read_matrix(path, parameters.table.names)
        if path.suffix.lower() == ".csv" and self._is_csv_transposed(path):
            matrix = matrix.transpose()
        members = matrix.values.toarray() if sparse.issparse(matrix.values) else matrix.values
        values = apply_log_transform(
            members[:, self._find_adjustable(matrix.column_names, path)], parameters.is_log
        )
        parameters.adjustable.reject_rows(
            ~np.isfinite(values).all(0),
            f"has a value in {path.name} that is missing, or that has no logarithm",
        )
        columns = dict(zip(matrix.column_names, members.T, strict=True))
        fixed = parameters.table.select(parameters.is_fixed)
        fixed.reject_rows(
            (
                not np.allclose(columns.get(name, value), value, FIXED_VALUE_TOLERANCE, 0)
                for name, value in zip(
                    fixed.names, parameters.initial_values[parameters.is_fixed], strict=True
                )
            ),
            f"is fixed, but {path.name} gives it other values, which is not supported. Make it adjustable, "
            "or remove it from the ensemble.",
        )
        self._record_unused(matrix.column_names, parameters.names + fixed.names, path)
        return values

    def _is_csv_transposed(self, path: Path) -> bool:
        """Return True if the ensemble at `path` has one row per parameter.

        `ies_csv_by_reals` decides, unless the parameters' names are in only one of the two directions.
        """
        is_by_realization = self._control.options.get_flag("ies_csv_by_reals", True)
        in_header, in_column = (
            not set(self._parameters.names).isdisjoint(labels) for labels in _read_csv_labels(path)
        )
        return in_column if in_header != in_column else not is_by_realization

    def _find_adjustable(self, names: list[str], path: Path) -> list[int]:
        """Return the index of each adjustable parameter in `names`, which come from `path`."""
        parameters, counts = self._parameters, Counter(names)
        parameters.adjustable.reject_rows(
            (name not in counts for name in parameters.names), f"is adjustable, but is not in {path.name}"
        )
        parameters.adjustable.reject_rows(
            (counts[name] > 1 for name in parameters.names), f"is in {path.name} twice"
        )
        indices = {name: index for index, name in enumerate(names)}
        return [indices[name] for name in parameters.names]

    def _record_unused(self, names: list[str], used_names: list[str], path: Path) -> None:
        if unused_names := sorted(set(names).difference(used_names)):
            self._control.unused.append(f"{abbreviate_names(unused_names)} in {path.name}")


def _read_csv_labels(path: Path) -> tuple[list[str], list[str]]:
    """Return the lower-case cells of the first row of `path`, and of the first column below it."""
    lines = read_lines(path, has_trailing_comments=False)
    header = split_cells(next(lines, Line(path, 1, ",")))
    first_column = [line.text.partition(",")[0].strip('" ').lower() for line in lines]
    return [name.lower() for name in header], first_column
