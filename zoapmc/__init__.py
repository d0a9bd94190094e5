"""Posterior samples for black-box inverse problems."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoapmc.errors import JobError, RunError
from zoapmc.numerics.threads import limit_busy_waiting

if TYPE_CHECKING:
    from zoapmc.api import run, sample, solve
    from zoapmc.formats.results import read_result
    from zoapmc.result import Result

__version__ = "0.3.0"
__all__ = ["JobError", "Result", "RunError", "read_result", "run", "sample", "solve"]
_LAZY_MODULES = {
    "run": "api",
    "sample": "api",
    "solve": "api",
    "Result": "result",
    "read_result": "formats.results",
}

limit_busy_waiting()


def __getattr__(name: str) -> Any:
    """Import the attribute `name` on first use, because the API imports torch."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'zoapmc' has no attribute '{name}'")
    return getattr(import_module(f"zoapmc.{_LAZY_MODULES[name]}"), name)
