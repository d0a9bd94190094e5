"""Very-long-baseline imaging of a compact source."""

from .spec import BlackHoleSpec

__all__ = ["BlackHoleSpec"]
