"""`type: command`: one process per query, in a temporary working directory, with input and output files."""

import shlex
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from zoapmc.blackbox.deck import Deck, RunFile, RunPath, get_companion_paths
from zoapmc.blackbox.fixed_width import FieldFormatError
from zoapmc.blackbox.launcher import Workspace
from zoapmc.blackbox.outputs import OutputFile, OutputReader
from zoapmc.blackbox.program import (
    Arguments,
    ProgramSpec,
    expand_placeholders,
    get_job_placeholders,
    resolve_program,
)
from zoapmc.blackbox.rendering import RenderedFile
from zoapmc.blackbox.runner import (
    Failure,
    InputRows,
    Outcome,
    OutputRequirements,
    Runner,
    make_timeout_failure,
)
from zoapmc.blackbox.seeds import compute_query_seed
from zoapmc.blackbox.simulator import SimulatorContext
from zoapmc.errors import JobError
from zoapmc.problem.labels import Labels
from zoapmc.problem.measurement import MeasurementSpec
from zoapmc.spec import JobPath, Spec, format_suggestion


def _to_command_list(value: Any) -> Any:
    return value if isinstance(value, list) and value and isinstance(value[0], list) else [value]


class PartFile(Spec):
    """A value under `inputs`: the name of a part, and optionally the keys of an array file."""

    part: str
    key: str | None = None
    dtype: str | None = None
    order: Annotated[str, Field(pattern="^[CF]$")] = "C"


def _to_part_file(value: Any) -> Any:
    return {"part": value} if isinstance(value, str) else value


OutputKey = Annotated[
    Annotated[OutputFile, Tag("one")] | Annotated[list[OutputFile], Field(min_length=1), Tag("several")],
    Discriminator(lambda value: "several" if isinstance(value, list) else "one"),
]
Commands = Annotated[list[Arguments], BeforeValidator(_to_command_list)]


class CommandSpec(ProgramSpec):
    command: Commands
    input: RunFile | None = None
    """The file for the entire unknown. Several parts are concatenated into one vector."""
    output: OutputKey
    """Several files are concatenated in order."""
    inputs: dict[RunPath, Annotated[PartFile, BeforeValidator(_to_part_file)]] = Field(default_factory=dict)
    template: JobPath | None = None
    render: list[RunPath] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        names = [*([self.input.file] if self.input else []), *self.inputs, *self.render]
        if not names:
            raise ValueError("give 'input', 'inputs' or 'render', so that the program receives the unknown")
        seen_paths: set[PurePosixPath] = set()
        for name in [*names, *{file.file for file in self.outputs}]:
            if name in seen_paths:
                raise ValueError(f"'{name}' is named twice among input, inputs, render and output")
            seen_paths |= get_companion_paths(name)
        if not self.input and any("{input}" in argument for command in self.command for argument in command):
            raise ValueError("the command uses {input}, but there is no key 'input'")
        return self

    @property
    def outputs(self) -> list[OutputFile]:
        return self.output if isinstance(self.output, list) else [self.output]

    def create_runner(self, context: SimulatorContext) -> Runner:
        deck, files = self.create_deck(context), {"input": self.input, "output": self.outputs[0]}
        return CommandRunner(
            self,
            context,
            resolve_commands(self.command, context.job_directory, self.template),
            deck,
            OutputReader(self.outputs, self._read_labels(context.measurement_spec)),
            {name: file.file for name, file in files.items() if file},
        )

    def _read_labels(self, section: MeasurementSpec | None) -> Labels:
        """Return the labels of the measurement `section`. Its time column defaults to the output's."""
        times = [file.time for file in self.outputs if file.time is not None]
        if not (section and section.file and section.file[0].file.exists()):
            if times:
                raise JobError(
                    "simulator.output: 'time' needs a measurement whose table has a column of times"
                )
            return Labels()
        if times and section.time is None:
            if not isinstance(times[0], str):
                raise JobError("measurement.time is missing: name the column of the observed times")
            section = section.model_copy(update={"time": times[0]})
        return section.read_labels()

    def describe_execution(self) -> list[str]:
        return [*map(shlex.join, self.command), *super().describe_execution()]

    def create_deck(self, context: SimulatorContext) -> Deck:
        parts = list(context.shapes)
        if self.template and not self.template.is_dir():
            raise JobError(f"simulator.template: {self.template} is not a directory.")
        arrays = [(self.input, parts)] if self.input else []
        for name, file in self.inputs.items():
            if file.part not in parts:
                hint = format_suggestion(file.part, parts)
                raise JobError(f"simulator.inputs: '{file.part}' is not a part of the unknown; {hint}")
            arrays.append((RunFile(file=name, **file.model_dump(exclude={"part"})), [file.part]))
        source = self.template or context.job_directory
        rendered = {name: RenderedFile(source / name, context.shapes) for name in self.render}
        if complex_parts := [
            part
            for template_file in rendered.values()
            for part in template_file.parts & context.complex_parts
        ]:
            raise JobError(
                f"simulator.render: '{complex_parts[0]}' is complex. Give it a file under 'inputs'."
            )
        written_parts = set().union(
            *(names for _, names in arrays), *(template_file.parts for template_file in rendered.values())
        )
        if missing := [part for part in parts if part not in written_parts]:
            raise JobError(
                f"simulator: the part '{missing[0]}' never reaches the program. "
                "Name it under 'inputs', or in a file under 'render'."
            )
        return Deck(
            self.template, arrays, rendered, [file.file for file in self.outputs], context.work_directory
        )


