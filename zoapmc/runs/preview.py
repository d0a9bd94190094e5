"""The preview: a result with the latest samples of an unfinished run, from which `zoapmc report` draws.

Reading it imports neither torch nor the job's code, and takes no lock.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from zoapmc.errors import JobError
from zoapmc.result import Check, Result
from zoapmc.runs.layout import CHECKPOINT_FILE, PREVIEW_DIRECTORY, REPORT_FILES, WORK_DIRECTORY

UNFINISHED = Check(
    "unfinished",
    1,
    0,
    "The run is unfinished: these are its latest samples, and they have not been checked. "
    "If it has stopped, continue it with --resume.",
)


def write_preview(result: Result, directory: Path) -> None:
    """Write `result`, marked as unfinished, as the preview of the output directory `directory`."""
    from zoapmc.formats.results import write_result

    unfinished = replace(result, verdict="approximate", reason=UNFINISHED.reason, checks=[UNFINISHED])
    write_result(unfinished, directory / PREVIEW_DIRECTORY)


def remove_preview(directory: Path) -> None:
    shutil.rmtree(directory / PREVIEW_DIRECTORY, ignore_errors=True)


def rebuild_report(directory: Path) -> tuple[Result, list[str]]:
    """Write the report of the preview in `directory`, or else of its result.

    Return the result that was drawn, and notes on anything omitted.
    """
    from zoapmc.formats.results import RESULT_FILE, read_result

    preview_file = directory / PREVIEW_DIRECTORY / RESULT_FILE
    if preview_file.exists():
        # A run that finishes meanwhile removes its preview first. The final result is then drawn instead.
        try:
            result = read_result(preview_file.parent)
            notes = _write_preview_report(result, directory)
            if preview_file.exists():
                return result, notes
        except JobError:
            if preview_file.exists():
                raise
    if (directory / CHECKPOINT_FILE).exists() and not (directory / RESULT_FILE).exists():
        raise JobError(
            f"The run in {directory} is unfinished and has no samples yet. "
            "Try again later or, if it has stopped, continue it with --resume."
        )
    result = read_result(directory)
    return result, _write_report(result, directory)


def _write_preview_report(result: Result, directory: Path) -> list[str]:
    """Write only `REPORT_FILES`, which the run has added to its manifest, and no simulator-specific file."""
    with TemporaryDirectory(prefix=".report-", dir=directory / WORK_DIRECTORY) as staging:
        notes = _write_report(result, Path(staging))
        for name in REPORT_FILES:
            (Path(staging) / name).replace(directory / name)
    return notes


def _write_report(result: Result, directory: Path) -> list[str]:
    from zoapmc.report.page import write_report  # slow, so imported once there is something to draw

    return write_report(result, directory)
