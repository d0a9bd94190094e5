"""A pseudo-spectral solver for Kolmogorov flow on the periodic square [0, 2π)², indexed [x, y].

∂w/∂t + u·∇w = ∇²w/Re − 4 cos 4y, with u = (∂ψ/∂y, −∂ψ/∂x) and −∇²ψ = w.
"""

import math

import torch
from torch import Tensor

from zoapmc.numerics.devices import raise_mmap_threshold

FORCING_WAVENUMBER = 4
COURANT_NUMBER = 2.83
"""Time step × max speed × max wavenumber: RK4's stability limit in uniform flow, so safe for any field."""
MAX_TIME_STEP = 0.03
"""Accuracy limits the step where a coarse grid or a slow flow would be stable with a longer one."""
MAX_SPEED = 500.0
"""100 times the typical speed. A faster field would take proportionally longer, and gives NaN instead."""


def evolve_vorticity(
    fields: Tensor, time: float = 1.0, reynolds: float = 200.0, courant: float = COURANT_NUMBER
) -> Tensor:
    """Return the vorticity `fields` (n, nx, ny) after `time`.

    Each result is continuous in its own field, and independent of the rest of the batch.
    """
    raise_mmap_threshold()
    integrator = _Integrator(fields, reynolds, courant)
    chunk_elements = 1 << 24 if fields.is_cuda else 1 << 16  # On a CPU, a step's arrays then stay in cache.
    return torch.cat(
        [
            integrator.run(chunk, time)
            for chunk in fields.split(max(1, chunk_elements // math.prod(integrator.shape)))
        ]
    )


def compute_wavenumbers(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return kx and ky on the grid of `rfft2(like)`."""
    nx, ny = like.shape[-2:]
    x, y = (torch.arange(n, dtype=like.dtype, device=like.device) for n in (nx, ny // 2 + 1))
    kx, ky = torch.meshgrid((x + nx // 2) % nx - nx // 2, y, indexing="ij")
    return kx, ky


class _Integrator:
    """Integrating-factor RK4 on unnormalised spectra, in the dtype and on the device of `like`.

    Advection is taken as ∇·(uw). That costs one FFT more than Basdevant's form, but conserves energy in
    spite of aliasing, and is the discretisation of InverseBench on coarse grids as well as fine ones.
    """

    def __init__(self, like: Tensor, reynolds: float, courant: float) -> None:
        self.shape = nx, ny = like.shape[-2:]
        kx, ky = compute_wavenumbers(like)
        k2 = kx**2 + ky**2
        is_resolved = (9 * ((kx.long() * ny) ** 2 + (ky.long() * nx) ** 2) <= 2 * (nx * ny) ** 2) & (k2 > 0)
        dx, dy = 1j * kx * (2 * kx.abs() < nx), 1j * ky * (2 * ky < ny)
        self.dealias = is_resolved.to(dx.dtype) / (nx * ny)
        self.to_velocity = torch.stack([dy, -dx])[:, None] * self.dealias / k2.clamp(min=1)
        self.minus_dx, self.minus_dy = -dx, -dy
        self.forcing = torch.zeros_like(dx)
        self.forcing[0, FORCING_WAVENUMBER] = -FORCING_WAVENUMBER * nx * ny / 2
        self.half_decay = -k2 / (2 * reynolds)
        self.max_displacement = courant / (math.sqrt(2) / 3 * max(nx, ny))
        self.max_time_step = MAX_TIME_STEP * courant / COURANT_NUMBER

    def run(self, fields: Tensor, time: float) -> Tensor:
        w = torch.fft.rfft2(fields)
        velocity = self._to_grid(self.to_velocity * w)
        result = torch.empty_like(w)
        rows = torch.arange(len(w), device=w.device)
        remaining_time = torch.full_like(fields[:, :1, :1], time, dtype=torch.float64)
        while len(rows):
            step = self._compute_time_step(velocity).minimum(remaining_time)
            w, velocity = self._advance(w, velocity, step)
            remaining_time = remaining_time - step
            is_active = remaining_time.flatten() > 0
            if not is_active.all():
                result[rows[~is_active]] = w[~is_active]
                w, velocity, remaining_time, rows = (
                    w[is_active],
                    velocity[:, is_active],
                    remaining_time[is_active],
                    rows[is_active],
                )
        return torch.fft.irfft2(result, self.shape)  # type: ignore[no-any-return]

    def _compute_time_step(self, velocity: Tensor) -> Tensor:
        """Return the maximum time step of each field, or NaN if its speed is NaN or exceeds `MAX_SPEED`."""
        u, v = velocity.detach()
        speed = torch.addcmul(u * u, v, v).amax((1, 2), keepdim=True).sqrt()
        return torch.where(speed < MAX_SPEED, self.max_displacement / speed, torch.nan).clamp(
            max=self.max_time_step
        )

    def _advance(self, w: Tensor, velocity: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """Take one RK4 step. Stages at one time share the slowly varying velocity, saving 4 FFTs of 20."""
        decay = torch.exp(self.half_decay * step.to(velocity.dtype)).to(w.dtype)
        dt = step.to(w.dtype)
        a, w = decay * self._compute_rhs(w, velocity), decay * w
        middle = torch.addcmul(w, dt / 2, a)
        velocity = self._to_grid(self.to_velocity * middle)
        b = self._compute_rhs(middle, velocity)
        c = self._compute_rhs(torch.addcmul(w, dt / 2, b), velocity)
        end = decay * torch.addcmul(w, dt, c)
        velocity = self._to_grid(self.to_velocity * end)
        w = decay * torch.addcmul(w, dt / 6, torch.add(a, b + c, alpha=2))
        return torch.addcmul(w, dt / 6, self._compute_rhs(end, velocity)), velocity

    def _compute_rhs(self, w: Tensor, velocity: Tensor) -> Tensor:
        """Return the spectrum of forcing minus advection."""
        along_x, along_y = torch.fft.rfft2(velocity * self._to_grid(self.dealias * w))
        return torch.addcmul(self.forcing, self.minus_dx, along_x).addcmul_(self.minus_dy, along_y)

    def _to_grid(self, spectrum: Tensor) -> Tensor:
        return torch.fft.irfft2(spectrum, self.shape, norm="forward")  # type: ignore[no-any-return]
