"""The command that writes generated fields to a file, as training data for a prior."""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor

from zoapmc.errors import JobError
from zoapmc.numerics.devices import choose_device, compute_chunk_rows


def build_stack_command(
    generate: Callable[[int, int, torch.Generator], Tensor], summary: str
) -> click.Command:
    @click.command(help=summary, context_settings={"show_default": True})
    @click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
    @click.option("--count", type=click.IntRange(min=1), default=1000)
    @click.option("--size", type=click.IntRange(min=16), default=64, help="Pixels along each side.")
    @click.option("--seed", default=0)
    @click.option("--device", default="auto")
    def command(output: Path, count: int, size: int, seed: int, device: str) -> None:
        if output.suffix != ".npy" or output.exists() or not output.parent.is_dir():
            raise click.UsageError(f"{output} must be a new .npy file in an existing directory")
        try:
            rng = torch.Generator(choose_device(device)).manual_seed(seed)
        except JobError as error:
            raise click.UsageError(str(error)) from None
        stack = torch.empty(count, size, size)
        for chunk in stack.split(compute_chunk_rows(size * size, rng.device)):
            chunk.copy_(generate(len(chunk), size, rng))
        np.save(output, stack.numpy())

    return command
