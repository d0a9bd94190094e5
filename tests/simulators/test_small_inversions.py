"""Small instances of the built-in nonlinear problems."""

import numpy as np
import pytest
import torch
from scipy.signal import resample

import zoapmc
from zoapmc.jobs.examples import get_example_directory
from zoapmc_simulators.navier_stokes.fields import generate_fields
from zoapmc_simulators.navier_stokes.solver import evolve_vorticity


@pytest.mark.parametrize("outputs_closures", [False, True])
def test_a_black_hole_is_fitted_by_its_closures(outputs_closures, device):
    directory = get_example_directory("blackhole")
    job = {
        "simulator": {
            "type": "blackhole",
            "field_of_view_uas": 128,
            "flux_jy": 0.6,
            "closures": outputs_closures,
        },
        "measurement": {"file": directory / "observation.csv"},
        "prior": {"type": "diffusers", "model": "blackhole"},
        "sampler": {"samples": 4, "steps": 30},
        "truth": directory / "truth.npy",
    }
    result = zoapmc.run(job, device=str(device))
    assert result.metrics["chi2_closure_phase"] < 2 and result.metrics["chi2_log_closure_amplitude"] < 2
    assert result.metrics["nrmse"] < 0.6 and result.queries < 300


def test_the_initial_vorticity_is_recovered(device):
    fine = generate_fields(1, 64, torch.Generator().manual_seed(7))[0].double().numpy()
    truth = resample(resample(fine, 32, axis=0), 32, axis=1)
    final_field = evolve_vorticity(torch.tensor(truth)[None], 0.5, courant=1)[0].numpy()
    job = {
        "unknown": {"shape": [32, 32]},
        "simulator": {"type": "navier-stokes", "time": 0.5, "stride": 1},
        "measurement": {"file": np.random.default_rng(0).normal(final_field, 0.3), "noise_std": 0.3},
        "prior": {"type": "gaussian-field", "mean": 0, "std": 4.4, "correlation_length": 2},
        "sampler": {"samples": 16, "max_queries": 6000},
        "truth": truth,
    }
    result = zoapmc.run(job, device=str(device))
    assert result.chi2 < 1.3 and result.metrics["nrmse"] < 0.2
    assert 0.7 < result.metrics["spread_over_error"] < 1.3
