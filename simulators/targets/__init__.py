"""Discrete densities with known properties, for testing samplers."""
