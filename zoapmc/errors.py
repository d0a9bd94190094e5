"""The errors that users see as one message, with no traceback."""

from importlib import import_module
from types import ModuleType


class ZoapmcError(Exception):
    """Base of the errors whose message is meant for the user."""

    exit_status = 1


class JobError(ZoapmcError):
    """The job or one of its inputs is invalid."""

    exit_status = 2


class RunError(ZoapmcError):
    """The job was valid, but the run could not finish."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise a `JobError` that says to install `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise JobError(
            f"This needs the package '{module.partition('.')[0]}'. "
            f'Install it from a zoapmc checkout with: pip install ".[{extra}]"'
        ) from error
