"""Properties that every operator has."""

import pytest
import torch

from tests.operators.assertions import assert_svd_reconstructs
from zoapmc.formats.state import load_state, restore_transients, save_state
from zoapmc.numerics.basis import CosineBasis
from zoapmc.operators.autograd import RowwiseJacobian, TracedJacobian
from zoapmc.operators.convolution import AxisGeometry, ConvolutionOperator
from zoapmc.operators.convolution_plan import BOUNDARY_MODES
from zoapmc.operators.matrix import DenseOperator, IdentityOperator, MatrixBlock, ProbedOperator
from zoapmc.operators.nufft import NufftOperator
from zoapmc.operators.sense import SenseOperator

SHAPE = (5, 6)
INPUT_SIZE = 30
ROW_COUNT = 3
PRIOR_BASIS = CosineBasis(SHAPE)


def draw_array(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def build_convolution(kernel, boundary_mode, stride=1):
    axes = tuple(AxisGeometry(n, n // stride, stride, -1, 3, boundary_mode) for n in SHAPE)
    outputs = torch.arange(len(kernel) * axes[0].output_length * axes[1].output_length).flip(0)
    return ConvolutionOperator(kernel, axes, torch.arange(INPUT_SIZE).view(1, *SHAPE), outputs, outputs >= 0)


def build_probed_operator(basis_name):
    sparse = MatrixBlock(torch.tensor([9, 4]), draw_array(3), torch.tensor([[0, 1, 1], [2, 0, 6]]))
    blocks = (sparse, MatrixBlock(torch.tensor([0, 17, 3]), draw_array(3, 7)))
    return ProbedOperator(blocks, 7, basis_name, (SHAPE,), PRIOR_BASIS)


def build_traced_jacobian():
    leaf = draw_array(1, INPUT_SIZE).requires_grad_()
    return TracedJacobian(leaf, leaf.sin().cumsum(1))


KERNEL = draw_array(1, 1, 3, 3)
SYMMETRIC_KERNEL = KERNEL + KERNEL.flip(2) + KERNEL.flip(3) + KERNEL.flip(2, 3)
SENSE_FIELDS = (draw_array(2, *SHAPE, 2), torch.arange(0, 240, 20), draw_array(12, 2), (10, 12))
DECOMPOSABLE = {
    **{f"convolution, {mode}": build_convolution(KERNEL, mode) for mode in BOUNDARY_MODES},
    "convolution, symmetric": build_convolution(SYMMETRIC_KERNEL, "reflect"),
    "convolution, separable": build_convolution(KERNEL[..., :1] * KERNEL[..., :1, :], "nearest"),
    "convolution, strided": build_convolution(draw_array(2, 1, 3, 3), "zero", stride=2),
    **{f"probed, {name}": build_probed_operator(name) for name in ("prior", "cells", "waves")},
    "sense": SenseOperator(*SENSE_FIELDS),
    "nufft": NufftOperator(*SENSE_FIELDS, draw_array(12, 2) / 4),
    "dense": DenseOperator(draw_array(INPUT_SIZE, 7)),
    "identity": IdentityOperator(),
}
STORED = DECOMPOSABLE | {
    "probed, empty": ProbedOperator((), 7, "cells", (SHAPE,)),
    "transposed": DenseOperator(draw_array(7, INPUT_SIZE)).transpose(),
}
OPERATORS = STORED | {
    "traced": build_traced_jacobian(),
    "rowwise": RowwiseJacobian(lambda x: x.sin().cumsum(1), draw_array(ROW_COUNT, INPUT_SIZE)),
}


@pytest.mark.parametrize("inner", [None, "convolution, mirror"])
@pytest.mark.parametrize("name", OPERATORS)
def test_adjoint_satisfies_the_dot_product_identity(name, inner):
    operator = OPERATORS[name] @ OPERATORS[inner] if inner else OPERATORS[name]
    x = draw_array(ROW_COUNT, INPUT_SIZE, seed=1)
    outputs = operator.apply(x)
    y = draw_array(*outputs.shape, seed=2)
    torch.testing.assert_close(
        (operator.apply_adjoint(y) * x).sum(1), (outputs * y).sum(1), atol=1e-4, rtol=0
    )
    assert operator.apply(x.float()).dtype == operator.apply_adjoint(y.float()).dtype == torch.float32


@pytest.mark.parametrize("is_diagonal", [True, False])
@pytest.mark.parametrize("name", DECOMPOSABLE)
def test_svd_reconstructs_the_whitened_operator(name, is_diagonal):
    operator, x = DECOMPOSABLE[name], draw_array(ROW_COUNT, INPUT_SIZE, seed=1)
    output_size = operator.apply(x).shape[1]
    whitener = x.new_full((output_size,), 3.0) if is_diagonal else draw_array(output_size - 1, output_size)
    assert_svd_reconstructs(operator, whitener, x)


@pytest.mark.parametrize("name", STORED)
def test_operator_is_unchanged_by_saving_and_loading(name, tmp_path):
    x = draw_array(ROW_COUNT, INPUT_SIZE, seed=1)
    expected = STORED[name].apply(x)
    save_state(STORED[name], tmp_path / "operator")
    loaded = load_state(tmp_path / "operator", torch.device("cpu"))
    restore_transients(loaded, prior_basis=PRIOR_BASIS)
    assert torch.equal(loaded.apply(x), expected)


def test_probed_operator_is_zero_outside_its_known_subspace():
    operator, x = build_probed_operator("prior"), draw_array(INPUT_SIZE, INPUT_SIZE)
    projected = operator.project_to_known_subspace(x)
    assert torch.linalg.matrix_rank(projected) == operator.rank == 5
    torch.testing.assert_close(operator.apply(projected), operator.apply(x))
