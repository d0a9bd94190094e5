"""A ring's size and shape, from radial profiles about its centre, as in EHT Collaboration 2019, paper IV."""

import numpy as np
from scipy.ndimage import map_coordinates

ANGLES = np.arange(72) * (2 * np.pi / 72)
"""Position angles, east of north."""
RAY_DIRECTIONS = -np.stack([np.cos(ANGLES), np.sin(ANGLES)])
"""The unit vector of each angle, in rows and columns."""
CENTER_RADIUS_UAS = 5.0


def measure_ring(image: np.ndarray, pixel_uas: float) -> dict[str, float]:
    """Return the ring's diameter, position angle and central brightness.

    Return {} unless a ridge surrounds most of a darker centre and contains most of the flux.
    """
    center, radius = _find_best_circle(image)
    radii = np.linspace(0, 2 * radius, 201)
    for _ in range(3):
        profiles = _interpolate(image, center[:, None, None] + RAY_DIRECTIONS[..., None] * radii, order=3)
        ridge = radii[50 + profiles[:, 50:151].argmax(1)]
        center = center + 2 * (RAY_DIRECTIONS * ridge).mean(1)
    heights = profiles[:, 50:151].max(1)
    center_brightness = profiles[:, radii <= min(CENTER_RADIUS_UAS / pixel_uas, radius / 2)].mean()
    height_p10, height_p30, height_median = np.quantile(heights, [0.1, 0.3, 0.5])
    is_hollow = (
        height_p30 > max(1.3 * center_brightness, 0.05 * image.max())
        and height_median > 2 * center_brightness
    )
    # A jet's knots and a double's gap are open on one side, or contain little of the flux.
    is_closed = height_p10 > center_brightness or center_brightness < 0.1 * height_median
    is_near_ring = np.hypot(*(np.indices(image.shape) - center[:, None, None])) < 1.6 * ridge.mean()
    if not (
        is_hollow
        and is_closed
        and ridge.std() <= 0.25 * ridge.mean()
        and image[is_near_ring].sum() > 0.55 * image.sum()
    ):
        return {}
    width = (profiles > heights[:, None] / 2).sum(1).mean() * radii[1]
    moment = profiles[:, np.abs(radii - ridge.mean()) <= width / 2].sum(1) @ np.exp(1j * ANGLES)
    return {
        "ring_diameter_uas": float(2 * ridge.mean() * pixel_uas),
        "ring_angle_deg": float(np.angle(moment, deg=True) % 360),
        "ring_centre_brightness": float(center_brightness / heights.mean()),
    }


def _find_best_circle(image: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the centre and radius of the circle with the greatest contrast to its centre.

    The square root of `image` is used, which favours uniformly bright circles.
    """
    centers = np.stack(np.meshgrid(*(np.linspace(0.15, 0.85, 32) * n for n in image.shape))).reshape(2, -1)
    radii = np.geomspace(0.04, 0.4, 24) * min(image.shape)
    sqrt_image = np.sqrt(image.clip(0))
    circles = _interpolate(
        sqrt_image, centers[..., None, None] + RAY_DIRECTIONS[:, None, None, ::4] * radii[:, None]
    )
    contrast = circles.mean(2) - _interpolate(sqrt_image, centers)[:, None]
    center_index, radius_index = np.unravel_index(contrast.argmax(), contrast.shape)
    return centers[:, center_index], float(radii[radius_index])


def _interpolate(image: np.ndarray, points: np.ndarray, order: int = 1) -> np.ndarray:
    return map_coordinates(image, points, order=order)  # type: ignore[no-any-return]
