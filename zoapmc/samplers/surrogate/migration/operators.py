"""Loads the linear structures of checkpoint format 1 as operators. Parameters keep their stored names."""

from torch import Tensor

from zoapmc.formats.state import migrates, renamed_from
from zoapmc.operators.convolution import AxisGeometry, ConvolutionOperator
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator
from zoapmc.operators.nufft import NufftOperator
from zoapmc.operators.sense import SenseOperator
from zoapmc.spec import Shape

renamed_from("Block", modes="indices")(MatrixBlock)
renamed_from("Slide", cells="input_length", outputs="output_length", taps="tap_count", edge="boundary_mode")(
    AxisGeometry
)
renamed_from(
    "Convolution", slides="axes", cells="input_indices", places="output_indices", is_live="is_active"
)(ConvolutionOperator)
renamed_from(
    "OffGrid", windows="sensitivity_maps", index="sample_indices", padded="fft_shape", turns="frequencies"
)(NufftOperator)


@migrates("Sparse")
def migrate_sparse(
    frame: str, per_row: float, block: MatrixBlock, parts: tuple[Shape, ...], width: int
) -> ProbedOperator:
    return ProbedOperator((block,), width, frame, parts, nonzeros_per_output=per_row)


@migrates("Windows")
def migrate_windows(windows: Tensor, index: Tensor, gains: Tensor, padded: Shape = ()) -> SenseOperator:
    return SenseOperator(windows, index, gains, padded or tuple(windows.shape[1:-1]))
