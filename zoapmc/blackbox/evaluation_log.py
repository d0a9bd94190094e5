"""The persistent record of a simulator's runs: how many were started, and their outputs."""

import mmap
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from zoapmc.blackbox.journal import Journal
from zoapmc.formats.atomic import replace_atomically

JOURNAL_FILE = "journal"
RUN_COUNT_FILE = "count"
QUERY_SECONDS_FILE = "price"


class EvaluationLog:
    """The journal and the run counter in `directory`.

    The files are opened on first use, since a new run clears the directory after its simulator is built. The
    counter is 8 memory-mapped bytes: updating it is cheap, and it survives if the process is killed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._exit_stack = ExitStack()

    @cached_property
    def journal(self) -> Journal:
        journal = self._exit_stack.enter_context(closing(Journal(self.directory / JOURNAL_FILE)))
        self.add_runs(-min(journal.discarded_run_count, self.started_run_count))
        return journal

    @cached_property
    def _counter(self) -> memoryview:
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / RUN_COUNT_FILE).open("a+b") as file:
            file.write(bytes(max(0, 8 - file.tell())))
            file.flush()
            mapped = self._exit_stack.enter_context(mmap.mmap(file.fileno(), 8))
        return self._exit_stack.enter_context(memoryview(mapped).cast("q"))

    @property
    def started_run_count(self) -> int:
        """The number of simulator runs started in all sessions, excluding outages that ended a session."""
        return self._counter[0]

    def add_runs(self, run_count: int) -> None:
        self._counter[0] += run_count

    def count_lost_runs(self, queries: int, query_index: int) -> int:
        """Return the number of started runs whose results were lost.

        They are neither among the `queries` made before `query_index`, nor available in the journal.
        """
        accounted_count = queries + self.journal.count_unclaimed_runs(query_index)
        # The counter can be too low after a power failure, or if an earlier release kept no counter.
        self.add_runs(max(0, accounted_count - self.started_run_count))
        return self.started_run_count - accounted_count

    def get_or_store_query_seconds(self, seconds: float) -> float:
        """Return the stored seconds per run, first storing `seconds` if there is no value yet.

        All sessions use the first one's value, so that a resumed run makes the same decisions.
        """
        if not (path := self.directory / QUERY_SECONDS_FILE).exists():
            with replace_atomically(path) as temporary:
                temporary.write_text(repr(seconds))
        return float(path.read_text())

    def close(self) -> None:
        self._exit_stack.close()
