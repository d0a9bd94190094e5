"""Finds and stops all processes that a simulator started.

Run as a script, this is the watchdog that does so after zoapmc itself has been killed. It imports nothing
from zoapmc, to start quickly and use little memory.
"""

import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil

GRACE_SECONDS = 2.0
KILL_TIMEOUT_SECONDS = 10.0
"""A process blocked in the kernel, as on a lost network disk, survives SIGKILL. It is left after this time.
"""


def stop_processes(
    sessions: Collection[int],
    marker_variable: str,
    is_target: Callable[[str], bool],
    grace_seconds: float = GRACE_SECONDS,
) -> None:
    """Send SIGTERM, then SIGKILL after `grace_seconds`, to the processes in `sessions` and their descendants.

    Daemons leave both their session and their parent. They are identified by the inherited environment
    variable `marker_variable`, if `is_target` returns True for its value.
    """
    targets = _find_processes(sessions, marker_variable, is_target)
    # Parents first, or a script would see its child end and go on to its next line.
    for process in sorted(targets, key=lambda process: (process.create_time(), process.pid)):
        with suppress(psutil.Error):
            process.terminate()
    start = time.monotonic()
    while targets and time.monotonic() - start < grace_seconds + KILL_TIMEOUT_SECONDS:
        time.sleep(0.01)
        is_grace_over = time.monotonic() - start > grace_seconds
        targets = set(filter(_is_alive, targets))
        if is_grace_over or not targets:
            targets |= _find_processes(sessions, marker_variable, is_target)
        for process in targets if is_grace_over else ():
            with suppress(psutil.Error):
                process.kill()


def _find_processes(
    sessions: Collection[int], marker_variable: str, is_target: Callable[[str], bool]
) -> set[psutil.Process]:
    found, children = [], defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
            if os.getsid(pid) in sessions or (
                (marker := process.environ().get(marker_variable)) and is_target(marker)
            ):
                found.append(process)
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return set(filter(_is_alive, found))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def clean_up(sessions: Collection[int], marker_variable: str, scratch_directory: str) -> None:
    """Stop all of one launcher's processes, and remove `scratch_directory`."""
    stop_processes(sessions, marker_variable, lambda _: True)
    shutil.rmtree(scratch_directory, ignore_errors=True)


def _run_watchdog(marker_variable: str, scratch_directory: str) -> None:
    """Track sessions from stdin (`PID` at the start, `-PID` at the end), and clean up when zoapmc exits."""
    sessions: set[int] = set()
    for pid in map(int, sys.stdin):
        (sessions.add if pid > 0 else sessions.discard)(abs(pid))
    clean_up(sessions, marker_variable, scratch_directory)


if __name__ == "__main__":
    _run_watchdog(*sys.argv[1:])
