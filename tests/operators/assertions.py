"""Assertions on linear operators."""

import torch


def assert_svd_reconstructs(operator, whitener, x, orthonormality_tolerance=1e-5):
    svd, outputs = operator.compute_svd(whitener), operator.apply(x)
    whitened = outputs * whitener if whitener.ndim == 1 else outputs @ whitener.T
    coordinates = svd.to_coordinates(x)
    torch.testing.assert_close(svd.left.apply_adjoint(coordinates * svd.values), whitened, atol=1e-3, rtol=0)
    round_trip = svd.to_coordinates(svd.from_coordinates(coordinates))
    torch.testing.assert_close(round_trip, coordinates, atol=orthonormality_tolerance, rtol=0)
