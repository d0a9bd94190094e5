"""The Python API: the same jobs as the command line, with callables and arrays in place of files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zoapmc.jobs.job import load_job, parse_job
from zoapmc.result import Result
from zoapmc.runs.loop import run_job

Section = Mapping[str, Any]


def run(
    job: str | Path | Section,
    output: str | Path | None = None,
    *,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> Result:
    """Run a job file, `example:NAME`, or a dict of a job's keys, in which arrays may stand for files.

    Raises `JobError` for a bad job or input, and `RunError` if the run fails.
    """
    parsed = load_job(job) if isinstance(job, str | Path) else parse_job(dict(job), Path.cwd())
    return run_job(
        parsed, Path(output) if output else None, device=device, resume=resume, overwrite=overwrite
    )


def solve(
    simulator: Callable[[Any], Any],
    measurement: ArrayLike,
    *,
    noise_std: float | str | np.ndarray | None = None,
    shape: Sequence[int],
    prior: str | Section,
    bounds: tuple[float, float] | None = None,
    batched: bool = False,
    likelihood: str = "gaussian",
    truth: np.ndarray | None = None,
    seed: int = 0,
    device: str | None = None,
    **sampler: Any,
) -> Result:
    """Return posterior samples of x, where `measurement` is `simulator(x)` plus noise.

    `prior` is a diffusers model's name, or a job's `prior` section. Other keywords are the keys of a job's
    `sampler` section, such as `samples` and `max_queries`; an unknown one is an error.
    """
    job = {
        "unknown": {"shape": shape, "bounds": bounds},
        "simulator": {"type": "python", "function": simulator, "batched": batched},
        "measurement": {"file": np.asarray(measurement), "noise_std": noise_std, "likelihood": likelihood},
        "prior": {"type": "diffusers", "model": prior} if isinstance(prior, str) else dict(prior),
        "sampler": sampler,
        "truth": truth,
        "seed": seed,
    }
    return run(job, device=device)


def sample(
    log_density: Callable[[Any], Any],
    *,
    shape: Sequence[int],
    bounds: tuple[float, float] | None = None,
    batched: bool = False,
    seed: int = 0,
    device: str | None = None,
    **sampler: Any,
) -> Result:
    """Return samples of a continuous density, using only evaluations of its unnormalized `log_density`."""
    job = {
        "unknown": {"shape": shape, "bounds": bounds},
        "target": {"type": "python", "function": log_density, "batched": batched},
        "sampler": sampler,
        "seed": seed,
    }
    return run(job, device=device)
