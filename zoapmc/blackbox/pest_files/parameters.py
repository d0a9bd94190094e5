"""The parameters of a control file: which are adjustable, their bounds, and the values of the others."""

import numpy as np

from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.errors import JobError

TRANSFORMS = ("none", "log", "fixed", "tied")


class PestParameters:
    """The validated parameters. Values and bounds are physical, and precede scale and offset.

    `table` and `initial_values` cover all parameters; `adjustable`, `names`, `groups`, `is_log`, `lower` and
    `upper` cover those that are neither fixed nor tied.
    """

    def __init__(self, control: PestControlFile) -> None:
        self.table = table = control.parameters
        transforms = np.array(table.get_labels("partrans"))
        table.reject_rows(~np.isin(transforms, TRANSFORMS), "should be none, log, fixed or tied")
        self.initial_values, self._scale, self._offset = map(
            table.get_numbers, ("parval1", "scale", "offset")
        )
        self.is_fixed = transforms == "fixed"
        self.parent_indices = self._find_parents(transforms, control.options.get_flag("tie_by_group"))
        """The index of the parameter that each is tied to, or its own index."""
        self.is_tied = self.parent_indices != np.arange(len(table))
        self.is_adjustable = ~(self.is_fixed | self.is_tied)
        self.adjustable = adjustable = table.select(self.is_adjustable)
        if not adjustable:
            raise JobError(f"{control.path} has no adjustable parameter")
        self.names, self.groups = adjustable.names, adjustable.get_labels("pargp")
        self.is_log = transforms[self.is_adjustable] == "log"
        self.lower, self.upper = (adjustable.get_numbers(name, True) for name in ("parlbnd", "parubnd"))
        adjustable.reject_rows(self.lower >= self.upper, "needs a lower bound below its upper bound")
        adjustable.reject_rows(self.is_log & (self.lower <= 0), "is log, so needs bounds above zero")
        adjustable.reject_rows(
            self.is_outside_bounds(self.initial_values[self.is_adjustable]), "starts outside its bounds"
        )
        if len(control.commands) > 1:
            adjustable.reject_rows(
                adjustable.get_numbers("dercom") > 1,
                "has a model command of its own (DERCOM > 1), which is not supported",
            )
        parent_values = self.initial_values[self.parent_indices]
        table.reject_rows(
            (parent_values == 0) & (self.initial_values != 0),
            "is tied to a parameter that starts at zero, so their ratio is undefined",
        )
        # Two parameters that start at zero are tied with a ratio of 1.
        self._tie_numerators, self._tie_denominators = (
            np.where(parent_values == 0, 1, values) for values in (self.initial_values, parent_values)
        )

    def _find_parents(self, transforms: np.ndarray, ties_by_group: bool) -> np.ndarray:
        """Return `parent_indices`. `ties_by_group` ties each group to its first member that is no parent."""
        table, is_tied, is_free = self.table, transforms == "tied", np.isin(transforms, ("none", "log"))
        free_indices = {name: index for index, name in enumerate(table.names) if is_free[index]}
        parent_names, parent_indices = table.select(is_tied).get_labels("partied"), np.arange(len(table))
        parent_indices[is_tied] = [free_indices.get(name, -1) for name in parent_names]
        table.reject_rows(parent_indices < 0, "should be tied to an adjustable parameter")
        if ties_by_group:
            groups, first_indices = table.get_labels("pargp"), dict[str, int]()
            for index in np.setdiff1d(np.flatnonzero(is_free), parent_indices[is_tied]):
                parent_indices[index] = first_indices.setdefault(groups[index], index)
        return parent_indices

    def is_outside_bounds(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values < self.lower) | (values > self.upper))

    def compute_bounds_with_ties(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of the adjustable parameters within which the tied ones satisfy theirs too."""
        is_scaled = self.is_tied & (self._tie_numerators != 0)
        tied = self.table.select(is_scaled)
        limits = np.stack([tied.get_numbers(name, True) for name in ("parlbnd", "parubnd")])
        limits *= self._tie_denominators[is_scaled] / self._tie_numerators[is_scaled]
        positions = (np.cumsum(self.is_adjustable) - 1)[self.parent_indices[is_scaled]]
        lower, upper = self.lower.copy(), self.upper.copy()
        np.maximum.at(lower, positions, limits.min(0))
        np.minimum.at(upper, positions, limits.max(0))
        self.adjustable.reject_rows(
            lower >= upper, "has no value for which its tied parameters are within their bounds"
        )
        return lower, upper

    def compute_model_values(self, adjustable_values: np.ndarray) -> np.ndarray:
        """Return the value that the model receives for every parameter, with ties, scale and offset."""
        values, is_tied = self.initial_values.copy(), self.is_tied
        values[self.is_adjustable] = adjustable_values
        values[is_tied] = self._tie_numerators[is_tied] * (
            values[self.parent_indices[is_tied]] / self._tie_denominators[is_tied]
        )
        return np.asarray(values * self._scale + self._offset)
