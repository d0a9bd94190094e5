"""eht-imaging as an oracle. It is GPL, so it runs in an environment of its own: see ZOAPMC_EHTIM_PYTHON."""

import os
import subprocess

import numpy as np
import pytest
import torch

from zoapmc.problem.measurement import view_as_real_rows
from zoapmc_simulators.blackhole.images import to_fits

ORACLE = """
import ehtim, numpy as np
image = ehtim.image.load_fits("image.fits")
ehtim.obsdata.load_uvfits(PATH).avg_coherent(600).save_uvfits("coverage.uvfits")
coverage = ehtim.obsdata.load_uvfits("coverage.uvfits")
image.rf, image.mjd = coverage.rf, coverage.mjd
seen = image.observe_same_nonoise(coverage, ttype="direct")
seen.save_uvfits("seen.uvfits")
phases = seen.c_phases(count="max", ang_unit="rad")
amplitudes = seen.c_amplitudes(count="max", ctype="logcamp", debias=False)
np.savez("closures.npz", phases=[phases["cphase"], phases["sigmacp"]],
         amplitudes=[amplitudes["camp"], amplitudes["sigmaca"]])
"""


def test_visibilities_and_closures_match(tmp_path, data_directory, build_telescope, evaluate_field, truth):
    python = os.environ.get("ZOAPMC_EHTIM_PYTHON")
    if not python:
        pytest.skip("ZOAPMC_EHTIM_PYTHON does not name a Python that has eht-imaging")
    path = data_directory / "eht/SR1_M87_2017_101_lo_hops_netcal_StokesI.uvfits"
    (tmp_path / "image.fits").write_bytes(to_fits(truth, 2.0, build_telescope(path).position))
    subprocess.run([python, "-c", f"PATH = {str(path)!r}{ORACLE}"], cwd=tmp_path, check=True)

    simulator = build_telescope(tmp_path / "seen.uvfits", average="none", noise_floor=0, uv_min=0)
    output = evaluate_field(simulator, truth)
    np.testing.assert_allclose(output[:-1], simulator.fitted.value, atol=1e-6)
    phases, amplitudes_and_flux = simulator.closures.extract_quantities(
        view_as_real_rows(torch.tensor(output)[None])
    )
    expected = np.load(tmp_path / "closures.npz")
    for values, std, name, invariant in [
        (phases[0], simulator.likelihood.std[0], "phases", np.cos),
        (amplitudes_and_flux[0, :-1], simulator.likelihood.std[1][:-1], "amplitudes", np.abs),
    ]:
        # Each closure quantity matches one of eht-imaging's, up to the direction of its loop.
        distance = np.abs(invariant(values.numpy())[:, None] - invariant(expected[name][0]))
        distance += np.abs(std.numpy()[:, None] / expected[name][1] - 1)
        assert len(values) > 100 and distance.min(1).max() < 1e-4
