import math

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from zoapmc.blackbox.simulator import Batch
from zoapmc.errors import JobError
from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc_simulators.navier_stokes import fields
from zoapmc_simulators.navier_stokes.solver import evolve_vorticity


@pytest.fixture(scope="module")
def flows():
    return fields.generate_fields(6, 32, torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize("shape", [(16, 16), (15, 21), (32, 12)])
def test_parallel_shear_matches_the_closed_form(shape, device):
    y = torch.arange(shape[1], dtype=torch.float64, device=device).expand(1, *shape) * 2 * math.pi / shape[1]
    time, reynolds = 0.7, 20
    forced = -reynolds / 4 * (1 - math.exp(-16 * time / reynolds)) * torch.cos(4 * y)
    expected = 1 + 3 * math.exp(-4 * time / reynolds) * torch.sin(2 * y) + forced
    torch.testing.assert_close(evolve_vorticity(1 + 3 * torch.sin(2 * y), time, reynolds), expected)


def test_advection_matches_the_closed_form():
    x, y = torch.meshgrid(*[torch.arange(32, dtype=torch.float64) * 2 * math.pi / 32] * 2, indexing="ij")
    w = (x.sin() + (2 * y).sin())[None]
    expected = 1.5 * x.cos() * (2 * y).cos() - 4 * (4 * y).cos()
    torch.testing.assert_close((evolve_vorticity(w, 1e-6, 1e12) - w)[0] / 1e-6, expected, atol=1e-4, rtol=0)


def test_matches_the_reference_solver(data_directory, build_simulator, evaluate_field):
    reference = np.load(data_directory / "flow/kolmogorov_128.npz")
    simulator = build_simulator("navier-stokes", shape=(128, 128))
    for initial, observed in zip(reference["initial"], reference["observed"], strict=True):
        assert np.linalg.norm(
            evaluate_field(simulator, initial.astype("f4")) - observed
        ) < 1e-3 * np.linalg.norm(observed)


def test_a_result_is_independent_of_other_and_failed_batch_rows(flows, build_simulator, device):
    flows = flows.to(device)
    batch = torch.cat([3 * flows[1:3], flows[:1], flows[3:4] * math.nan, 1e6 * flows[4:5]])
    batch_result = build_simulator("navier-stokes", shape=(32, 32), stride=1, precision="float64").evaluate(
        Batch({DEFAULT_PART_NAME: batch})
    )
    torch.testing.assert_close(batch_result.outputs[2:3], evolve_vorticity(flows[:1]), atol=1e-11, rtol=0)
    assert batch_result.outputs[:3].isfinite().all() and batch_result.outputs[3:].isnan().all()
    assert "speed" in batch_result.failure_message


def test_the_output_is_continuous_where_the_step_count_changes(flows):
    """The sweep adds 10% to the speed, and so two steps. Third differences would show a discontinuity."""
    scan = evolve_vorticity(
        flows[0] * torch.linspace(1.5, 1.65, 200, dtype=torch.float64)[:, None, None], 0.5
    )
    first, third = (scan.diff(n, dim=0).flatten(1).norm(dim=1) for n in (1, 3))
    assert (third.max() / first.min()) < 1e-3


def test_autograd_and_single_precision_differences_agree(flows):
    w, direction = flows[:1], 0.045 * flows[1:2] / flows[1].std()
    _, exact = torch.autograd.functional.jvp(evolve_vorticity, w, direction)
    difference = (evolve_vorticity((w + direction).float()) - evolve_vorticity((w - direction).float())) / 2
    assert (difference - exact).norm() < 0.01 * exact.norm()


def test_a_fast_smooth_jet_is_stable():
    y = torch.arange(48) * 2 * math.pi / 48
    noise = torch.randn(1, 48, 48, generator=torch.Generator().manual_seed(0))
    w = 20 * y.sin() + 0.01 * noise
    assert (evolve_vorticity(w, 0.5) - evolve_vorticity(w, 0.5, courant=1)).norm() < 1e-3 * w.norm()


def test_the_generator_writes_plausible_fields_and_overwrites_nothing(tmp_path):
    arguments = [str(tmp_path / "a.npy"), "--count", "3", "--size", "48"]
    assert CliRunner().invoke(fields.main, arguments).exit_code == 0
    stack = np.load(tmp_path / "a.npy")
    assert stack.shape == (3, 48, 48) and 4 < stack.std() < 5.2
    assert CliRunner().invoke(fields.main, arguments).exit_code == 2


@pytest.mark.parametrize("shape", [None, (8, 8), (64,)])
def test_invalid_shapes_are_rejected(build_simulator, shape):
    with pytest.raises(JobError, match=r"unknown\.shape"):
        build_simulator("navier-stokes", shape=shape)
