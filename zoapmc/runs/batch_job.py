"""One job of a batch and its directory: whether it is finished, resumable or changed."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from zoapmc.blackbox.reproducibility import SimulatorChangedError
from zoapmc.errors import JobError
from zoapmc.formats.atomic import replace_atomically
from zoapmc.formats.results import RESULT_FILE, SUMMARY_FILE
from zoapmc.jobs.batch_file import RECORD_FILE, SUPERSEDED, Entry
from zoapmc.jobs.fingerprint import compute_fingerprint, list_named_paths
from zoapmc.jobs.job import Job
from zoapmc.runs.budget import Budget, can_extend, get_budget
from zoapmc.runs.layout import MODEL_FILE
from zoapmc.runs.loop import run_job
from zoapmc.runs.output_directory import OutputDirectory
from zoapmc.samplers.sampler import ProgressCallback

_SCRIPT_SUFFIXES = (".py", ".sh", ".r", ".m", ".jl", ".pl")


class Record(BaseModel):
    """The identity of the job in a directory, stored there as JSON. The aliases are the keys of format 1."""

    format_version: Literal[1] = 1
    job: dict[str, str]
    result_inputs: dict[str, str] = Field(
        validation_alias=AliasChoices("result_inputs", "others"), serialization_alias="others"
    )
    """Digests of inputs that affect the result but do not invalidate a checkpoint."""
    budget: Budget
    source_job: str | None = Field(
        default=None, validation_alias=AliasChoices("source_job", "donor"), serialization_alias="donor"
    )
    """The job whose saved model was passed as `sampler.reuse`."""
    is_finished: bool = False


@dataclass(frozen=True)
class Task:
    """Holds only plain values, so that it can be sent to a cluster's worker."""

    entry: Entry
    directory: Path
    record: Record
    model_cache_key: str | None
    """Equal for jobs that can share a saved model. None if this job reuses no model of the batch."""

    @classmethod
    def from_entry(cls, entry: Entry, output: Path, reuse: bool) -> "Task":
        job = entry.make_job()
        keys = compute_fingerprint(job)
        record = Record(job=keys, result_inputs=_fingerprint_result_inputs(job), budget=get_budget(job))
        # The sampler's keys are included, so that a sweep over them compares runs without model reuse.
        shared_prefixes = (
            "simulator.",
            "unknown.",
            "prior.",
            "sampler.",
            "measurement.mask",
            "measurement.holdout",
        )
        excluded_keys = ("sampler.samples", "sampler.verify")
        model_cache_key = sorted(
            item
            for item in keys.items()
            if item[0].startswith(shared_prefixes) and item[0] not in excluded_keys
        )
        can_reuse = reuse and job.simulator and not job.sampler.reuse
        cache_key = json.dumps([str(job.directory), model_cache_key, record.budget]) if can_reuse else None
        return cls(entry, output / entry.name, record, cache_key)

    @property
    def prior(self) -> str:
        return str([value for key, value in self.record.job.items() if "prior" in key.split(".")])

    @property
    def simulator_key(self) -> str:
        """Equal for jobs that run the same code."""
        keys = [item for item in self.record.job.items() if item[0].startswith(("simulator", "target"))]
        return json.dumps([str(self.entry.make_job().directory), keys])

    @property
    def has_model(self) -> bool:
        return (self.directory / MODEL_FILE).exists()

    def is_done(self) -> bool:
        old = self._read_record()
        return bool(old and old.is_finished and old.budget == self.record.budget and self._can_continue(old))

    def read_summary(self) -> dict[str, Any]:
        """Return the result's summary, with the job whose model it reused as `model_from`."""
        summary: dict[str, Any] = json.loads((self.directory / SUMMARY_FILE).read_bytes())
        record = self._read_record() if summary["diagnostics"].get("model_reused") else None
        return summary | {"model_from": record and record.source_job}

    def run(
        self, source_job: str | None, device: str | None, on_progress: ProgressCallback | None = None
    ) -> None:
        """Run or resume the job, passing the saved model of `source_job` as `sampler.reuse`."""
        old, job = self._read_record(), self.entry.make_job()
        if not old and any(self.directory.glob("[!.]*")):
            raise JobError(f"{self.directory} exists and was not created by a batch. Use another directory.")
        if old and not self._can_continue(old):
            self._archive_directory()
        if old and OutputDirectory(self.directory).checkpoint_file.exists():
            source_job = old.source_job
        if source_job and (source := self.directory.with_name(source_job)).is_dir():
            job = job.model_copy(update={"sampler": job.sampler.model_copy(update={"reuse": source})})
        self._save_record(source_job, is_finished=False)
        try:
            run_job(job, self.directory, device=device, resume=True, on_progress=on_progress)
        except SimulatorChangedError:
            self._archive_directory()
            self._save_record(source_job, is_finished=False)
            run_job(job, self.directory, device=device, on_progress=on_progress)
        self._save_record(source_job, is_finished=True)

    def recheck_result(self, device: str | None) -> bool:
        """Return True if the simulator reproduces the finished job's outputs, or else archive the job."""
        try:
            run_job(self.entry.make_job(), self.directory, device=device, resume=True)
        except SimulatorChangedError:
            self._archive_directory()
            return False
        return True

    def _can_continue(self, old: Record) -> bool:
        """Return True if the run that `old` describes is this job's. If finished, its budget must not have
        decreased.
        """
        new = self.record
        if old.job != new.job:
            return False
        if not old.is_finished:
            return True
        has_files = all((self.directory / name).exists() for name in (RESULT_FILE, SUMMARY_FILE))
        if old.result_inputs != new.result_inputs or not has_files:
            return False
        summary, limits = self.read_summary(), list(zip(old.budget, new.budget, strict=True))
        if any(old_limit and new_limit and new_limit < old_limit for old_limit, new_limit in limits):
            return False
        has_added_limit = any(new_limit and not old_limit for old_limit, new_limit in limits)
        spent, is_verified = (summary["queries"], summary["seconds"]), summary.get("verdict") == "verified"
        return not has_added_limit or can_extend(old.budget, new.budget, spent, is_verified)

    def _archive_directory(self) -> None:
        """Move an existing result or checkpoint under `SUPERSEDED`, so that it is never overwritten."""
        run = OutputDirectory(self.directory)
        if run.has_result or run.checkpoint_file.exists():
            archive = self.directory.with_name(SUPERSEDED)
            archive.mkdir(exist_ok=True)
            candidates = (archive / f"{self.directory.name}.{number}" for number in count(1))
            with run.lock():
                self.directory.rename(next(candidate for candidate in candidates if not candidate.exists()))

    def _read_record(self) -> Record | None:
        path = self.directory / RECORD_FILE
        try:
            return Record.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError:
            raise JobError(f"{path} is corrupt, or from a newer zoapmc. Move its directory.") from None

    def _save_record(self, source_job: str | None, is_finished: bool) -> None:
        record = self.record.model_copy(update={"source_job": source_job, "is_finished": is_finished})
        self.directory.mkdir(exist_ok=True)
        with replace_atomically(self.directory / RECORD_FILE) as path:
            path.write_text(record.model_dump_json(indent=1, by_alias=True), encoding="utf-8")


