import h5py
import pytest
import torch

import zoapmc
from zoapmc.blackbox.python import load_function
from zoapmc.errors import JobError
from zoapmc.jobs.examples import get_example_directory
from zoapmc.jobs.job import load_job
from zoapmc.runs.loop import run_job
from zoapmc_priors.models import BUNDLED_DIRECTORY
from zoapmc_priors.vq import VQSpec


def test_held_out_digits_have_high_probability_and_low_reconstruction_error(data_directory, device):
    prior = VQSpec(type="vq", model="mnist").build_discrete((28, 28), None, (0, 255), device)
    with h5py.File(data_directory / "mnist.h5") as file:
        images = torch.from_numpy(file["images"][-200:]).to(device)[:, None].float()
    latents = prior.autoencoder.encode(torch.nn.functional.pixel_unshuffle(images / 127.5 - 1, 7)).latents
    codes = prior.autoencoder.quantize(latents)[2][2].view(-1, 16)
    assert (prior.decode(codes) - images.flatten(1)).square().mean().sqrt() < 36
    assert prior.log_prob(codes).mean() > -27


def test_the_posterior_contains_diverse_sevens():
    settings = ["simulator.function=classifier.py:seven", "sampler.max_queries=8000", "sampler.updates=120"]
    result = run_job(load_job("example:mnist", [*settings, "sampler.samples=64"]))
    directory = get_example_directory("mnist")
    misfits = load_function(f"{directory}/classifier.py:seven", directory)(result.samples)
    assert result.samples.shape == (64, 28, 28)
    assert (misfits < 0.7).mean() > 0.7
    assert result.std.max() > 0.3


def test_the_bundle_is_under_a_megabyte():
    assert sum(path.stat().st_size for path in (BUNDLED_DIRECTORY / "mnist").rglob("*")) < 1e6


@pytest.mark.parametrize(
    ("unknown", "prior", "message"),
    [
        ({"shape": [32, 32]}, {"type": "vq", "model": "mnist"}, r"images of \[28, 28\]"),
        ({"shape": [28, 28]}, {"type": "vq", "model": "digits"}, "bundled"),
        ({"shape": [28, 28], "categories": 8}, {"type": "vq", "model": "mnist"}, "leave out"),
        ({"shape": [4]}, {"type": "potts"}, "needs unknown.categories"),
        ({"shape": [4], "categories": 3}, {"type": "potts", "weights": [1, 2]}, "3 categories"),
        ({"shape": [4], "categories": 2}, {"type": "gaussian-field", "correlation_length": 2}, "continuous"),
    ],
)
def test_a_prior_incompatible_with_the_unknown_raises_job_error(unknown, prior, message):
    with pytest.raises(JobError, match=message):
        zoapmc.run({"unknown": unknown, "prior": prior, "sampler": {"type": "discrete-diffusion"}})
