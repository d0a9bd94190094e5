"""The contract of a prior, and the joint prior of several parts."""

from zoapmc.prior.interface import GaussianPrior, Prior, PriorSpec

__all__ = ["GaussianPrior", "Prior", "PriorSpec"]
