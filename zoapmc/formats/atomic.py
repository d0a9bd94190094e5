"""Atomic file replacement: a crash or a full disk leaves the previous file intact."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, with its extension. On success it replaces `path`.

    The file gets the mode that the user's umask gives, though a library may have made it private.
    """
    temporary = path.with_name(f".partial-{path.name}")
    try:
        mode = _get_default_mode(temporary)
        yield temporary
        _sync_to_disk(temporary, os.O_RDWR)  # Windows cannot sync a read-only descriptor
        with suppress(PermissionError):  # not every file system has modes
            temporary.chmod(mode)
        temporary.replace(path)
        if os.name == "posix":  # no other system can open a directory
            _sync_to_disk(path.parent, os.O_RDONLY)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _get_default_mode(path: Path) -> int:
    """Return the permission mode that a new file at `path` gets.

    The umask itself cannot be read without changing it for every thread.
    """
    path.unlink(missing_ok=True)
    path.touch()
    mode = path.stat().st_mode
    path.unlink()
    return mode


def _sync_to_disk(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
