"""Starts a simulator's processes in temporary directories, and ensures that none outlives its run."""

import itertools
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from zoapmc.blackbox import process_tree
from zoapmc.blackbox.runner import SHUTDOWN_DELAY_SECONDS, Failure
from zoapmc.errors import RunError

STREAM_FILES = {"Standard output": "zoapmc.stdout", "Standard error": "zoapmc.stderr"}
MAX_TAIL_BYTES = 2000
MAX_TAIL_LINES = 20
ORPHAN_GRACE_SECONDS = 0.2
"""The grace period for processes that are still running after their run has finished."""
POLL_SECONDS = 0.05
MAX_SWEEP_TIME_FRACTION = 0.02
"""The fraction of time spent searching for daemons left by finished runs."""
SHUTDOWN_STATUSES = {-15, -9, -1, 128 + 15, 128 + 9, 128 + 1}
"""The exit statuses of a process ended by SIGTERM, SIGKILL or SIGHUP, and of a shell that ran it."""


class Launcher:
    """Owns a temporary directory and a watchdog process, both created on first use.

    The directories of failed runs are moved to `failed_runs_directory`, unless it is None.
    """

    def __init__(self, job_directory: Path, failed_runs_directory: Path | None) -> None:
        self.job_directory, self.failed_runs_directory = job_directory, failed_runs_directory
        self.timers: dict[Callable[[], None], float] = {}
        """Callbacks and their deadlines. The thread that pops an entry owns it."""
        self.pending_removals: list[Path] = []
        """Directories to remove while the next process runs, when removal adds no latency."""
        self._token = secrets.token_hex(4)
        self._marker_variable = f"ZOAPMC_RUN_{self._token}"
        self._environment = dict(os.environ)
        self._directory_numbers = itertools.count(1)
        self._scratch_directory = ""
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._sessions: set[int] = set()
        self._active_run_names: set[str] = set()
        self._needs_sweep = False
        self._is_closed = False
        # Launches are serialised: a child between fork and exec holds every open file, and a program that
        # another thread has just copied from the template cannot start while it does (ETXTBSY).
        self._lock = threading.Lock()

    def create_directory(self) -> Path:
        with self._lock:
            self.check_open()
            if not self._watchdog:
                self._scratch_directory = tempfile.mkdtemp(prefix="zoapmc-")
                self._watchdog = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        process_tree.__file__,
                        self._marker_variable,
                        self._scratch_directory,
                    ],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                threading.Thread(target=self._monitor, daemon=True).start()
            directory = Path(self._scratch_directory, f"{self._token}-{next(self._directory_numbers)}")
            directory.mkdir()
            self._active_run_names.add(directory.name)
            return directory

    def spawn(
        self, arguments: list[str], directory: Path, streams: list[int], variables: dict[str, str]
    ) -> "subprocess.Popen[bytes]":
        variables = {**variables, "PWD": str(directory), self._marker_variable: directory.name}
        with self._lock:
            self.check_open()
            process = subprocess.Popen(
                arguments,
                cwd=directory,
                env=self._environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=streams[0],
                stderr=streams[1],
                start_new_session=True,
            )
            self._sessions.add(process.pid)
            self._notify_watchdog(process.pid)
        return process

    def unregister_process(self, process: "subprocess.Popen[bytes]") -> None:
        with self._lock:
            self._sessions.discard(process.pid)
            self._notify_watchdog(-process.pid)

    def stop_process_tree(
        self, directory: Path, session: int, grace_seconds: float = process_tree.GRACE_SECONDS
    ) -> None:
        process_tree.stop_processes({session}, self._marker_variable, directory.name.__eq__, grace_seconds)

    def mark_finished(self, directory: Path) -> None:
        """Record that the run in `directory` has finished, so that the next sweep stops its daemons."""
        self._active_run_names.discard(directory.name)
        self._needs_sweep = True

    def remove_pending_directories(self) -> None:
        with suppress(IndexError):
            while True:
                shutil.rmtree(self.pending_removals.pop(), ignore_errors=True)

    def _monitor(self) -> None:
        """Run the timers that are due, and sweep for daemons within `MAX_SWEEP_TIME_FRACTION`."""
        next_sweep = 0.0
        while not self._is_closed:
            time.sleep(POLL_SECONDS)
            for action, deadline in self.timers.copy().items():
                if deadline <= time.monotonic() and self.timers.pop(action, None) is not None:
                    threading.Thread(target=action, daemon=True).start()
            if self._needs_sweep and time.monotonic() >= next_sweep:
                self._needs_sweep, start = False, time.thread_time()
                process_tree.stop_processes(
                    (),
                    self._marker_variable,
                    lambda name: name not in self._active_run_names,
                    ORPHAN_GRACE_SECONDS,
                )
                next_sweep = time.monotonic() + (time.thread_time() - start) / MAX_SWEEP_TIME_FRACTION

    def check_open(self) -> None:
        if self._is_closed:
            raise RunError("The simulator has been closed.")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            watchdog, self._watchdog, sessions = self._watchdog, None, set(self._sessions)
        if watchdog:
            # After a second Ctrl-C, leaving this block closes the watchdog's stdin, and it cleans up.
            with watchdog:
                process_tree.clean_up(sessions, self._marker_variable, self._scratch_directory)
                watchdog.kill()

    def _notify_watchdog(self, signed_pid: int) -> None:
        if self._watchdog and self._watchdog.stdin:
            with suppress(BrokenPipeError):
                self._watchdog.stdin.write(b"%d\n" % signed_pid)


