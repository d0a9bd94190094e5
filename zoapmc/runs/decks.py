"""Exporting a result's samples as simulator input decks, and looking up their parameter names."""

import shutil
from contextlib import closing
from pathlib import Path

import torch

from zoapmc.blackbox.command import CommandRunner, CommandSpec
from zoapmc.blackbox.pest import PestSpec
from zoapmc.blackbox.pest_files.control import PestControlFile
from zoapmc.blackbox.pest_files.parameters import PestParameters
from zoapmc.blackbox.seeds import compute_query_seed
from zoapmc.errors import JobError
from zoapmc.formats.parameters import get_parameter_names
from zoapmc.jobs.job import Job
from zoapmc.result import Result
from zoapmc.runs.output_directory import OutputDirectory
from zoapmc.runs.scenario import build_simulator_context, select_inputs


def write_decks(result: Result, job: Job, output: Path) -> None:
    """Write the simulator's working directory for each sample. `output` is created once all are complete."""
    spec, (context, _) = job.simulator, build_simulator_context(job, result, torch.device("cpu"))
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise JobError(f"{output} already exists. Decks need a new or empty directory.")
    if isinstance(spec, CommandSpec):
        deck, inputs, model_directory = (
            spec.create_deck(context),
            select_inputs(result, context),
            spec.template,
        )
    elif isinstance(spec, PestSpec):
        with closing(spec.build(context)) as simulator, closing(spec.create_runner(context)) as runner:
            assert isinstance(runner, CommandRunner)
            deck, inputs, model_directory = (
                runner.deck,
                select_inputs(result, context, simulator),
                spec.control.parent,
            )
    else:
        raise JobError("Only a simulator of type command or pest has model files to write as decks")
    count, output = len(next(iter(inputs.values()))), output.resolve()
    staging = output.with_name(f".partial-{output.name}")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        for row in range(count):
            (directory := staging / f"sample-{row:0{len(str(count - 1))}}").mkdir(parents=True)
            deck.write(
                directory,
                {name: values[row : row + 1] for name, values in inputs.items()},
                compute_query_seed(job.seed, row),
            )
        if model_directory and output.is_relative_to(
            model_directory.resolve()
        ):  # so that later runs do not copy the decks
            OutputDirectory(staging).create_work_directory()
        if output.exists():
            output.rmdir()
        staging.rename(output)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def get_element_names(result: Result) -> dict[str, list[str]]:
    """Return element names by part, from a PEST control file. A part is a parameter, a group or all."""
    if names := get_parameter_names(result):
        return dict.fromkeys(result.parts, names)
    simulator = result.job.get("simulator") or {}
    if simulator.get("type") != "pest":
        return {}
    parameters = PestParameters(PestControlFile(Path(simulator["control"])))
    return {
        part: [part.lower()]
        if part.lower() in parameters.names
        else [
            name
            for name, group in zip(parameters.names, parameters.groups, strict=True)
            if group == part.lower()
        ]
        for part in result.parts
    }
