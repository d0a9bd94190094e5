"""Plausible vorticity fields. `python -m zoapmc_simulators.navier_stokes.fields` writes a stack of them."""

import torch
from torch import Tensor

from ..stacks import build_stack_command
from .solver import compute_wavenumbers, evolve_vorticity

SPIN_UP_TIME = 5.0


def generate_fields(count: int, size: int, rng: torch.Generator) -> Tensor:
    """Return developed turbulence at Re 200, (count, size, size), on the device of `rng`."""
    noise = torch.randn(count, size, size, generator=rng, device=rng.device)
    kx, ky = compute_wavenumbers(noise)
    k2 = kx**2 + ky**2
    smooth = torch.fft.irfft2(torch.fft.rfft2(noise) * (k2 > 0) * (k2 + 49) ** -1.25, (size, size))
    return evolve_vorticity(2 * smooth / smooth.std((1, 2), keepdim=True), SPIN_UP_TIME)


main = build_stack_command(generate_fields, "Write vorticity fields of developed Kolmogorov flow.")

if __name__ == "__main__":
    main()
