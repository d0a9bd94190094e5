"""Random radio sources. `python -m zoapmc_simulators.blackhole.sources` writes a stack of them.

Half are rings or crescents, with diameters uniform from 20 to 80 µas; half are discs, Gaussians,
doubles or jets. No size, direction or kind is favoured, so a prior trained on them knows no real source.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ..stacks import build_stack_command
from .units import TYPICAL_MEAN

FWHM = math.sqrt(8 * math.log(2))


class _RandomSky:
    """Coordinates in µas for `count` sources, each randomly rotated, shifted and compressed."""

    def __init__(self, count: int, size: int, rng: torch.Generator) -> None:
        self.count, self.size, self.rng = count, size, rng
        self.half_field_of_view = self.uniform(120, 164) / 2
        axis = (torch.arange(size, device=rng.device) * 2 + 1) / size - 1
        z = (axis + 1j * axis[:, None]) * self.half_field_of_view - self.normal(3) - 1j * self.normal(3)
        self.z = z * self.draw_phasor()
        axis_ratio = 1 + self.uniform(0, 1) ** 3 * self.bernoulli(0.6) * 0.4
        self.elliptical_z = torch.complex(self.z.real, self.z.imag * axis_ratio) * self.draw_phasor()

    def uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.count, 1, 1, generator=self.rng, device=self.rng.device)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, std: float) -> Tensor:
        return std * torch.randn(self.count, 1, 1, generator=self.rng, device=self.rng.device)

    def bernoulli(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def draw_phasor(self) -> Tensor:
        return torch.exp(1j * self.uniform(0, 2 * math.pi))

    def draw_turbulence(self, strength: Tensor, twist: Tensor) -> Tensor:
        """Return a random log-normal factor, sheared into spirals by `twist`."""
        noise = torch.randn(self.count, 64, 64, generator=self.rng, device=self.rng.device)
        k = torch.fft.fftfreq(64, 1 / 64, device=noise.device)
        k2 = k[:, None] ** 2 + k[:33] ** 2
        amplitude = (k2 + 16) ** -self.uniform(0.7, 1.2) * torch.exp(-k2 / 300)
        field = torch.fft.irfft2(torch.fft.rfft2(noise) * amplitude)
        field = field / field.std((1, 2), keepdim=True)
        twisted = self.z * torch.exp(1j * twist * torch.log(self.z.abs() + 8)) / 90
        sampled = grid_sample(field[:, None], torch.view_as_real(twisted), "bilinear", "reflection", False)
        return torch.exp(strength * sampled[:, 0])


def _compute_gaussian_profile(z: Tensor, width: Tensor) -> Tensor:
    return torch.exp(-0.5 * (z.abs() * FWHM / width) ** 2)


def _compute_smooth_step(inside: Tensor, blur: Tensor) -> Tensor:
    return torch.special.ndtr(inside * FWHM / blur)  # type: ignore[no-any-return]


def _normalize_flux(image: Tensor) -> Tensor:
    return image / image.sum((1, 2), keepdim=True)


def _draw_ring(sky: _RandomSky) -> Tensor:
    radius = sky.uniform(20, 80) / 2
    angle, radial_offset = sky.elliptical_z.angle(), sky.elliptical_z.abs() - radius
    width = (radius * sky.log_uniform(0.12, 1.0)).clamp(3.5, 25)
    # Accretion flows add a glow that fades slowly outwards and ends sharply at the shadow.
    glow = torch.exp(-(radial_offset.abs() / radius) / sky.uniform(0.15, 0.6)) * _compute_smooth_step(
        radial_offset + width, width
    )
    profile = _compute_gaussian_profile(radial_offset, width) + glow * sky.uniform(0, 1) * sky.bernoulli(0.6)
    floor = _compute_smooth_step(-radial_offset, width) * sky.uniform(0, 0.25) * sky.bernoulli(0.4)
    beaming = sky.uniform(0, 1.4) * angle.cos() + sky.normal(0.2) * (2 * angle + sky.uniform(0, 7)).cos()
    return profile * torch.exp(beaming * (sky.elliptical_z.abs() / radius).clamp(max=1)) + floor


def _draw_crescent(sky: _RandomSky) -> Tensor:
    radius, blur = sky.uniform(20, 80) / 2, sky.log_uniform(3, 12)
    half_width = radius * sky.uniform(0.1, 0.4)
    hole = sky.elliptical_z - 2 * half_width * sky.uniform(0, 1)
    outer = _compute_smooth_step(radius + half_width - sky.elliptical_z.abs(), blur)
    return outer * (
        1 - sky.uniform(0.8, 1.1).clamp(max=1) * _compute_smooth_step(radius - half_width - hole.abs(), blur)
    )


def _draw_disc(sky: _RandomSky) -> Tensor:
    radius = sky.uniform(20, 90) / 2
    log_gradient = sky.uniform(0, 0.7) * sky.bernoulli(0.4) * sky.elliptical_z.real / radius
    return (
        _compute_smooth_step(radius - sky.elliptical_z.abs(), sky.log_uniform(2.5, 14)) * log_gradient.exp()
    )


def _draw_gaussian(sky: _RandomSky) -> Tensor:
    return _compute_gaussian_profile(
        torch.complex(sky.z.real, sky.z.imag * sky.log_uniform(1, 2.5)), sky.uniform(16, 65)
    )


def _draw_double(sky: _RandomSky) -> Tensor:
    separation, fraction = sky.uniform(18, 75), sky.uniform(0.5, 0.8)
    first, second, third = (
        _normalize_flux(_compute_gaussian_profile(sky.elliptical_z - center, sky.uniform(9, 28)))
        for center in (separation * 0.45, -separation * 0.55, sky.uniform(10, 40) * sky.draw_phasor())
    )
    return fraction * first + (1 - fraction) * second + third * sky.uniform(0, 0.3) * sky.bernoulli(0.2)


def _draw_jet(sky: _RandomSky) -> Tensor:
    length, core = sky.uniform(35, 95), sky.uniform(8, 20)
    z = sky.z + 0.3 * length
    along = z.real.clamp(min=0)
    across = z.imag - sky.normal(0.2) * along**2 / length
    width = core + along * sky.uniform(0, 0.5)
    limb = (width - core) * sky.uniform(0.3, 0.7) * sky.bernoulli(0.3)
    knots = 1 + sky.uniform(0, 0.8) * torch.cos(along * sky.uniform(0.15, 0.4))
    beam = (
        (_compute_gaussian_profile(across - limb, width) + _compute_gaussian_profile(across + limb, width))
        * knots
        * _compute_smooth_step(z.real, core)
    )
    beam = beam * torch.exp(-along / length) * _compute_smooth_step(length - along, 0.5 * length)
    return _normalize_flux(_compute_gaussian_profile(z, core)) + _normalize_flux(beam) * sky.uniform(0.7, 4)


KINDS: dict[str, tuple[Callable[[_RandomSky], Tensor], float, float]] = {
    # The generator, its fraction of the sources, and the fraction of those that are turbulent.
    "ring": (_draw_ring, 0.35, 0.7),
    "crescent": (_draw_crescent, 0.15, 0.5),
    "disc": (_draw_disc, 0.125, 0.3),
    "gaussian": (_draw_gaussian, 0.125, 0.4),
    "double": (_draw_double, 0.125, 0.3),
    "jet": (_draw_jet, 0.125, 0.7),
}


def generate_kind(kind: str, count: int, size: int, rng: torch.Generator) -> Tensor:
    """Return `count` sources of `kind`, a key of `KINDS`, scaled as by `generate_sources`."""
    draw_shape, _, turbulent_fraction = KINDS[kind]
    sky = _RandomSky(count, size, rng)
    twist = sky.normal(2.5) * (kind in ("ring", "crescent"))
    image = _normalize_flux(
        draw_shape(sky)
        * sky.draw_turbulence(sky.uniform(0.05, 0.5) * sky.bernoulli(turbulent_fraction), twist)
    )
    halo = _compute_gaussian_profile(sky.z - sky.uniform(0, 25), sky.uniform(45, 110)) * sky.draw_turbulence(
        sky.uniform(0, 0.7), twist
    )
    image = _normalize_flux(image + _normalize_flux(halo) * sky.uniform(0, 0.4) * sky.bernoulli(0.35))
    image = image * TYPICAL_MEAN * size**2 * sky.normal(0.25).exp()
    return image / image.amax((1, 2), keepdim=True).clamp(min=1)


def generate_sources(count: int, size: int, rng: torch.Generator) -> Tensor:
    """Return sources (count, size, size) in [0, 1] with means near `TYPICAL_MEAN`, on `rng`'s device."""
    fractions = torch.tensor([fraction for _, fraction, _ in KINDS.values()], device=rng.device)
    choice = torch.multinomial(fractions, count, replacement=True, generator=rng)
    images = torch.empty(count, size, size, device=rng.device)
    for index, kind in enumerate(KINDS):
        if kind_count := int((choice == index).sum()):
            images[choice == index] = generate_kind(kind, kind_count, size, rng)
    return images


main = build_stack_command(generate_sources, "Write random radio sources, with values in [0, 1].")

if __name__ == "__main__":
    main()
