"""A batch file: defaults, a list of jobs, globs and sweeps, expanded into named jobs."""

import glob
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from zoapmc.blackbox.umbridge import strip_credentials
from zoapmc.errors import JobError
from zoapmc.formats.yamlfile import read_yaml
from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.job import Job, parse_job
from zoapmc.spec import Spec, validate_spec

MAX_JOBS = 10_000
SUMMARY = "summary.csv"
SUPERSEDED = "superseded"
RECORD_FILE = "batch-job.json"
_MAX_NAME_BYTES = 200
_WILDCARDS = re.compile(r"[*?]|\[.+?\]")

Keys = dict[str, Any]
Sweep = dict[str, Annotated[list[Any], Field(min_length=1)]]


class BatchSpec(Spec):
    defaults: Keys = Field(default_factory=dict)
    jobs: list[Annotated[Keys, BeforeValidator(lambda v: {"job": v} if isinstance(v, str) else v)]] = Field(
        default=[{}], min_length=1
    )
    sweep: Sweep = Field(default_factory=dict)
    reuse: bool = True
    scheduler: str | None = None


@dataclass(frozen=True)
class Entry:
    """One job of a batch. It is validated lazily, so that an invalid job does not fail the others."""

    name: str
    directory: Path
    """The directory that the job's relative paths are resolved against."""
    layers: tuple[Keys, ...]
    """Each overrides those before it."""
    placeholders: dict[str, str] = field(default_factory=dict)
    """The values of `{stem}` and `{match}`."""
    swept: Keys = field(default_factory=dict)
    error: str = ""
    """The error message if the entry could not be expanded, otherwise empty."""

    def merge_layers(self) -> Keys:
        data: Keys = {}
        for layer in self.layers:
            for dotted, value in layer.items():
                for key in reversed(str(dotted).split(".")):
                    value = {key: value}
                data = _merge_sections(data, value)
        return data

    def make_job(self) -> Job:
        if self.error:
            raise JobError(self.error)
        return parse_job(
            _fill_placeholders(self.merge_layers(), self.placeholders), self.directory, self.name
        )


@dataclass(frozen=True)
class Batch:
    entries: list[Entry]
    reuse: bool
    scheduler: str | None


def load_batch(source: str | Path) -> Batch:
    """Load and expand a batch file, or the one in `example:NAME`."""
    path = _resolve_source(str(source), Path.cwd(), "batch.yaml")
    data = read_yaml(path)
    if misplaced := sorted(data.keys() & Job.model_fields.keys()):
        raise JobError(f"{source}: '{misplaced[0]}' is a key of a job; put it under 'defaults' or 'jobs'")
    spec = validate_spec(BatchSpec, data, path.parent, str(source))
    entries: list[Entry] = []
    for number, keys in enumerate(spec.jobs, 1):
        keys = dict(keys)
        name, job_sweep = keys.pop("name", None), keys.pop("sweep", {})
        try:
            sweep = spec.sweep | TypeAdapter(Sweep).validate_python(job_sweep)
        except ValidationError:
            raise JobError(f"{source}: the 'sweep' of job {number} should give a list for each key") from None
        fallback = f"job-{number}" if len(spec.jobs) > 1 or not sweep else ""
        for entry in _expand_job_files(path.parent, spec.defaults, keys):
            for matched in _expand_measurements(entry, is_named=name is not None):
                if len(entries) + math.prod(map(len, sweep.values())) > MAX_JOBS:
                    raise JobError(f"{source} has more than the limit of {MAX_JOBS:,} jobs; split it")
                entries += _expand_sweep(
                    replace(matched, name=_join_names(name, matched.name) or fallback), sweep
                )
    _check_names(entries, str(source))
    return Batch(entries, spec.reuse, spec.scheduler)


def _resolve_source(source: str, directory: Path, name: str) -> Path:
    is_example = source.startswith("example:")
    return get_example_directory(source.removeprefix("example:")) / name if is_example else directory / source


def _expand_job_files(directory: Path, defaults: Keys, keys: Keys) -> Iterator[Entry]:
    """Yield an entry per job file. As with `--set`, `defaults` and `keys` override the file's keys, and their
    paths are relative to it.
    """
    source = keys.get("job", defaults.get("job"))
    layers = tuple({k: v for k, v in layer.items() if k != "job"} for layer in (defaults, keys))
    if source is None:
        yield Entry("", directory, layers)
        return
    source = str(source)
    default_name = _build_label(source.removeprefix("example:")) if "job" in keys else ""
    for file, name, _ in _expand_glob(source, directory) or [(source, default_name, "")]:
        name = name.removesuffix("-job")
        try:
            path = _resolve_source(file, directory, "job.yaml")
            yield Entry(name, path.parent, (read_yaml(path), *layers))
        except JobError as error:
            yield Entry(name, directory, layers, error=str(error))


def _find_measurement_file(entry: Entry) -> tuple[str, Any]:
    """Return the dotted key that holds the measurement's path, and that path."""
    key, value = "measurement", entry.merge_layers().get("measurement")
    while isinstance(value, dict):
        key, value = f"{key}.file", value.get("file")
    return key, value


