"""Loading diffusers models, and each family's denoiser against the stock scheduler's own arithmetic."""

import json
import math
import shlex
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
from skimage import data, transform

from zoapmc.errors import JobError, RunError
from zoapmc.spec import validate_spec
from zoapmc_priors import models
from zoapmc_priors.diffusion import DiffusersSpec
from zoapmc_priors.schedules import build_schedule
from zoapmc_simulators.blackhole import sources
from zoapmc_simulators.navier_stokes import fields

CPU = torch.device("cpu")


def save_model(directory, scheduler, nested=False, **changes):
    torch.manual_seed(0)
    settings = {
        "in_channels": 1,
        "out_channels": 1,
        "block_out_channels": (8, 8, 8),
        "down_block_types": ("DownBlock2D",) * 3,
        "up_block_types": ("UpBlock2D",) * 3,
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    unet = diffusers.UNet2DModel(**settings | changes).requires_grad_(False)
    unet.save_pretrained(directory / "unet" if nested else directory)
    scheduler.save_pretrained(directory / "scheduler" if nested else directory)
    return unet


def build_prior(directory, shape=(8, 8), value_range=None, device=CPU, **section):
    section = {"type": "diffusers", "model": ".", "precision": "float32"} | section
    return validate_spec(DiffusersSpec, section, directory, "job").build(shape, value_range, device)


def make_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def compute_rms(x):
    return float(x.square().mean().sqrt())


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("settings", "out_channels", "nested"),
    [
        ({"prediction_type": "epsilon"}, 1, False),
        ({"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}, 1, True),
        ({"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2"}, 1, True),
        ({"variance_type": "learned_range"}, 2, False),
    ],
)
def test_ddpm_family(tmp_path, settings, out_channels, nested):
    scheduler = diffusers.DDPMScheduler(clip_sample=False, **settings)
    unet = save_model(tmp_path, scheduler, nested, out_channels=out_channels)
    prior, x, times = build_prior(tmp_path, (1, 8, 8)), make_noise(3, 1, 8, 8), torch.tensor([0, 137, 700])
    alphas = scheduler.alphas_cumprod[times].double()
    scaled = x * alphas.sqrt().float()[:, None, None, None]
    expected = [
        scheduler.step(unet(z[None], t).sample, t, z[None]) for z, t in zip(scaled, times, strict=True)
    ]
    torch.testing.assert_close(
        prior.denoise(x, ((1 - alphas) / alphas).sqrt()),
        torch.cat([step.pred_original_sample for step in expected]),
        atol=2e-3,
        rtol=1e-3,
    )
    assert prior.sigma_min < 0.011 and 100 < prior.sigma_max <= 160


def test_ddpm_time_is_not_rounded(tmp_path):
    scheduler = diffusers.DDIMScheduler()
    unet, x = save_model(tmp_path, scheduler), make_noise(1, 1, 8, 8)
    sigma = float((1 / scheduler.alphas_cumprod[10:12].double() - 1).prod() ** 0.25)
    expected = x - sigma * unet(x / math.hypot(1, sigma), torch.tensor([10.5])).sample
    torch.testing.assert_close(build_prior(tmp_path).denoise(x[0], sigma), expected[0])


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_edm_family(tmp_path, prediction):
    scheduler = diffusers.EDMEulerScheduler(sigma_data=0.3, prediction_type=prediction)
    unet, x, sigma = save_model(tmp_path, scheduler), make_noise(2, 1, 8, 8), torch.tensor(0.7)
    output = unet(scheduler.precondition_inputs(x, sigma), scheduler.precondition_noise(sigma)).sample
    torch.testing.assert_close(
        build_prior(tmp_path, (1, 8, 8)).denoise(x, 0.7), scheduler.precondition_outputs(x, output, sigma)
    )


def test_ve_family(tmp_path):
    scheduler = diffusers.ScoreSdeVeScheduler(sigma_max=50)
    unet, x = save_model(tmp_path, scheduler, time_embedding_type="fourier"), make_noise(2, 1, 8, 8)
    scheduler.set_timesteps(10)
    scheduler.set_sigmas(10)
    # The stock predictor's last step, from the minimum sigma to zero, equals the denoiser.
    sigma = scheduler.discrete_sigmas[0]
    expected = scheduler.step_pred(
        unet(x, sigma.expand(2)).sample, scheduler.timesteps[-1], x
    ).prev_sample_mean
    prior = build_prior(tmp_path, (1, 8, 8), (10, 30), precision="auto")
    torch.testing.assert_close(prior.denoise(x, float(sigma)), expected)
    assert prior.decode(torch.tensor([0.0, 1.0])).tolist() == [10, 30]
    assert prior.sigma_max == 50


@pytest.mark.parametrize("sides", [(1, 1), (2, 9), (13, 6)])
def test_denoising_is_independent_of_chunk_size_for_any_shape(tmp_path, sides):
    save_model(tmp_path, diffusers.DDPMScheduler())
    prior, x, sigma = build_prior(tmp_path, sides), make_noise(5, *sides), torch.linspace(0.1, 2, 5)
    unchunked = prior.denoise(x, sigma)
    prior.chunk_size = 2
    assert unchunked.shape == x.shape
    torch.testing.assert_close(prior.denoise(x, sigma), unchunked, atol=1e-3, rtol=1e-3)


def test_chunk_size_halves_on_out_of_memory(tmp_path):
    save_model(tmp_path, diffusers.DDPMScheduler())
    prior, x = build_prior(tmp_path), make_noise(12, 8, 8)
    expected, denoiser, max_batch_size = prior.denoise(x, 0.01), prior.denoiser, 4

    def denoise_with_memory_limit(x, sigma):
        if len(x) > max_batch_size:
            raise torch.OutOfMemoryError
        return denoiser(x, sigma)

    prior.denoiser = denoise_with_memory_limit
    torch.testing.assert_close(prior.denoise(x, 0.01), expected)
    max_batch_size = 0
    with pytest.raises(RunError, match="memory"):
        prior.denoise(x, 0.01)


def test_the_default_color_spectrum_ranks_low_frequency_luminance_first(tmp_path):
    save_model(tmp_path, diffusers.DDPMScheduler(), in_channels=3, out_channels=3)
    prior = build_prior(tmp_path, (3, 6, 5))
    spectrum, eye = prior.get_spectrum(), torch.eye(90)
    vectors = spectrum.basis.synthesize(eye)
    torch.testing.assert_close(vectors @ vectors.T, eye)
    torch.testing.assert_close(spectrum.basis.analyze(vectors), eye)
    first = vectors[spectrum.variance.argsort(descending=True)[:5]].reshape(5, 3, 30)
    assert first.std(1).max() < 1e-6 and first[0].std() < 1e-6
    assert prior.decode(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]
    with pytest.raises(JobError, match=r"\[3, height, width\], not \[6, 5, 3\]"):
        build_prior(tmp_path, (6, 5, 3))


def replace_with_pickled_weights(directory):
    (directory / models.WEIGHTS_FILE).rename(directory / "diffusion_pytorch_model.bin")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (replace_with_pickled_weights, "Pickled weights are never read"),
        (lambda f: (f / models.WEIGHTS_FILE).write_bytes(b"version https://git-lfs"), "Cannot use the model"),
        (lambda f: (f / models.SCHEDULER_FILE).unlink(), "no scheduler_config.json"),
        (lambda f: (f / models.CONFIG_FILE).write_text("{"), "Cannot read .*config.json"),
        (
            lambda f: update_json(f / models.SCHEDULER_FILE, _class_name="FlowMatchEulerDiscreteScheduler"),
            "not of the DDPM",
        ),
        (
            lambda f: update_json(f / models.SCHEDULER_FILE, prediction_type="flow_prediction"),
            "flow_prediction",
        ),
        (
            lambda f: update_json(f / models.CONFIG_FILE, _class_name="UNet2DConditionModel"),
            "must be a UNet2DModel",
        ),
        (lambda f: update_json(f / models.CONFIG_FILE, num_class_embeds=10), "class labels"),
        (lambda f: update_json(f / models.CONFIG_FILE, layers_per_block=2), "weights lack"),
        (lambda f: (f / models.INDEX_FILE).write_text('{"vqvae": []}'), "latent space"),
        (lambda f: (f / "zoapmc_prior.json").write_text('{"format_version": 99}'), "update zoapmc"),
    ],
)
def test_an_invalid_model_raises_job_error(tmp_path, damage, message):
    save_model(tmp_path, diffusers.DDPMScheduler())
    damage(tmp_path)
    with pytest.raises(JobError, match=message):
        build_prior(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model_index.json": {"_class_name": "DiTPipeline", "transformer": [], "vae": []}}, "DiTPipeline"),
        (
            {"model_index.json": {"_class_name": "PixelPipeline", "transformer": []}},
            "PixelPipeline with no unet",
        ),
        ({"config.json": {"_class_name": "AutoencoderKL"}}, "it is a AutoencoderKL"),
        (
            {"model_index.json": {"vqvae": []}, "unet/config.json": {"_class_name": "UNet2DModel"}},
            "latent space",
        ),
    ],
)
def test_the_class_is_checked_before_weights_are_downloaded(tmp_path, monkeypatch, files, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    def download(model, revision, allow_patterns):
        assert not any(models.WEIGHTS_STEM in pattern for pattern in allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(JobError, match=message):
        build_prior(tmp_path, model="lab/fields")


def test_scheduler_keys_that_diffusers_ignores_are_applied_or_refused():
    legacy = {"_class_name": "DDPMScheduler", "predict_epsilon": False, "timesteps": 50}
    resaved = legacy | {"prediction_type": "epsilon", "_use_default_values": ["prediction_type"]}
    for schedule in map(build_schedule, (legacy, resaved)):
        assert (schedule.prediction, len(schedule.log_sigmas)) == ("sample", 50)
    with pytest.raises(JobError, match="predict_epsilon"):
        build_schedule(legacy | {"prediction_type": "epsilon"})
    with pytest.raises(JobError, match="PNDMScheduler, would ignore"):
        build_schedule({"_class_name": "PNDMScheduler", "rescale_betas_zero_snr": True})


def resave_weights(directory, **options):
    """Round the weights to float16, save them with `options`, and return the expected denoiser output."""
    unet = diffusers.UNet2DModel.from_pretrained(directory).half()
    unet.save_pretrained(directory)
    expected = build_prior(directory).denoise(make_noise(2, 8, 8), 0.5)
    (directory / models.WEIGHTS_FILE).unlink()
    unet.save_pretrained(directory, **options)
    return expected


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("size", ["1GB", "10KB"])
def test_shards_and_variants_load_from_a_directory_and_from_the_hub(tmp_path, monkeypatch, variant, size):
    source, cache = tmp_path / "source", tmp_path / "cache"
    save_model(source, diffusers.DDPMScheduler())
    expected = resave_weights(source, variant=variant, max_shard_size=size)
    assert (len(list(source.glob("*.safetensors"))) > 1) == (size == "10KB")
    torch.testing.assert_close(build_prior(source).denoise(make_noise(2, 8, 8), 0.5), expected)

    def download(model, revision, allow_patterns):
        assert (model, revision) == ("lab/fields", "v2")
        cache.mkdir(exist_ok=True)
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    spec = validate_spec(
        DiffusersSpec, {"type": "diffusers", "model": "lab/fields", "revision": "v2"}, tmp_path, "job"
    )
    prior = spec.model_copy(update={"precision": "float32"}).build((8, 8), None, CPU)
    torch.testing.assert_close(prior.denoise(make_noise(2, 8, 8), 0.5), expected)
    with pytest.raises(JobError, match="only to a model on the Hugging Face hub"):
        build_prior(source, revision="v2")


def test_the_suggested_command_converts_pickled_weights(tmp_path):
    save_model(tmp_path, diffusers.DDPMScheduler())
    expected = resave_weights(tmp_path, safe_serialization=False)
    with pytest.raises(JobError, match="never read") as error:
        build_prior(tmp_path)
    subprocess.run([sys.executable, *shlex.split(str(error.value).splitlines()[-1])[1:]], check=True)
    torch.testing.assert_close(build_prior(tmp_path).denoise(make_noise(2, 8, 8), 0.5), expected)


def test_names_are_resolved_without_the_network(tmp_path):
    (tmp_path / "brain").mkdir()
    assert models.resolve_model("brain", tmp_path) == "brain"
    assert models.resolve_model("google/ddpm-cifar10-32", tmp_path) == "google/ddpm-cifar10-32"
    for model, message in (
        ("vorticty", "did you mean 'vorticity'"),
        ("brain/old", "no directory"),
        ("./x", "no directory"),
    ):
        with pytest.raises(JobError, match=message):
            build_prior(tmp_path, model=model)
    save_model(tmp_path / "brain", diffusers.DDPMScheduler())
    assert models.resolve_model("brain", tmp_path) == str(tmp_path / "brain")


@pytest.mark.parametrize(
    ("name", "max_relative_error"), [("brain", 0.5), ("vorticity", 0.5), ("blackhole", 0.12)]
)
def test_bundled_priors_denoise_unseen_fields(tmp_path, device, name, max_relative_error):
    rng = torch.Generator().manual_seed(1_000_000)
    truth = {
        "brain": lambda: torch.from_numpy(transform.resize(data.shepp_logan_phantom(), (75, 61)))[None],
        "vorticity": lambda: fields.generate_fields(2, 64, rng),
        "blackhole": lambda: sources.generate_sources(16, 64, rng),
    }[name]().to(device)
    exact, fast = (
        build_prior(tmp_path, tuple(truth.shape[1:]), device=device, model=name, precision=precision)
        for precision in ("float32", "auto")
    )
    clean = exact.encode(truth)
    noisy = clean + 0.1 * make_noise(*clean.shape).to(device)
    error = compute_rms(exact.denoise(noisy, 0.1) - clean)
    assert error < max_relative_error * 0.1
    assert compute_rms(fast.denoise(noisy, 0.1) - clean) == pytest.approx(error, rel=0.01)
    assert torch.equal(fast.denoise(noisy, 0.004), exact.denoise(noisy, 0.004))
    assert 0.5 < float(exact.get_spectrum().variance.mean()) / compute_rms(clean - exact.mean) ** 2 < 2


def test_a_periodic_prior_has_no_boundary_artifact(tmp_path):
    prior = build_prior(tmp_path, (64, 64), model="vorticity")
    x = prior.encode(
        fields.generate_fields(1, 64, torch.Generator().manual_seed(1_000_000))
    ) + 0.2 * make_noise(1, 64, 64)
    shift_error = prior.denoise(x.roll((32, 32), (1, 2)), 0.2).roll((-32, -32), (1, 2)) - prior.denoise(
        x, 0.2
    )
    assert compute_rms(torch.cat([shift_error[:, 0], shift_error[:, :, 0]])) < 0.015


def test_a_hub_model_loads_by_id(tmp_path):
    try:
        models.fetch_model("google/ddpm-cifar10-32")
    except JobError as error:
        pytest.skip(str(error))
    prior = build_prior(tmp_path, (3, 32, 32), model="google/ddpm-cifar10-32", precision="auto")
    clean = prior.encode(torch.from_numpy(transform.resize(data.astronaut(), (32, 32))).movedim(2, 0)[None])
    assert compute_rms(prior.denoise(clean + 0.2 * make_noise(1, 3, 32, 32), 0.2) - clean) < 0.1


@pytest.mark.parametrize(("axis", "shape"), [(0, (3, 8, 12)), (1, (8, 3, 12)), (2, (8, 12, 3))])
def test_slices_of_a_stack_are_independent(tmp_path, axis, shape, device):
    save_model(tmp_path, diffusers.DDPMScheduler())
    stack = build_prior(tmp_path, shape, device=device, slice_axis=axis)
    slice_prior = build_prior(tmp_path, (8, 12), device=device)
    x, levels = make_noise(2, *shape).to(device), torch.tensor([0.1, 2.0], device=device)
    expected = torch.stack([slice_prior.denoise(layer, levels) for layer in x.unbind(1 + axis)], 1 + axis)
    torch.testing.assert_close(stack.denoise(x, levels), expected, atol=2e-3, rtol=1e-3)

    def apply_covariance(prior, values):
        spectrum = prior.get_spectrum()
        coefficients = spectrum.basis.analyze(values.double().flatten(1))
        return spectrum.basis.synthesize(spectrum.variance * coefficients).reshape(values.shape)

    expected = torch.stack([apply_covariance(slice_prior, layer) for layer in x.unbind(1 + axis)], 1 + axis)
    torch.testing.assert_close(apply_covariance(stack, x), expected)


def test_slice_axis_is_rejected_for_a_2d_unknown(tmp_path):
    save_model(tmp_path, diffusers.DDPMScheduler())
    with pytest.raises(JobError, match="unknown of three axes"):
        build_prior(tmp_path, slice_axis=2)
