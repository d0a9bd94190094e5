"""The manifest of the files that zoapmc wrote in an output directory, and may therefore replace."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from zoapmc.errors import JobError
from zoapmc.formats.atomic import replace_atomically
from zoapmc.formats.state import is_state_file
from zoapmc.runs.layout import MODEL_FILE, REPORT_FILES

MANIFEST_FILE = ".zoapmc-files.json"
_DIGESTED_SUFFIXES = (".csv", ".safetensors", ".nii", ".gz", ".tif", ".tiff")
"""Such files are replaced only if unmodified, since users keep their own data under similar names."""


class Manifest:
    """Maps each file name to the digests that the file may have."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._digests: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):
            self._digests = json.loads((directory / MANIFEST_FILE).read_bytes())
        self._digests = self._digests or {
            name: [_compute_digest(directory / name)] for name in _list_legacy_files(directory)
        }

    def is_managed(self, name: str) -> bool:
        path = self._directory / name
        return name in self._digests and path.is_file() and _compute_digest(path) in self._digests[name]

    def check_replaceable(self, names: Iterable[str]) -> None:
        for name in names:
            if (self._directory / name).exists() and not self.is_managed(name):
                raise JobError(
                    f"{self._directory / name} has the name of a result file, but was not written by "
                    "zoapmc or has been modified. Move it, or use another directory."
                )

    def reserve_report_files(self) -> None:
        """Add `REPORT_FILES`, which have no digest, so that `zoapmc report` may write them during the run."""
        if not self._digests.keys() >= set(REPORT_FILES):
            self.check_replaceable(REPORT_FILES)
            self._save(self._digests | {name: [""] for name in REPORT_FILES})

    def replace_files(self, staging: Path, last: str) -> None:
        """Move the files of `staging` into the directory, ending with `last`, and delete stale ones."""
        new = {path.name: [_compute_digest(path)] for path in staging.iterdir()}
        self.check_replaceable(new)
        stale = [name for name in self._digests if name not in new and self.is_managed(name)]
        # If interrupted at any point, the manifest covers both the old and the new files.
        self._save(self._digests | {name: self._digests.get(name, []) + new[name] for name in new})
        for name in stale:
            (self._directory / Path(name).name).unlink(missing_ok=True)
        for name in sorted(new, key=last.__eq__):
            (staging / name).replace(self._directory / name)
        self._save(new)

    def _save(self, digests: dict[str, list[str]]) -> None:
        with replace_atomically(self._directory / MANIFEST_FILE) as path:
            path.write_text(json.dumps(digests, indent=1), encoding="utf-8")
        self._digests = digests


def _compute_digest(path: Path) -> str:
    if path.suffix not in _DIGESTED_SUFFIXES:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_legacy_files(directory: Path) -> list[str]:
    """Return the files of a result from a release that wrote no manifest, inferred from its contents."""
    from zoapmc.formats.parameters import build_parameter_rows
    from zoapmc.formats.results import PARAMETERS_FILE, RESULT_FILE, SUMMARY_FILE, read_result

    try:
        result = read_result(directory)
    except JobError:
        return []
    names = [RESULT_FILE, SUMMARY_FILE, *REPORT_FILES]
    names += [PARAMETERS_FILE] * bool(build_parameter_rows(result))
    names += [MODEL_FILE] * is_state_file(directory / MODEL_FILE)
    names += ["mean.fits", "std.fits"] * ((result.job.get("simulator") or {}).get("type") == "blackhole")
    return [name for name in names if (directory / name).is_file()]
