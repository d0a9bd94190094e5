"""Every sampler under an emulated CUDA device, in a worker process that isolates the patches to torch."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir

import numpy as np
import pytest
import torch

import zoapmc
from tests.emulated_cuda import EmulatedCuda, patch_torch
from tests.problems import FIELD_PRIOR, WHITE_NOISE_PRIOR, make_smooth_field
from tests.runs.processes import CONTEXT

pytestmark = pytest.mark.xdist_group("emulated_cuda")

IMAGE = make_smooth_field(12)
BRAIN = {"type": "diffusers", "model": "brain"}
MIXTURE = {"type": "gaussian-mixture", "file": "mixture.npz"}
TRAINING_KEYS = {"updates": 8, "batch": 8, "chains": 8, "width": 16, "samples": 16}


def build_inversion(forward, truth, prior=WHITE_NOISE_PRIOR, **sampler):
    """Return a job whose data are `forward`, a batched function of tensors, at `truth`."""
    truth = torch.tensor(truth, dtype=torch.float64)
    return {
        "unknown": {"shape": list(truth.shape)},
        "simulator": {"type": "python", "function": forward, "batched": True, "tensors": True},
        "measurement": {"file": forward(truth[None])[0].numpy(), "noise_std": 0.1},
        "prior": prior,
        "sampler": {"samples": 8} | sampler,
    }


def build_target(unknown, target, **sampler):
    return {"unknown": unknown, "target": target, "sampler": sampler}


def subsample(x):
    return x[:, ::2]


ISING = {"shape": [3, 3], "categories": 2}, {"type": "ising", "beta": 0.3}
QUADRATIC = {"type": "python", "function": lambda x: -x.square().sum(1) / 2, "batched": True}
JOBS = {
    "linear": build_inversion(subsample, IMAGE, FIELD_PRIOR),
    "small nonlinear": build_inversion(lambda x: x + 0.3 * x.flip(1) ** 2, [0.5, 1.0], max_queries=60),
    "large nonlinear": build_inversion(
        lambda x: (x + 0.2 * x.flip(1) * x.roll(1, 2))[:, ::3, ::3], IMAGE, FIELD_PRIOR, max_queries=200
    ),
    "chain": build_inversion(lambda x: (x + x.roll(1, 1)).tanh(), IMAGE, FIELD_PRIOR, max_queries=200),
    "network prior": build_inversion(subsample, 0.4 + 0.1 * make_smooth_field(16), BRAIN, samples=2, steps=4),
    "page": build_inversion(torch.tanh, [0.5, 1.0], estimator="page", steps=10, p=0.5),
    "fors posterior": build_inversion(torch.tanh, [0.5, 1.0], type="fors", max_queries=400),
    "fors target": build_target({"shape": [2]}, QUADRATIC, type="fors", samples=8, max_queries=5000),
    "fors prior": {"unknown": {"shape": [2]}, "prior": MIXTURE, "sampler": {"type": "fors", "samples": 4}},
    "discrete-diffusion": build_target(*ISING, **TRAINING_KEYS),
    "discrete-bridge": build_target(
        *ISING, type="discrete-bridge", source="source.npy", rounds=2, steps=2, **TRAINING_KEYS
    ),
    "prior alone": {"unknown": {"shape": [16, 16]}, "prior": BRAIN, "sampler": {"samples": 2, "steps": 4}},
}
MISPLACED = {
    "mixes devices": lambda x: x + torch.ones(2),
    "converts a CUDA tensor": lambda x: x.numpy(),
    "has a generator of another device": lambda x: x.normal_(generator=torch.Generator()),
}


def run_emulated(keys):
    """Return the device that the job `keys` reports, and its violations."""
    with EmulatedCuda() as emulation:
        result = zoapmc.run(keys, device="cuda")
    return result.diagnostics["device"], dict(emulation.violations)


def run_named_job(name, directory):
    with chdir(directory):
        np.savez("mixture.npz", weights=[0.5, 0.5], means=[[0, 0], [1, 1]], covariances=[np.eye(2)] * 2)
        np.save("source.npy", np.random.default_rng(0).integers(2, size=(16, 3, 3)))
        return run_emulated(JOBS[name])


def run_with_misplaced_tensor(error):
    def forward(x):
        MISPLACED[error](x.clone())
        return x

    return run_emulated(build_inversion(forward, [0.5, 1.0], estimator="page", steps=2))


@pytest.fixture(scope="module")
def worker():
    with ProcessPoolExecutor(1, CONTEXT, patch_torch) as executor:
        yield executor


@pytest.mark.parametrize("name", JOBS)
def test_no_tensor_is_misplaced(worker, name, tmp_path):
    device, violations = worker.submit(run_named_job, name, tmp_path).result()
    assert device.startswith("cuda") and not violations


@pytest.mark.parametrize("error", MISPLACED)
def test_a_misplaced_tensor_is_detected(worker, error):
    _, violations = worker.submit(run_with_misplaced_tensor, error).result()
    (violation,) = violations
    assert error in violation and "test_emulated_cuda.py" in violation
