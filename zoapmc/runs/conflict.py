"""Prior-data conflicts. The posterior may still be correct, so they do not affect the verdict."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from zoapmc.prior import GaussianPrior
from zoapmc.problem.measurement import Measurement
from zoapmc.problem.parameters import ParameterPart
from zoapmc.problem.unknown import Part, Unknown

FALSE_POSITIVE_RATE = 1e-3
"""The family-wise error rate over the elements of the unknown, or over the observations."""
MAX_REPORTED_CONFLICTS = 10
MIN_DRAWS = 8
MAX_DRAWS = 1000
MAX_DRAWN_VALUES = 2_000_000


def _compute_threshold(draw_count: int, comparison_count: int) -> float:
    """Return the Bonferroni threshold for a z-score whose std is estimated from `draw_count` draws."""
    return float(
        -special.stdtrit(draw_count - 1, FALSE_POSITIVE_RATE / comparison_count / 2)
        * (1 + 1 / draw_count) ** 0.5
    )


def _select_outliers(z_scores: np.ndarray, threshold: float) -> list[int]:
    order = np.argsort(-np.abs(z_scores), kind="stable")[:MAX_REPORTED_CONFLICTS]
    return [int(index) for index in order if abs(z_scores[index]) > threshold]


def _format_element_name(name: str, index: int, shape: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(index, shape)))}]" if shape else name


def find_conflicting_unknowns(unknown: Unknown, latent: Tensor, rng: torch.Generator) -> list[str]:
    """Describe the elements whose sample mean lies in the far tail of a Gaussian latent prior."""
    conflicts = [
        line
        for part, part_latent in unknown.split(latent)
        for line in _find_part_conflicts(part, part_latent, unknown.size, rng)
    ]
    return [line for _, line in sorted(conflicts, reverse=True)[:MAX_REPORTED_CONFLICTS]]


def _find_part_conflicts(
    part: Part, latent: Tensor, element_count: int, rng: torch.Generator
) -> list[tuple[float, str]]:
    if not isinstance(part.prior, GaussianPrior):
        return []
    count = min(max(MAX_DRAWN_VALUES // element_count, MIN_DRAWS), MAX_DRAWS)
    prior_std = part.prior.draw(count, rng).reshape(count, -1).std(0)
    center = part.prior.mean.flatten().clamp(part.lower, part.upper)
    z_scores = ((latent.mean(0) - center) / prior_std).where(prior_std > 1e-9, 0).cpu().numpy()
    threshold, names = (
        _compute_threshold(count, element_count),
        part.parameters.names if isinstance(part, ParameterPart) else None,
    )
    lines = []
    for index in _select_outliers(z_scores, threshold)[: None if names else 1]:
        name, z_score = (
            names[index] if names else _format_element_name(part.name, index, part.shape),
            float(z_scores[index]),
        )
        side = "above" if z_score > 0 else "below"
        line = f"The samples of {name} lie {abs(z_score):.1f} prior deviations {side} the prior's centre."
        if not names and (other_count := int((np.abs(z_scores) > threshold).sum()) - 1):
            line += f" Further elements of {part.name} beyond {threshold:.1f}: {other_count:,}."
        lines.append((abs(z_score), line))
    return lines


def find_conflicting_observations(measurement: Measurement, prior_outputs: np.ndarray) -> list[str]:
    """Describe the fitted entries that lie outside all `prior_outputs`, by more than their std explains."""
    entries, count = measurement.fitted, len(prior_outputs)
    if count < MIN_DRAWS:
        return []
    outputs = torch.as_tensor(prior_outputs.reshape(count, -1), device=entries.measured.device)
    residuals, simulated = (
        entries.compute_standardized_residuals(outputs).cpu().numpy(),
        entries.gather_outputs(outputs).cpu().numpy(),
    )
    if residuals.shape[1] != len(entries.data):  # a simulator-defined likelihood has no per-entry residuals
        return []
    is_outside = (residuals > 2).all(0) | (residuals < -2).all(0)
    z_scores = is_outside * residuals.mean(0) / np.sqrt(1 + residuals.var(0, ddof=1))
    names, lines = measurement.labels.names, []
    for index in dict.fromkeys(
        i // (1 + measurement.is_complex)
        for i in _select_outliers(z_scores, _compute_threshold(count, len(z_scores)))
    ):
        entry = index if entries.index is None else int(entries.index[index])
        name = names[entry] if names else _format_element_name("y", entry, measurement.shape)
        lines.append(
            f"{name} was measured as {entries.measured[index].item():.5g}, but {count:,} draws of the "
            f"prior give {simulated[:, index].mean():.5g} ± {simulated[:, index].std(ddof=1):.2g}."
        )
    return lines
