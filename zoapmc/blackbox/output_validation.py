"""Validation of a Python function's return value, in whichever process the function ran."""

from dataclasses import replace

import numpy as np

from zoapmc.blackbox.function import Values, to_numpy
from zoapmc.blackbox.runner import Failure, InputRows
from zoapmc.problem.output_layout import OutputLayout


def check_output_layout(output: Values, is_batch: bool, layout: OutputLayout | None) -> Values | Failure:
    """Return `output` reshaped to `layout`, or a `Failure` if it does not match."""
    if layout is None:
        return output
    batch_shape, shape = output.shape[:is_batch], output.shape[is_batch:]
    is_complex = output.dtype.kind == "c" if isinstance(output, np.ndarray) else output.is_complex()
    if shape == layout.shape and is_complex == layout.is_complex:
        return output
    if not shape and np.isnan(to_numpy(output)).all():
        return Failure("The function returned NaN.")
    if mismatch := layout.describe_mismatch(tuple(shape), is_complex):
        return Failure(f"{mismatch}.", is_malformed=True)
    return output.reshape((*batch_shape, *layout.shape))


def check_finite_output(output: np.ndarray, observed: np.ndarray | None) -> np.ndarray | Failure:
    """Return `output`, or a `Failure` if an `observed` entry is not finite.

    The journal needs the distinction to detect an outage. A scalar may be infinite, as the logarithm of zero.
    """
    values = output if observed is None else output.reshape(-1)[observed]
    if np.isfinite(values).all() if output.ndim else not np.isnan(output):
        return output
    return Failure("The function returned NaN or infinity for an observed entry.", has_invalid_values=True)


def append_input_summary(failure: Failure, inputs: InputRows, rows: slice) -> Failure:
    """Return `failure` with a summary of `rows` of `inputs` appended to its message."""
    index = rows.start if rows.stop - rows.start == 1 else rows
    summary = "; ".join(f"{name} {_summarize_values(values[index])}" for name, values in inputs.items())
    return replace(failure, message=f"{failure.message} Its input was {summary}.")


def _summarize_values(values: np.ndarray) -> str:
    if values.size <= 6:
        return f"= {values.tolist()}"
    return f"of shape {values.shape}, from {values.min():.4g} to {values.max():.4g}"
