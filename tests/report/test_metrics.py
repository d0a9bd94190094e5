import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from tests.report.synthetic_results import make_field
from zoapmc.report.metrics import compute_metrics


def score_single_part(samples, truth, peak=None):
    return compute_metrics({"x": samples}, {"x": truth}, {"x": peak})


def test_metrics_match_closed_forms():
    truth = np.full((8, 8), 0.5)
    scores = score_single_part(np.stack([truth + 0.3, truth - 0.1]), truth, peak=1)
    assert scores["psnr"] == pytest.approx(20)
    assert scores["nrmse"] == pytest.approx(0.2)
    assert scores["spread_over_error"] == pytest.approx(np.sqrt(0.08 * 1.5) / 0.1)
    assert scores["ssim"] == pytest.approx((2 * 0.5 * 0.6 + 1e-4) / (0.5**2 + 0.6**2 + 1e-4))


@pytest.mark.parametrize(
    ("shape", "channel_axis"), [((40,), None), ((20, 30), None), ((3, 16, 16), 0), ((8, 9, 10), None)]
)
def test_ssim_matches_scikit_image(shape, channel_axis):
    samples, truth = make_field(shape)
    expected = structural_similarity(
        truth, samples.mean(0), data_range=np.ptp(truth), channel_axis=channel_axis
    )
    assert score_single_part(samples, truth)["ssim"] == pytest.approx(expected)


@given(st.integers(-30, 30))
def test_metrics_are_scale_invariant(power):
    samples, truth = make_field((12, 12))
    assert score_single_part(samples * 10.0**power, truth * 10.0**power) == pytest.approx(
        score_single_part(samples, truth)
    )


def test_masked_elements_are_excluded():
    samples, truth = make_field((20, 20))
    inner = score_single_part(samples[:, 5:], truth[5:])
    samples[:, :5], truth[:5] = np.nan, 1e9
    masked = score_single_part(samples, truth)
    assert masked == pytest.approx(inner | {"ssim": masked["ssim"]})
    assert masked["ssim"] == pytest.approx(inner["ssim"], abs=0.05)


def test_parts_have_equal_weight():
    parts = {"a": np.array([1.2, 1.4]), "b": np.full((2, 50), 1.4e-6), "unscored": np.ones(2)}
    scores = compute_metrics(parts, {"a": np.array(1.0), "b": np.full(50, 1e-6)}, {})
    assert (scores["a.nrmse"], scores["b.nrmse"]) == pytest.approx((0.3, 0.4))
    assert scores["nrmse"] == pytest.approx(np.sqrt((0.09 + 0.16) / 2))
    assert "psnr" not in scores


def test_categorical_metrics():
    samples = np.array([[0, 2, 1, 1], [0, 2, 1, 0], [2, 0, 1, 0]])
    assert score_single_part(samples, np.array([0, 2, 1, 1])) == {"accuracy": 0.75}
    assert score_single_part(samples // 2, np.array([0, 1, 0, 0]))["psnr"] == pytest.approx(10 * np.log10(18))