class Workspace:
    """A temporary directory in which processes run sequentially, with stdout and stderr sent to two files."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.directory = launcher.create_directory()
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self.streams = [os.open(self.directory / name, flags, 0o666) for name in STREAM_FILES.values()]
        self.process: subprocess.Popen[bytes] | None = None
        self._arguments: list[str] = []

    def start(self, arguments: list[str], variables: dict[str, str] | None = None) -> Failure | None:
        self._unregister_process()
        self._arguments = arguments
        try:
            self.process = self._launcher.spawn(arguments, self.directory, self.streams, variables or {})
        except OSError as error:
            return Failure(f"Cannot start {arguments[0]}: {error.strerror}.")
        return None

    def wait(self, deadline: float | None) -> int | None:
        """Return the process's exit status, or None if its process tree was stopped at `deadline`."""
        assert self.process
        self._launcher.remove_pending_directories()
        if deadline is None:
            return self.process.wait()
        # Popen's own timeout polls, and would add up to 50 ms to every run.
        is_stopped = threading.Event()

        def stop_on_timeout() -> None:
            try:
                self.stop()
            finally:
                is_stopped.set()

        self._launcher.timers[stop_on_timeout] = deadline
        status = self.process.wait()
        if self._launcher.timers.pop(stop_on_timeout, None) is not None:
            return status
        is_stopped.wait()
        return None

    def stop(self) -> None:
        """Stop the entire process tree, with a grace period."""
        if process := self.process:
            self._launcher.stop_process_tree(self.directory, process.pid)

    def describe_exit(self) -> str:
        """Return a verb phrase for how the process exited, such as "exited with status 1"."""
        status = self.process.returncode if self.process else 0
        if status in SHUTDOWN_STATUSES:
            time.sleep(SHUTDOWN_DELAY_SECONDS)
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def stop_and_close(self) -> None:
        """Stop any remaining processes and close the streams. The files are left for diagnostics."""
        if self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, 0)
                self._launcher.stop_process_tree(self.directory, self.process.pid, ORPHAN_GRACE_SECONDS)
        self._unregister_process()
        while self.streams:
            os.close(self.streams.pop())
        self._launcher.mark_finished(self.directory)

    def add_diagnostics(self, failure: Failure, keep_directory: bool = True) -> Failure:
        """Return `failure` with the command and the tails of stdout and stderr appended.

        With `keep_directory`, the working directory is moved to the launcher's `failed_runs_directory`.
        """
        self._launcher.check_open()
        tails = [f"{title}{_format_tail(self.directory / name)}" for title, name in STREAM_FILES.items()]
        lines, kept_directory = [failure.message, f"Command: {shlex.join(self._arguments)}"], None
        script = "".join(self._arguments[1:2])
        with suppress(OSError):  # The argument may be too long for a file's name.
            if (self._launcher.job_directory / script).is_file() and not (self.directory / script).exists():
                lines.append(f'For the file beside the job, write "{{job_dir}}/{script}" in the command.')
        if keep_directory and self._launcher.failed_runs_directory and self.directory.exists():
            self._launcher.failed_runs_directory.mkdir(parents=True, exist_ok=True)
            kept_directory = self._launcher.failed_runs_directory / self.directory.name
            with suppress(shutil.Error):  # Between file systems, sockets and pipes cannot be copied.
                shutil.move(self.directory, kept_directory)
            lines.append(f"Its directory is kept: {kept_directory}")
        return replace(failure, message="\n".join(lines + tails), directory=kept_directory)

    def remove(self) -> None:
        self.stop_and_close()
        self._launcher.pending_removals.append(self.directory)

    def _unregister_process(self) -> None:
        process, self.process = self.process, None
        if process:
            process.poll()
            self._launcher.unregister_process(process)


def _format_tail(path: Path) -> str:
    """Return the last lines of the file at `path`, indented, with terminal control characters replaced."""
    text = ""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_TAIL_BYTES))
        text = file.read(MAX_TAIL_BYTES).decode(errors="replace")
    lines = [line.expandtabs().rstrip() for line in text.splitlines() if line.strip()][-MAX_TAIL_LINES:]
    printable_lines = ["".join(c if c.isprintable() else "?" for c in line) for line in lines]
    return "\n    ".join([" ends:", *printable_lines]) if printable_lines else " is empty."
