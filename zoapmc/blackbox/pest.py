"""`type: pest`: a complete job from a PEST control file, run in the same way as `type: command`."""

import shlex
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from zoapmc.blackbox.command import CommandRunner, Commands, resolve_commands
from zoapmc.blackbox.deck import Deck
from zoapmc.blackbox.outputs import OutputFile, OutputReader
from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.interface import FilePair, ModelInterface
from zoapmc.blackbox.pest_files.lines import normalize_path
from zoapmc.blackbox.pest_files.observations import build_observation
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.blackbox.pest_files.prior import PestPrior
from zoapmc.blackbox.pest_files.templates import read_templates
from zoapmc.blackbox.pest_files.uncertainty import list_matrix_files
from zoapmc.blackbox.program import ProgramSpec
from zoapmc.blackbox.runner import Runner
from zoapmc.blackbox.simulator import Simulator, SimulatorContext
from zoapmc.errors import JobError
from zoapmc.prior import PriorSpec
from zoapmc.problem.labels import Labels
from zoapmc.problem.measurement import MeasurementSpec, Observation
from zoapmc.problem.parameters import ParameterTable
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.spec import JobPath, Shape, validate_spec


class PestSpec(ProgramSpec):
    reads_measurement: ClassVar[bool] = True
    needs_measurement: ClassVar[bool] = False

    control: JobPath
    command: Commands | None = None
    """Replaces the control file's model command, which is run by the shell."""

    def list_referenced_files(self) -> dict[str, Path]:
        control = PestControlFile(self.control)
        interface, directory = ModelInterface(control), control.directory
        options = filter(None, map(control.options.get_option, ("parcov", "ies_par_en")))
        prior_paths = [directory / normalize_path(option.value) for option in options]
        pest_paths = [directory / pair.pest_file for pair in interface.inputs + interface.outputs]
        paths = [*control.table_paths, *pest_paths, *prior_paths]
        with suppress(JobError):  # The job may replace a prior whose files are missing or invalid.
            for path in prior_paths:
                paths += list_matrix_files(path, control) if path.suffix.lower() == ".unc" else ()
        return {str(path).removeprefix(f"{directory}/"): path for path in paths if path.is_file()}

    def describe_execution(self) -> list[str]:
        lines = map(shlex.join, self.command) if self.command else PestControlFile(self.control).commands
        return [*lines, *super().describe_execution()]

    def build(self, context: SimulatorContext) -> Simulator:
        control = PestControlFile(self.control)
        parameters = PestParameters(control)
        observation = build_observation(control, context.measurement_spec or MeasurementSpec())
        prior, shape = PestPrior(control, parameters), (len(parameters.names),)
        bounds = prior.compute_bounds()
        ModelInterface(control)  # Records as used what `create_runner` reads, possibly in another process.
        control.unused += ["* model command line"] * bool(self.command and control.commands)
        simulator = super().build(
            replace(
                context,
                shapes=context.shapes or {DEFAULT_PART_NAME: shape},
                output_shape=observation.data.shape,
            )
        )

        def select_prior(job_prior: PriorSpec | None, prior_shape: Shape) -> PriorSpec:
            """Return the prior, and update the notes: what is unused depends on the job's prior."""
            spec = prior.select_prior(job_prior, prior_shape)
            simulator.notes = _describe_data_set(control, parameters, observation)
            return spec

        simulator.shape, simulator.observation = shape, observation
        simulator.parameters = ParameterTable(
            parameters.names, parameters.groups, parameters.is_log, *bounds, select_prior
        )
        simulator.measured_mask = control.observations.get_numbers("weight") > 0
        simulator.notes = _describe_data_set(control, parameters, observation)
        return simulator

    def create_runner(self, context: SimulatorContext) -> Runner:
        control = PestControlFile(self.control)
        interface, parameters = ModelInterface(control), PestParameters(control)
        inputs = [_make_run_file(pair, control).file for pair in interface.inputs]
        rendered = dict(zip(inputs, read_templates(interface, parameters, context.shapes), strict=True))
        files = [_make_run_file(pair, control, interface.find_pest_file(pair)) for pair in interface.outputs]
        outputs = OutputReader(files, Labels(control.observations.names))
        interface.configure_instructions(list(outputs.instructions.values()))
        deck = Deck(control.directory, [], rendered, [file.file for file in files], context.work_directory)
        if not (
            commands := self.command or [_make_shell_command(line, control) for line in control.commands]
        ):
            raise JobError(
                f"{self.control} has no '* model command line'. Add one, or give simulator.command."
            )
        return CommandRunner(
            self,
            context,
            resolve_commands(commands, context.job_directory, control.directory),
            deck,
            outputs,
            {},
        )


def _describe_data_set(
    control: PestControlFile, parameters: PestParameters, observation: Observation
) -> list[str]:
    """Return the notes for the user: the size of the problem, and what is not used."""
    assert observation.limits is not None
    weights, inequality_count = control.observations.get_numbers("weight"), np.less(*observation.limits).sum()
    summary = (
        f"{control.path.name} has {len(parameters.names):,} adjustable parameters, and "
        f"{(weights > 0).sum():,} of its {len(weights):,} observations have weight."
    )
    summary += f" Inequalities among them: {inequality_count:,}." * bool(inequality_count)
    unused = control.list_unused()
    return [summary, *[f"Not used: {'; '.join(unused)}."] * bool(unused)]


def _make_run_file(pair: FilePair, control: PestControlFile, instructions: Path | None = None) -> OutputFile:
    keys = {"file": pair.model_file, "instructions": instructions}
    return validate_spec(OutputFile, keys, control.directory, f"{pair.line.path}, line {pair.line.number}")


def _make_shell_command(line: str, control: PestControlFile) -> list[str]:
    """Return the arguments that run the command `line` in a shell.

    PEST on Windows finds a program in the control file's directory by its bare name, so `./` is prefixed to
    it.
    """
    program = line.split()[0]
    is_local = not shutil.which(program) and "/" not in program and (control.directory / program).is_file()
    return ["sh", "-c", f"./{line}" if is_local else line]
