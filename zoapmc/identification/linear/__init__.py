"""Detectors of structure in a linear map that is known only by its products."""
