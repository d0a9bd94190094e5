"""The job schema, and loading a job from a file."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeInt,
    PrivateAttr,
    SerializeAsAny,
    Tag,
    ValidationInfo,
    model_validator,
)

from zoapmc.blackbox.simulator import SimulatorSpec
from zoapmc.errors import JobError
from zoapmc.formats.arrays import ArrayFile
from zoapmc.formats.yamlfile import parse_yaml, read_yaml
from zoapmc.jobs.examples import get_example_directory
from zoapmc.problem.measurement import MeasurementSpec
from zoapmc.problem.unknown import DEFAULT_PART_NAME, PartSpec, PriorSection, UnknownSpec
from zoapmc.samplers.sampler import SamplerSpec
from zoapmc.spec import Spec, get_base_directory, make_plugin_validator, validate_spec

TruthKey = Annotated[
    Annotated[ArrayFile, Tag("array")] | Annotated[dict[str, float | ArrayFile], Tag("parts")],
    Discriminator(lambda value: "parts" if isinstance(value, dict) and "file" not in value else "array"),
]


class Job(Spec):
    """A validated job. Which sections it needs depends on the command."""

    unknown: UnknownSpec = UnknownSpec()
    simulator: Annotated[SerializeAsAny[SimulatorSpec], make_plugin_validator(SimulatorSpec)] | None = None
    target: (
        Annotated[SerializeAsAny[SimulatorSpec], make_plugin_validator(SimulatorSpec, "zoapmc.targets")]
        | None
    ) = None
    measurement: MeasurementSpec | None = None
    prior: PriorSection | None = None
    sampler: Annotated[SerializeAsAny[SamplerSpec], make_plugin_validator(SamplerSpec)]
    truth: TruthKey | None = None
    seed: Annotated[NonNegativeInt, Field(lt=1 << 63)] = 0
    _directory: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="before")
    @classmethod
    def _set_default_sampler(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("sampler") or {}, dict):
            return data
        is_discrete = isinstance(data.get("unknown"), dict) and data["unknown"].get("categories")
        default = {"type": "discrete-diffusion" if is_discrete else "zo-apmc"}
        return data | {"sampler": default | (data.get("sampler") or {})}

    @model_validator(mode="after")
    def _validate_sections(self, info: ValidationInfo) -> Self:
        self._directory = get_base_directory(info)
        if self.target and (self.simulator or self.measurement or self.prior):
            raise ValueError("'target' cannot be combined with simulator, measurement or prior")
        if self.prior and self.unknown.prior:
            raise ValueError("the prior is given twice, as 'prior' and as 'unknown.prior'")
        return self

    @property
    def directory(self) -> Path:
        """The directory that the job's relative paths are resolved against."""
        return self._directory

    @property
    def parts(self) -> dict[str, PartSpec]:
        """The unknown's parts. A part without a prior inherits the job's."""
        parts = self.unknown.parts or {DEFAULT_PART_NAME: self.unknown}
        return {
            name: part.model_copy(update={"prior": part.prior or self.prior}) for name, part in parts.items()
        }

    @property
    def complex_parts(self) -> frozenset[str]:
        return frozenset(name for name, part in self.parts.items() if part.complex)

    def to_resolved_dict(self) -> dict[str, Any]:
        """Return the job as JSON values, with absolute paths."""
        return self.model_dump(mode="json", exclude_none=True)


def parse_job(data: dict[str, Any], directory: Path, source: str = "job") -> Job:
    """Validate `data`, resolving its paths against `directory`. `source` names the job in error messages."""
    return validate_spec(Job, data, directory, source)


def copy_with_key(data: dict[str, Any], dotted_key: str, value: Any) -> dict[str, Any]:
    """Return a copy of `data` in which `dotted_key`, such as `a.b`, is set to `value`."""
    data = section = copy.deepcopy(data)
    *parents, last = dotted_key.split(".")
    for key in parents:
        if section.get(key) is None:
            section[key] = {}
        section = section[key]
        if not isinstance(section, dict):
            raise JobError(f"Cannot set '{dotted_key}': '{key}' is not a section")
    section[last] = value
    return data


def load_job(source: str | Path, overrides: Iterable[str] = ()) -> Job:
    """Load the job in a YAML file or `example:NAME`, and apply the `a.b=value` `overrides`."""
    is_example = str(source).startswith("example:")
    path = (
        get_example_directory(str(source).removeprefix("example:")) / "job.yaml"
        if is_example
        else Path(source)
    )
    data = read_yaml(path)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise JobError(f"--set takes key=value, such as sampler.samples=16, not '{override}'")
        data = copy_with_key(data, key.strip(), parse_yaml(text, f"The value of --set {key}"))
    return parse_job(data, path.parent, str(source))
