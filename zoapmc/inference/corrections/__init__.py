"""Corrections, which move or weight samples by true outputs. Each is the identity under an exact model."""
