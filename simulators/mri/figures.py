"""The reconstruction beside the zero-filled image."""

import numpy as np
from matplotlib.figure import Figure
from skimage.metrics import mean_squared_error

from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.result import Result


def plot_comparison(result: Result) -> Figure:
    """Plot the mask and images: the middle slice of a stack, and the magnitudes of complex images."""
    truth, mean = result.truth.get(DEFAULT_PART_NAME), result.parts[DEFAULT_PART_NAME].mean(0)
    to_real = np.abs if np.iscomplexobj(mean) else np.real
    images = {"Zero-filled": result.details["zero_filled"], "Posterior mean": to_real(mean)}
    if truth is not None and "psnr" in result.metrics:
        errors = {name: mean_squared_error(to_real(truth), image) for name, image in images.items()}
        peak = result.metrics["psnr"] + 10 * np.log10(np.mean(abs(mean - truth) ** 2))  # As in the summary.
        images = {f"{name}, {peak - 10 * np.log10(errors[name]):.1f} dB": x for name, x in images.items()}
        images["Truth"] = to_real(truth)
    middle = len(mean) // 2 if mean.ndim == 3 else ...
    images = {title: image[middle] for title, image in images.items()}
    vmax = np.quantile(list(images.values())[-1], 0.999)
    figure = Figure(figsize=(3.2 * (len(images) + 1), 3.5), layout="constrained")
    first, *others = figure.subplots(1, len(images) + 1)
    mask = result.details["mask"][middle]
    first.imshow(mask, cmap="gray", vmin=0, vmax=1)
    first.set_title(f"Sampled k-space, {mask.mean():.0%}")
    for axes, (title, image) in zip(others, images.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=0, vmax=vmax)
        axes.set_title(title)
    for axes in figure.axes:
        axes.set_axis_off()
    return figure
