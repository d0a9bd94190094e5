"""Two-dimensional forced turbulence."""

from .spec import NavierStokesSpec

__all__ = ["NavierStokesSpec"]
