"""Job identity: the values of a job's keys and the contents of its files, independent of their location."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from zoapmc.blackbox.simulator import SimulatorSpec
from zoapmc.jobs.job import Job

BUDGET_KEYS = ("sampler.max_queries", "sampler.max_time")
REFERENCED_FILE_MARKER = "'s file "
"""In the key of a file that the simulator's own files name."""
FUNCTION_FILE_KEYS = frozenset({"simulator.function's file", "target.function's file"})
"""The keys of a Python file's contents, which may be edited without changing its function's outputs."""


def compute_fingerprint(job: Job) -> dict[str, str]:
    """Return a string for each dotted key that affects the samples, excluding `BUDGET_KEYS`."""
    spec = job.simulator or job.target
    resumable_keys = {
        f"{section}.{key}"
        for section in ("simulator", "target")
        for key in (spec.resumable_keys if spec else ())
    }
    leaves = _iter_leaves(job, "", {*resumable_keys, *BUDGET_KEYS, "sampler.reuse", "truth"})
    return {key: _serialize_leaf(leaf) for key, leaf in leaves} | {"unknown.parts": repr(list(job.parts))}


def list_named_paths(job: Job) -> list[tuple[str, Path]]:
    """Return (key, path) for every file and directory that `job` names."""
    return [(key, leaf) for key, leaf in _iter_leaves(job, "", set()) if isinstance(leaf, Path)]


def _iter_leaves(value: Any, key: str, excluded_keys: set[str]) -> Iterator[tuple[str, Any]]:
    if key in excluded_keys or value is None:
        return
    if isinstance(value, SimulatorSpec):
        yield from (
            (key + REFERENCED_FILE_MARKER + name, path)
            for name, path in value.list_referenced_files().items()
        )
    if isinstance(value, BaseModel):
        # Defaults are left out, so that a key added by a later release does not change the fingerprint.
        fields = type(value).model_fields
        value = {name: entry for name, entry in value if entry != fields[name].default}
    if isinstance(value, dict | list):
        for name, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_leaves(entry, f"{key}.{name}".lstrip("."), excluded_keys)
    elif key.endswith(".function") and isinstance(value, str) and ".py:" in value:
        source, _, name = value.rpartition(":")
        yield from ((f"{key}'s file", Path(source)), (key, name))
    else:
        yield key, value


def _serialize_leaf(leaf: Any) -> str:
    if isinstance(leaf, Path):
        return _compute_digest(leaf)
    return getattr(leaf, "__qualname__", "<callable>") if callable(leaf) else repr(leaf)


def _compute_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or of a directory excluding the output directories inside it."""
    digest = hashlib.sha256()
    output_directories = (
        {marker.parent.parent for marker in path.rglob("run/.zoapmc")} if path.is_dir() else set()
    )
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and output_directories.isdisjoint(file.parents):
            with file.open("rb") as stream:
                digest.update(bytes(file.relative_to(path)) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
