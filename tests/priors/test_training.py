"""`zoapmc prior train`, from an array file or a recipe to a directory that stock diffusers loads."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from click.testing import CliRunner
from diffusers import EDMEulerScheduler, UNet2DModel
from hypothesis import given
from hypothesis import strategies as st

import zoapmc_configs
from zoapmc.commands import main
from zoapmc.formats.yamlfile import read_yaml
from zoapmc.spec import validate_spec
from zoapmc_priors.diffusion import DiffusersSpec
from zoapmc_priors.gaussian_field import GaussianFieldSpec
from zoapmc_priors.metadata import PriorMetadata
from zoapmc_priors.models import WEIGHTS_FILE, list_bundled_names
from zoapmc_priors.training import augment, statistics
from zoapmc_priors.training.recipe import Augment, Recipe
from zoapmc_priors.training.stacks import TrainingData
from zoapmc_priors.training.trainer import CHECKPOINT_FILE, Trainer

CPU = torch.device("cpu")
MINIMAL_RECIPE = {"data": "stack.npy", "widths": [8], "batch_cells": 512, "steps": 6}
FIELD = GaussianFieldSpec(type="gaussian-field", mean=300, std=20, correlation_length=[6, 2]).build(
    (8, 8), None, CPU
)


def make_rng(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("stack.npy", FIELD.decode(FIELD.draw(400, make_rng())).numpy())


def make_trainer(output="prior", device=CPU, resume=False, **changes):
    return Trainer(MINIMAL_RECIPE | changes, Path(), "recipe", Path(output), device, resume)


def run_train_command(*arguments, **changes):
    Path("recipe.yaml").write_text(yaml.safe_dump(MINIMAL_RECIPE | changes))
    return CliRunner().invoke(main, ["prior", "train", "recipe.yaml", "-o", "prior", *arguments])


def load_prior(shape):
    return DiffusersSpec(type="diffusers", model="prior", precision="float32").build(shape, None, CPU)


def test_the_trained_denoiser_is_near_optimal_and_matches_diffusers(device):
    make_trainer(device=device, widths=[16], steps=150, batch_cells=1024, learning_rate=0.01).run()
    prior, truth = load_prior((8, 8)), FIELD.decode(FIELD.draw(200, make_rng(1)))
    noisy = truth + 8 * torch.randn(truth.shape, generator=make_rng(2))
    sigma = 8 / float(prior.scale)
    denoised = prior.denoise(prior.encode(noisy), sigma)
    best = FIELD.decode(FIELD.denoise(FIELD.encode(noisy), 8 / 20))
    assert (prior.decode(denoised) - truth).norm() < 1.15 * (best - truth).norm()

    unet, scheduler = UNet2DModel.from_pretrained("prior"), EDMEulerScheduler.from_pretrained("prior")
    x, sigma = prior.encode(noisy).float()[:, None], torch.tensor(sigma)
    output = unet(scheduler.precondition_inputs(x, sigma), scheduler.precondition_noise(sigma)).sample
    torch.testing.assert_close(scheduler.precondition_outputs(x, output, sigma)[:, 0], denoised.float())

    # The recorded spectrum matches the fields' anisotropy, in the basis for non-periodic boundaries.
    recorded = prior.get_spectrum().variance * (prior.scale / 20) ** 2
    vectors = prior.get_spectrum().basis.synthesize(torch.eye(64).double())
    exact = (FIELD.apply_covariance(vectors.reshape(-1, 8, 8)).flatten(1) * vectors).sum(1)
    assert prior.metadata.basis == "cosines"
    assert (recorded / exact).log().abs().mean() < 0.25


def test_training_from_an_array_file_needs_no_recipe():
    np.savez("two.npz", other=np.zeros(3), colour=np.random.default_rng(0).integers(0, 256, (5, 3, 4, 6)))
    Path("prior").mkdir()
    command = "prior train two.npz --key colour -o prior --minutes 0.0001 --flip --range 0 255 --resume"
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
    assert Path("prior/samples.png").read_bytes().startswith(b"\x89PNG")
    assert "physical values 0 and 255" in Path("prior/README.md").read_text()
    assert (Path("prior") / WEIGHTS_FILE).stat().st_mode == Path("prior/README.md").stat().st_mode
    assert load_prior((3, 7, 7)).value_range == (0, 255)


def test_an_interrupted_run_resumes_to_the_same_weights():
    def interrupt(status):
        if status.step == 3:
            raise KeyboardInterrupt

    make_trainer("whole").run()
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        make_trainer().run(interrupt)
    steps = []
    make_trainer(resume=True, steps=None).run(lambda status: steps.append(status.step))
    assert steps == [4, 5, 6]
    assert (Path("prior") / WEIGHTS_FILE).read_bytes() == (Path("whole") / WEIGHTS_FILE).read_bytes()


def test_an_existing_prior_requires_overwrite_or_resume():
    assert run_train_command().exit_code == 0
    before = {path: path.read_bytes() for path in Path("prior").iterdir()}
    for result, message in (
        (run_train_command(), "--overwrite"),
        (run_train_command("--resume", "--seed", "1"), "different seed"),
    ):
        assert result.exit_code == 2 and message in result.output
    stack = np.load("stack.npy")
    np.save("other.npy", stack[::-1])
    assert "different data" in run_train_command("--resume", data="other.npy").output
    assert before == {path: path.read_bytes() for path in Path("prior").iterdir()}

    assert run_train_command("--resume", "--steps", "8").exit_code == 0
    assert PriorMetadata.read(Path("prior")).training["steps"] == 8
    (Path("prior") / CHECKPOINT_FILE).write_bytes(b"cut short")
    assert "not a readable" in run_train_command("--resume").output
    assert run_train_command("--overwrite", centre=300, periodic=True).exit_code == 0
    assert load_prior((8, 8)).encode(torch.tensor([300.0])).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("stack", "changes", "message"),
    [
        (np.ones((8, 8)), {}, "[count, height, width]"),
        (np.ones((4, 32, 32, 3)), {}, "The count comes first"),
        (np.ones((1, 8, 8)), {}, "one field"),
        (np.ones((4, 8, 8)), {}, "nothing to learn"),
        (np.ones((4, 8, 8), complex), {}, "complex"),
        (np.full((4, 8, 8), np.nan), {}, "field 0 holds NaN"),
        (None, {"range": [0, 1]}, "values go from"),
        (None, {"data": "absent.npy"}, "absent.npy"),
        (None, {"step": 3}, "did you mean 'steps'"),
        (None, {"widths": [12]}, "multiple of 8"),
    ],
)
def test_invalid_input_is_rejected_before_any_output_is_written(stack, changes, message):
    if stack is not None:
        np.save("stack.npy", stack)
    result = run_train_command(**changes)
    assert result.exit_code == 2 and message in result.output
    assert not Path("prior").exists()


def test_draws_follow_the_weights_and_never_include_held_out_fields():
    np.save("stack.npy", np.arange(20.0)[:, None, None] * np.ones((20, 6, 12)))
    np.save("weights.npy", np.r_[0, 1, 3, np.zeros(16), 100])
    section = {"data": {"fields": "stack.npy", "weights": "weights.npy", "sizes": [8]}, "crop": 6}
    (view,) = TrainingData(validate_spec(Recipe, section, Path(), "recipe"), CPU).views
    drawn = (view.draw(make_rng()) * view.scale + view.center).round()
    assert drawn.shape[1:] == (1, 4, 6)
    assert drawn.unique().tolist() == [1, 2]
    assert float(drawn.mean()) == pytest.approx(1.75, abs=0.08)
    assert (view.get_validation_fields(9) * view.scale + view.center).round().unique().tolist() == [19]


@given(st.integers(4, 40), st.integers(4, 40))
def test_every_resampling_method_preserves_a_constant(old, new):
    matrices = augment.build_resampling_matrices(old, new)
    torch.testing.assert_close(matrices.sum(2), torch.ones(len(matrices), new))
    torch.testing.assert_close(matrices[0].sum(0), torch.full((old,), new / old))


def test_symmetry_augmentations_preserve_values():
    x, random = (
        torch.randn(1, 1, 8, 8, generator=make_rng()).expand(200, -1, -1, -1),
        augment.BatchRandom(200, make_rng()),
    )
    rotated = augment.augment_geometry(x, Augment(mirror=True, turn=1), 1, random)
    assert len(rotated.unique(dim=0)) == 8
    unwarped = augment.augment_geometry(x, Augment(rotation=30, zoom=(0.5, 2), elastic=0.1), 0, random)
    torch.testing.assert_close(unwarped, x)
    rolled = augment.roll_randomly(x, (1, 4), random).unique(dim=0)
    assert torch.equal(rolled, torch.cat([x[:1].roll(step, 3) for step in (0, 2, 4, 6)]).unique(dim=0))


def test_the_best_weights_are_kept_and_divergence_is_reported(monkeypatch):
    run, errors = make_trainer(steps=120, batch_cells=64), iter([0.1, 0.2, 0.3])
    monkeypatch.setattr(
        statistics,
        "compute_denoising_errors",
        lambda _, __, levels=statistics.VALIDATION_SIGMAS: torch.full([len(levels)], next(errors, 1.0)),
    )
    averages = {}
    metadata = run.run(lambda status: averages.update({status.step: run.optimizer.state["average"].clone()}))
    saved = torch.cat([p.flatten() for p in UNet2DModel.from_pretrained("prior").parameters()])
    assert metadata.training["best_step"] < 60
    assert torch.equal(saved.half(), averages[metadata.training["best_step"]].half())

    errors = iter([np.nan])
    result = run_train_command("--overwrite")
    assert result.exit_code == 1 and "diverged" in result.output


def test_each_bundled_prior_is_listed_and_matches_its_recipe():
    listing = CliRunner().invoke(main, "prior list").output
    assert list_bundled_names() == ["blackhole", "brain", "vorticity"]
    for name in list_bundled_names():
        path = Path(zoapmc_configs.__file__).parent / "training" / f"{name}.yaml"
        recipe = validate_spec(Recipe, read_yaml(path), path.parent, name)
        prior = DiffusersSpec(type="diffusers", model=name).build((64, 64), None, CPU)
        assert name in listing
        assert (prior.value_range, prior.metadata.periodic) == (recipe.range, recipe.periodic)
        assert tuple(prior.denoiser.unet.config.block_out_channels) == recipe.widths


def test_two_runs_cannot_share_an_output_directory():
    first = make_trainer()
    for arguments in ([], ["--overwrite"], ["--resume"]):
        second = run_train_command(*arguments)
        assert second.exit_code == 2 and "Another run is training" in second.output
    first.run()
    assert run_train_command("--resume", "--seed", "1").exit_code == 2
    assert run_train_command("--overwrite").exit_code == 0
