import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests.identification.harness import BRAIN, Harness, jpeg
from tests.problems import FIELD_PRIOR, make_smooth_field
from zoapmc.identification.block_codec import detect_block_codec
from zoapmc.models.likelihood_table import tabulate_likelihood

SIDE = 32
TRUTH = (0.3 + 0.3 * make_smooth_field(SIDE)).clip(0, 1)


def read_steps(quality):
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).quantization[0]


def compute_true_likelihoods(table):
    coefficients = table.coordinates.apply(torch.tensor(2 * TRUTH - 1).reshape(1, -1))
    return table.compute_means(coefficients.T[..., None] + torch.tensor([-0.01, 0.01]))


def mask_rows(image, rows):
    masked = np.full_like(image, np.nan)
    masked[rows] = image[rows]
    return masked


@pytest.mark.parametrize("quality", [10, 50])
def test_a_codec_gives_its_quantization_steps(quality, tmp_path):
    harness = Harness.with_fields(lambda x: jpeg(x, quality), SIDE, 0.01, BRAIN, jpeg(TRUTH, quality))
    model = harness.reload(harness.run(detect_block_codec), tmp_path)
    table = tabulate_likelihood(model, harness.problem)
    assert model.stages[2].steps.numpy() * 255 / 2 == pytest.approx(read_steps(quality), rel=0.015)
    assert (compute_true_likelihoods(table) < 0.01).double().mean() < 0.003
    assert table.compute_means(torch.stack([table.lower, table.upper], 1)[:, None]).mean() < 0.4


def test_a_codec_needs_no_training_range():
    harness = Harness.with_fields(lambda x: 255 * jpeg(x), SIDE, 2.5, FIELD_PRIOR, 255 * jpeg(TRUTH))
    model = harness.run(detect_block_codec)
    assert model.stages[2].steps.numpy() * 255 == pytest.approx(read_steps(20), rel=0.015)


@pytest.mark.parametrize(
    ("rows", "form", "max_excluded_fraction"),
    [
        (np.s_[:-1], "image", 0.003),
        (np.s_[:-1], "nan", 0.003),
        (np.s_[:-8], "flat", 0.003),
        # Blocks with clipped pixels and many missing rows have several decodings, of which one is kept.
        (np.s_[3:], "image", 0.02),
        (np.s_[::2], "flat", 0.02),
        (np.s_[::2], "nan", 0.02),
    ],
    ids=str,
)
def test_a_codec_with_missing_rows_is_learned(rows, form, max_excluded_fraction):
    def simulate(x):
        return {"image": jpeg(x)[rows], "flat": jpeg(x)[rows].ravel(), "nan": jpeg(x)}[form]

    data = mask_rows(jpeg(TRUTH), rows) if form == "nan" else simulate(TRUTH)
    harness = Harness.with_fields(simulate, SIDE, 0.01, BRAIN, data)
    model = harness.run(detect_block_codec)
    assert model.stages[2].steps.numpy() * 255 / 2 == pytest.approx(read_steps(20), rel=0.015)
    assert harness.query_count < 270
    likelihoods = compute_true_likelihoods(tabulate_likelihood(model, harness.problem))
    assert (likelihoods < 0.01).double().mean() < max_excluded_fraction


def test_an_unobserved_block_has_a_flat_likelihood():
    harness = Harness.with_fields(lambda x: jpeg(x)[:-8], SIDE, 0.01, BRAIN, jpeg(TRUTH)[:-8])
    table = tabulate_likelihood(harness.run(detect_block_codec), harness.problem)
    edges = torch.linspace(-8, 8, 17, dtype=torch.float64).expand(SIDE**2, 1, -1)
    observed, unobserved = table.compute_means(edges).split([SIDE * (SIDE - 8), SIDE * 8])
    assert unobserved.min() > 0.99
    assert observed.amin(2).max() < 1e-6
