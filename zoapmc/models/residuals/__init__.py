"""Regression models of the residual that a chain leaves."""
