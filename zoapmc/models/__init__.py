"""Surrogate models: chains of stages with a residual, and their selection. None makes a query."""
