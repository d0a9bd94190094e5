import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.operators.assertions import assert_svd_reconstructs
from zoapmc.operators import svd
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator


@given(
    st.integers(1, 30),
    st.integers(1, 30),
    st.sampled_from([0.03, 0.08, 1.0]),
    st.sampled_from([0, svd.MAX_DIRECT_RANK]),
    st.integers(0, 99),
)
def test_svd_reconstructs_a_probed_operator(rank, output_size, density, max_direct_rank, seed):
    rng = torch.Generator().manual_seed(seed)
    responses = torch.randn(rank, output_size, generator=rng, dtype=torch.float64)
    responses *= torch.rand(rank, output_size, generator=rng) < density
    responses[0, 0] = 1
    whitener = 1 + torch.rand(output_size, generator=rng, dtype=torch.float64)
    indices = torch.randperm(30, generator=rng)[:rank]
    chunks = zip(indices.split(11), responses.split(11), strict=True)
    blocks = tuple(MatrixBlock.from_responses(*chunk, whitener, torch.float64) for chunk in chunks)
    operator = ProbedOperator(blocks, output_size, "waves", ((5, 6),))

    torch.testing.assert_close(
        operator.apply(operator.basis.get_vectors(indices)), responses, atol=1e-4, rtol=0
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(svd, "MAX_DIRECT_RANK", max_direct_rank)
        assert_svd_reconstructs(operator, whitener, torch.randn(3, 30, generator=rng, dtype=torch.float64))
