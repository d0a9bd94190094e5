"""The image on the sky, the coverage, and the fit to the closure quantities."""

import numpy as np
import torch
from matplotlib.figure import Figure

from zoapmc.problem.unknown import DEFAULT_PART_NAME
from zoapmc.result import Fit, Parts, Result

from .closures import Closures, wrap_angle


def plot_sky(result: Result) -> Figure:
    pixel = float(result.details["pixel_uas"])
    mean = result.parts[DEFAULT_PART_NAME].mean(0)
    images = {"Aligned mean": mean, "Standard deviation": np.asarray(result.std)}
    images |= {"Truth": result.truth[DEFAULT_PART_NAME]} if result.truth else {}
    figure = Figure(figsize=(3.9 * (len(images) + 1), 3.6), layout="constrained")
    *panels, coverage = figure.subplots(1, len(images) + 1)
    north, east = np.array(mean.shape) * pixel / 2
    for axes, (title, image) in zip(panels, images.items(), strict=True):
        mappable = axes.imshow(
            1e3 * image / pixel**2, cmap="afmhot", vmin=0, extent=(east, -east, -north, north)
        )
        axes.set(title=title, xlabel="East (µas)", ylabel="North (µas)")
        figure.colorbar(mappable, label="mJy / µas²", shrink=0.8)
    uv = result.details["uv"] / 1e9
    coverage.plot(*np.vstack([uv, -uv]).T, ".", markersize=3)
    coverage.set(title="Coverage", xlabel="u (Gλ)", ylabel="v (Gλ)", aspect="equal")
    coverage.invert_xaxis()
    return figure


def plot_closure_fits(fit: Fit, details: Parts) -> Figure:
    """Plot the closure data and the verified samples' values against the perimeter of each loop."""
    loops = details["triangles"], details["quadrangles"]
    closures = Closures(torch.tensor(loops[0]), torch.tensor(loops[1]), bool(details["closures_inside"]))
    phases, amplitudes_and_flux = closures.extract_quantities(
        torch.tensor(np.vstack([fit.data, fit.outputs]))
    )
    phases = wrap_angle(phases[:1]) + wrap_angle(phases - phases[:1])
    panels = {
        "Closure phase (°)": (phases.rad2deg(), np.degrees(details["phase_std"]).clip(max=180)),
        "Log closure amplitude": (amplitudes_and_flux[:, :-1], details["log_amplitude_std"].clip(max=3)),
    }
    lengths = np.hypot(*details["uv"].T) / 1e9
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, rows, (label, (values, std)) in zip(figure.subplots(1, 2), loops, panels.items(), strict=True):
        perimeter = lengths[rows].sum(1)
        axes.errorbar(perimeter, values[0].numpy(), std, fmt="o", color="0.55", ms=3, lw=0.7, label="Data")
        axes.plot(
            np.tile(perimeter, len(values) - 1), values[1:].flatten(), "C3.", ms=2, zorder=3, label="Samples"
        )
        axes.set(xlabel="Perimeter (Gλ)", ylabel=label)
    figure.axes[0].legend()
    return figure
