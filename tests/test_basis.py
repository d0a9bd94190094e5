import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn

from zoapmc.numerics.basis import MAX_MATRIX_DCT_LENGTH, BlockBasis, CosineBasis, HartleyBasis, IdentityBasis

shapes = st.lists(st.integers(1, 6), max_size=3).map(tuple)


@pytest.mark.parametrize("kind", [IdentityBasis, HartleyBasis, CosineBasis])
@given(shapes)
def test_bases_are_orthonormal(kind, shape):
    basis = BlockBasis([kind(shape), IdentityBasis(())])
    identity = torch.eye(basis.size, dtype=torch.float64)
    vectors = basis.synthesize(identity)
    torch.testing.assert_close(vectors @ vectors.T, identity)
    torch.testing.assert_close(basis.analyze(vectors), identity)


@given(shapes.filter(len) | st.just((2, MAX_MATRIX_DCT_LENGTH + 1)))
def test_cosine_basis_matches_the_dct(shape):
    x = np.random.default_rng(math.prod(shape)).normal(size=shape)
    actual = CosineBasis(shape).analyze(torch.from_numpy(x).reshape(1, -1))
    np.testing.assert_allclose(actual.reshape(shape), dctn(x, norm="ortho"), atol=1e-12)
    np.testing.assert_allclose(CosineBasis(shape).synthesize(actual).reshape(shape), x, atol=1e-12)
