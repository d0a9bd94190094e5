"""Helpers shared by the benchmarks."""

import argparse
import json
import sys
import types
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from zoapmc_simulators.navier_stokes.fields import generate_fields
from zoapmc_simulators.navier_stokes.solver import evolve_vorticity

HELD_OUT_SEED = 2_000_000
"""No prior was trained on fields from this seed or a later one."""
NOISELESS_NOISE_STD = 0.03
"""The noise_std that a job declares for a noiseless flow."""


def build_parser(description, *paths):
    """Return a parser with positional `paths`, and the options common to all benchmarks."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name in paths:
        parser.add_argument(name, type=Path)
    parser.add_argument("--quick", action="store_true", help="a small run that only shows that it works")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="where the JSON goes")
    return parser


class ResultTable:
    """Rows of results, printed as they are added and saved to a JSON file."""

    def __init__(self, output_directory, name):
        output_directory.mkdir(parents=True, exist_ok=True)
        self.path, self.rows = output_directory / f"{name}.json", []

    def add(self, **row):
        self.rows.append(row)
        self.path.write_text(json.dumps(self.rows, indent=1, default=float))
        entries = (
            f"{k} {v:.4g}" if isinstance(v, float | np.floating) else f"{k} {v}" for k, v in row.items()
        )
        print(", ".join(entries), flush=True)

    def get_column(self, name, **where):
        return [row[name] for row in self.rows if name in row and where.items() <= row.items()]


def collect_metrics(result):
    return {"queries": result.queries, "seconds": result.seconds, "chi2": result.chi2} | result.metrics


def import_inversebench(checkout, module):
    """Import `module` from the InverseBench `checkout`, with its logging service disabled."""
    sys.path.insert(0, str(checkout.resolve()))
    sys.modules["wandb"] = types.SimpleNamespace(run=None)
    try:
        return import_module(module)
    finally:
        del sys.modules["wandb"]


def make_flow_job(size, case, noise, device, **simulator_settings):
    """Return the job that recovers a held-out vorticity field."""
    simulator_settings = {"time": 1.0, "stride": 2} | simulator_settings
    truth = generate_fields(1, size, torch.Generator().manual_seed(HELD_OUT_SEED + case)).double()
    final_field = (
        evolve_vorticity(truth.to(device), simulator_settings["time"], courant=1)[
            0, :: simulator_settings["stride"], :: simulator_settings["stride"]
        ]
        .cpu()
        .numpy()
    )
    return {
        "unknown": {"shape": [size, size]},
        "simulator": {"type": "navier-stokes", **simulator_settings},
        "measurement": {
            "file": np.random.default_rng(case).normal(final_field, noise),
            "noise_std": noise or NOISELESS_NOISE_STD,
        },
        "prior": {"type": "diffusers", "model": "vorticity"},
        "truth": truth[0].numpy(),
        "seed": case,
    }


def make_blackhole_job(file, truth=None, **simulator_settings):
    return {
        "simulator": {"type": "blackhole", "field_of_view_uas": 128, "flux_jy": 0.6, **simulator_settings},
        "measurement": {"file": file},
        "prior": {"type": "diffusers", "model": "blackhole"},
        "truth": truth,
    }


def write_observation(image, coverage, output_directory, seed):
    """Write a synthetic observation with station errors, by `zoapmc simulate --noise`; return its path."""
    from zoapmc.jobs.job import parse_job
    from zoapmc.runs.simulation import simulate

    source, output = output_directory / f"source{seed}.npy", output_directory / f"observation{seed}.csv"
    np.save(source, image)
    simulate(
        parse_job(make_blackhole_job(coverage) | {"seed": seed}, Path.cwd()), source, output, True, "cpu"
    )
    return output
