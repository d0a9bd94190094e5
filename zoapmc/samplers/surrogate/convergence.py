"""Tests of convergence and stagnation, on the summaries of successive rounds."""

import math

from zoapmc.inference.checks import MAX_DRIFT, get_max_dispersion
from zoapmc.samplers.surrogate.state import RoundSummary

CONVERGENCE_MARGIN = 4
"""The factor by which a dispersion that is still falling must be below its threshold."""
DRAFT_MARGIN = 2.0
"""Where drift is not tracked, rounds are drafts until their check is this far below its threshold."""
History = tuple[RoundSummary, ...]


def compute_drift(history: History) -> float:
    """Return the largest change of any unknown's mean or std in the last round, in standard deviations."""
    if len(history) < 2:
        return math.nan
    old, new = history[-2:]
    return float(((new.mean - old.mean).abs().maximum((new.std - old.std).abs()) / new.std).max())


def has_converged(history: History) -> bool:
    """Return True if the dispersion is far below its threshold, or well below it and constant."""
    if not compute_drift(history) < MAX_DRIFT / 2:
        return False
    threshold, last, previous = (
        get_max_dispersion(len(history[-1].mean)),
        history[-1].dispersion,
        history[-2].dispersion,
    )
    earlier = [each.dispersion for each in history if each.query_count < 0.7 * history[-1].query_count]
    is_constant = (
        bool(earlier) and max(last, previous) < threshold / 2 and earlier[-1] < 1.5 * max(last, previous)
    )
    target = threshold / CONVERGENCE_MARGIN
    is_falling_fast = target / 2 < last < previous / 3
    return is_constant or (previous < threshold and last < target and not is_falling_fast)


def is_not_improving(history: History) -> bool:
    """Return True if the validation error exceeds 1, and fell less than 4× in three rounds."""
    return len(history) > 3 and history[-1].error > max(1.0, history[-4].error / 4)


def has_stagnated(history: History) -> bool:
    """Return True if doubling the queries has lowered the error by less than 30%, as under noise."""
    earlier = [each.error for each in history if 2 * each.query_count <= history[-1].query_count]
    return len(earlier) > 2 and min(each.error for each in history[-3:]) > 0.7 * sorted(earlier)[1]


def has_stalled(history: History) -> bool:
    """Return True if the last two rounds have lowered the error by less than 30%."""
    errors = [each.error for each in history]
    return len(errors) > 2 and min(errors[-2:]) > 0.7 * min(errors[:-2])
