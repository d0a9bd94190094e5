"""Metrics of samples against a ground truth. The slow library imports are deferred until one is scored."""

import math

import numpy as np

from zoapmc.result import Parts

_SSIM_WINDOW_SIZE = 7
_MAX_CHANNELS = 4


def compute_metrics(parts: Parts, truth: Parts, peaks: dict[str, float | None]) -> dict[str, float]:
    """Return metrics of the sample mean against `truth`, over unmasked elements; omit undefined ones.

    `peaks` holds the width of each part's declared range; without one, the range of its truth is used. With
    several parts, each has its own `PART.METRIC`, and the unprefixed names pool them with equal weights.
    """
    scores = {name: _score_part(parts[name], value, peaks.get(name)) for name, value in truth.items()}
    if len(parts) == 1:
        return next(iter(scores.values()), {})
    part_scores = {f"{name}.{key}": value for name, part in scores.items() for key, value in part.items()}
    keys = dict.fromkeys(key for part in scores.values() for key in part)
    return {
        key: _pool_metric(key, [part[key] for part in scores.values() if key in part]) for key in keys
    } | part_scores


def compute_mode(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's most frequent category, and the fraction of `samples` that have it."""
    mode, mode_fraction = np.zeros_like(samples[0]), np.zeros(samples.shape[1:])
    for category in np.unique(samples):
        frequency = (samples == category).mean(0)
        mode, mode_fraction = (
            np.where(frequency > mode_fraction, category, mode),
            np.maximum(frequency, mode_fraction),
        )
    return mode, mode_fraction


def _pool_metric(key: str, values: list[float]) -> float:
    """Return the mean of the parts' `values` of the metric `key`.

    Errors pool in quadrature: relative to the truth for `nrmse`, and to the std for `spread_over_error`.
    """
    power = {"nrmse": 2, "spread_over_error": -2}.get(key, 1)
    with np.errstate(divide="ignore"):
        return float(np.mean(np.array(values) ** power) ** (1 / power))


def _score_part(samples: np.ndarray, truth: np.ndarray, peak: float | None) -> dict[str, float]:
    import torch
    from torchmetrics.functional import normalized_root_mean_squared_error
    from torchmetrics.functional.image import peak_signal_noise_ratio

    if np.iscomplexobj(samples):
        return _score_complex(samples, truth, peak)
    mean, truth = np.asarray(samples.mean(0, dtype=float)), np.asarray(truth, float)
    valid = np.isfinite(mean) & np.isfinite(truth)
    if not valid.any():
        return {}
    scores = {}
    if samples.dtype.kind in "biu":
        scores["accuracy"] = float((compute_mode(samples)[0] == truth)[valid].mean())
        if max(samples.max(), truth[valid].max()) > 1:
            return scores  # The mean is meaningless with more than two categories.
        peak = 1.0
    estimate, target = torch.tensor(mean[valid]), torch.tensor(truth[valid])
    if peak := peak or float(np.ptp(truth[valid])):
        scores["psnr"] = float(peak_signal_noise_ratio(estimate / peak, target / peak, data_range=1.0))
        scores |= _compute_ssim(mean / peak, truth / peak, valid)
    if scale := float(target.abs().max()):
        # The library divides the RMS error by the truth's norm, so multiply by the square root of the count.
        ratio = normalized_root_mean_squared_error(estimate / scale, target / scale, normalization="l2")
        scores["nrmse"] = float(ratio) * math.sqrt(len(target))
    if len(samples) > 1 and (error := np.mean((mean - truth)[valid] ** 2)):
        variance = np.asarray(samples.var(0, ddof=1, dtype=float))[valid].mean()
        scores["spread_over_error"] = math.sqrt(variance * (1 + 1 / len(samples)) / error)
    return scores


def _score_complex(samples: np.ndarray, truth: np.ndarray, peak: float | None) -> dict[str, float]:
    """Return metrics with errors as distances in the complex plane, and SSIM of the magnitudes."""
    peak = peak or float(np.nanmax(abs(truth)))
    # An element's squared error is twice the mean over its two components.
    pairs = [np.stack([a.real, a.imag], -1) for a in (samples, truth)]
    scores = _score_part(pairs[0], pairs[1], peak / math.sqrt(2))
    magnitudes = np.asarray(abs(samples.mean(0))), np.asarray(abs(truth))
    if "ssim" in scores:
        scores |= _compute_ssim(magnitudes[0] / peak, magnitudes[1] / peak, np.isfinite(sum(magnitudes)))
    return scores


def _compute_ssim(mean: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> dict[str, float]:
    """Return the SSIM over spatial axes. Axes no longer than `_MAX_CHANNELS` are channels, and averaged."""
    from skimage.metrics import structural_similarity

    spatial_axes = [axis for axis, size in enumerate(truth.shape) if size > _MAX_CHANNELS]
    if not spatial_axes:
        return {}
    sizes = [truth.shape[axis] for axis in spatial_axes]
    fill = truth[valid].mean()
    mean, truth, valid = (
        np.moveaxis(array, spatial_axes, range(len(spatial_axes))).reshape(*sizes, -1)
        for array in (np.where(valid, mean, fill), np.where(valid, truth, fill), valid)
    )
    window = _SSIM_WINDOW_SIZE if min(sizes) >= _SSIM_WINDOW_SIZE else 5
    _, ssim_map = structural_similarity(
        truth, mean, win_size=window, data_range=1, channel_axis=-1, full=True
    )
    interior = (slice(window // 2, -(window // 2)),) * len(spatial_axes)
    return {"ssim": float(ssim_map[interior][valid[interior]].mean())} if valid[interior].any() else {}
