"""Posterior sampling under a surrogate model, and corrections by true outputs."""