def _fingerprint_result_inputs(job: Job) -> dict[str, str]:
    """Return digests of the truth, the simulator's program, and prior weights in a local directory."""
    result_inputs = {
        key: _compute_file_digest(path) for key, path in list_named_paths(job) if key.startswith("truth.")
    }
    truth = job.model_dump(include={"truth"}, exclude_defaults=True)
    result_inputs["truth"] = json.dumps(truth, default=lambda path: "")
    for argument in _iter_program_files(getattr(job.simulator or job.target, "command", [])):
        result_inputs[argument] = _compute_file_digest(
            job.directory / argument.replace("{job_dir}", str(job.directory))
        )
    for name, part in job.parts.items():
        if (model := Path(getattr(part.prior, "model", ""))).is_absolute():
            result_inputs[f"prior.{name}"] = " ".join(
                map(_compute_file_digest, sorted(model.rglob("*.safetensors")))
            )
    return result_inputs


def _compute_file_digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _iter_program_files(command: list[Any]) -> Iterator[str]:
    """Yield each command's executable and scripts. Other arguments may be files that the program writes."""
    for arguments in command if command and isinstance(command[0], list) else [command]:
        yield from (
            argument
            for i, argument in enumerate(arguments)
            if not i or argument.lower().endswith(_SCRIPT_SUFFIXES)
        )