def resolve_commands(
    commands: list[list[str]], job_directory: Path, template: Path | None
) -> list[list[str]]:
    """Return `commands` with the job's placeholders expanded and each program's path resolved."""
    return [
        # A later command may run a program that an earlier one builds in the working directory.
        arguments
        if step and arguments[0].startswith("./") and not (job_directory / arguments[0]).exists()
        else resolve_program(arguments, job_directory, template)
        for step, arguments in enumerate(
            expand_placeholders(arguments, get_job_placeholders(job_directory)) for arguments in commands
        )
    ]


class CommandRunner(Runner):
    """Runs `commands` for each query. `paths` maps placeholders to files in the working directory."""

    def __init__(
        self,
        spec: ProgramSpec,
        context: SimulatorContext,
        commands: list[list[str]],
        deck: Deck,
        outputs: OutputReader,
        paths: dict[str, PurePosixPath],
    ) -> None:
        self._commands, self.deck, self.outputs, self._paths = commands, deck, outputs, paths
        self._timeout, self._seed = spec.timeout, context.seed
        self._launcher = spec.create_launcher(context)

    def run(
        self, rows: InputRows, query_indices: list[int], expected: OutputRequirements
    ) -> Iterator[list[Outcome]]:
        workspace, seed = Workspace(self._launcher), compute_query_seed(self._seed, query_indices[0])
        try:
            self.deck.write(workspace.directory, rows, seed)
            failure = self._execute(workspace, str(seed))
            workspace.stop_and_close()
            outcome = failure or self.outputs.read(workspace.directory, expected)
            if isinstance(outcome, Failure):
                outcome = workspace.add_diagnostics(outcome)
        except FieldFormatError as error:
            outcome = Failure(str(error), has_invalid_values=True)
        finally:
            workspace.remove()
        yield [outcome]

    def close(self) -> None:
        self._launcher.close()

    def _execute(self, workspace: Workspace, seed: str) -> Failure | None:
        values = {name: str(workspace.directory / path) for name, path in self._paths.items()} | {
            "seed": seed
        }
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        for arguments in self._commands:
            if failure := workspace.start(expand_placeholders(arguments, values), {"ZOAPMC_SEED": seed}):
                return failure
            status = workspace.wait(deadline)
            if status is None:
                return make_timeout_failure(self._timeout)
            if status:
                return Failure(f"The program {workspace.describe_exit()}.")
        return None
