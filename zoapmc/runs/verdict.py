"""The rule that turns checks into a verdict, for every sampler."""

import math

from zoapmc.result import Check, Verdict

VERIFIED_REASON = "Every check passed. That validates the sampling, not the prior or the simulator."
UNCHECKED = Check(
    "sampling",
    math.nan,
    0,
    "The sampler made no check, so the variance of these samples is not validated. "
    "Compare runs with two seeds.",
)
UNROUNDED = Check(
    "whole_numbers",
    math.nan,
    0,
    "The sampler treated the integer parameters as continuous, so the weights of their values may be wrong. "
    "Where one step of such a parameter affects the data, compare runs that fix it at each value.",
)


def collect_checks(
    common_checks: list[Check], sampler_checks: list[Check], exhausted_key: str | None
) -> list[Check]:
    """Return all checks, plus a failing one if the sampler made none or `exhausted_key` stopped it."""
    reason = f"sampler.{exhausted_key} stopped the run early. Raise it, and continue with --resume."
    stop_checks = [Check("stopped_early", 1, 0, reason)] if exhausted_key else []
    return [*common_checks, *stop_checks, *(sampler_checks or [UNCHECKED])]


def decide_verdict(checks: list[Check]) -> tuple[Verdict, str]:
    """Return the verdict, and the reasons of the checks that determine it."""
    if fatal := [check for check in checks if check.is_fatal and check.value > check.threshold]:
        return "failed", _join_reasons(
            [*fatal, *(check for check in checks if check.name == "stopped_early")]
        )
    if failed := [check for check in checks if not check.passed]:
        return "approximate", _join_reasons(failed)
    return "verified", VERIFIED_REASON


def _join_reasons(checks: list[Check]) -> str:
    return " ".join(dict.fromkeys(check.reason for check in checks))