def _expand_measurements(entry: Entry, is_named: bool) -> Iterator[Entry]:
    """Yield an entry per file that the measurement's glob matches. An unnamed entry that sets a measurement
    file is named after it.
    """
    key, value = _find_measurement_file(entry)
    if not isinstance(value, str) or entry.error:
        yield entry
        return
    matches = _expand_glob(value, entry.directory)
    if matches is None:
        stem = _strip_extension(Path(value).name)
        has_explicit_file = (
            not is_named and value == _find_measurement_file(replace(entry, layers=entry.layers[-1:]))[1]
        )
        yield replace(
            entry, name=entry.name or (stem if has_explicit_file else ""), placeholders={"{stem}": stem}
        )
    elif not matches:
        yield replace(entry, error=f"No file matches {entry.directory / value}")
    for file, name, match in matches or ():
        placeholders = {"{stem}": _strip_extension(Path(file).name), "{match}": match}
        yield replace(
            entry,
            name=_join_names(entry.name, name),
            layers=(*entry.layers, {key: file}),
            placeholders=placeholders,
        )


def _expand_sweep(entry: Entry, sweep: Keys) -> Iterator[Entry]:
    for choice in itertools.product(*map(enumerate, sweep.values())):
        swept = {key: value for key, (_, value) in zip(sweep, choice, strict=True)}
        redacted = {key: _redact_credentials(value) for key, value in swept.items()}
        labels = [
            f"{key.rpartition('.')[2]}={index + 1 if isinstance(value, dict) else redacted[key]}"
            for key, (index, value) in zip(sweep, choice, strict=True)
        ]
        name = _sanitize_name(",".join(filter(None, [entry.name, *labels])))
        yield replace(entry, name=name, layers=(*entry.layers, swept), swept=redacted)


def _redact_credentials(value: Any) -> Any:
    """Return `value` without URL credentials: swept values appear in directory names and the summary."""
    if isinstance(value, dict):
        return {key: _redact_credentials(item) for key, item in value.items()}
    return strip_credentials(value) if isinstance(value, str) else value


def _expand_glob(pattern: str, directory: Path) -> list[tuple[str, str, str]] | None:
    """Return (file, job name, text matched by wildcards) per match, or None if `pattern` is no glob."""
    wildcards = list(_WILDCARDS.finditer(pattern := str(Path(pattern).expanduser())))
    if not wildcards or (directory / pattern).exists():
        return None
    before, after = pattern[: wildcards[0].start()], pattern[wildcards[-1].end() :]
    found = itertools.islice(glob.iglob(pattern, root_dir=directory, recursive=True), MAX_JOBS + 1)  # noqa: PTH207
    return [
        (file, _build_label(file[before.rfind("/") + 1 :]), file.removeprefix(before).removesuffix(after))
        for file in sorted(found, key=_compute_natural_sort_key)
        if not _is_batch_output(directory / file)
    ]


def _is_batch_output(path: Path) -> bool:
    """Return True if a batch wrote `path`, so that a broad glob does not match earlier results."""
    if path.name == SUMMARY:
        return any(path.parent.glob(f"*/{RECORD_FILE}"))
    return any((directory / RECORD_FILE).exists() for directory in path.parents)


def _compute_natural_sort_key(text: str) -> list[str | int]:
    """Return a key that compares digit sequences numerically, so that 2 sorts before 10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", text))]


def _strip_extension(path: str) -> str:
    return re.sub(r"\.[^./]+$", "", path.removesuffix(".gz"))


def _build_label(path: str) -> str:
    return _strip_extension(path).replace("/", "-")


def _join_names(*names: object) -> str:
    return "-".join(str(name) for name in names if name not in (None, ""))


def _sanitize_name(name: str) -> str:
    """Return a directory name that stays inside the batch's directory and needs no shell quoting."""
    return re.sub(r"[^\w.,=+-]+", "_", name).lstrip(".-") or "job"


def _check_names(entries: list[Entry], source: str) -> None:
    seen = set()
    for entry in entries:
        if entry.name.casefold() in (SUMMARY, SUPERSEDED) or len(entry.name.encode()) > _MAX_NAME_BYTES:
            raise JobError(f"{source}: '{entry.name}' cannot be the name of a job's directory")
        if entry.name.casefold() in seen:
            raise JobError(f"{source}: two jobs are called '{entry.name}'; give each a unique 'name'")
        seen.add(entry.name.casefold())


def _merge_sections(old: Any, new: Any) -> Any:
    """Merge sections key by key, unless their `type` changes. A null removes its key."""
    if not isinstance(new, dict):
        return new
    if not isinstance(old, dict) or ("type" in old and new.get("type", old["type"]) != old["type"]):
        old = {}
    merged = old | {key: _merge_sections(old.get(key), value) for key, value in new.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _fill_placeholders(value: Any, placeholders: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _fill_placeholders(item, placeholders) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_placeholders(item, placeholders) for item in value]
    return (
        re.sub(r"\{\w+\}", lambda m: placeholders.get(m[0], m[0]), value) if isinstance(value, str) else value
    )
