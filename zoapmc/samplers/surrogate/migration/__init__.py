"""Conversion of the default sampler's checkpoints and saved models from format 1."""
