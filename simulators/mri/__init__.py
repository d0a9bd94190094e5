"""Magnetic resonance imaging on a Cartesian grid."""

from .spec import MRISpec

__all__ = ["MRISpec"]
