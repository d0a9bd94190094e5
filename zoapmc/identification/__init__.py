"""Detectors, which initialise the stages of a chain from few queries."""
