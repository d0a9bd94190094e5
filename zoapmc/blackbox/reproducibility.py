"""Repeating a query, to test that a simulator still gives the outputs that were stored for it.

No fingerprint of files can show that, since a simulator may import, read or contact anything.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zoapmc.blackbox.simulator import Batch, BatchResult, Simulator
from zoapmc.errors import JobError, RunError
from zoapmc.problem.measurement import view_as_real_rows

MAX_ATTEMPT_COUNT = 6
RELATIVE_TOLERANCE = 1e-5
"""Allows for outputs that are printed with six digits, and for the tolerances of iterative solvers."""
FLOAT32_RELATIVE_TOLERANCE = 1e-3
MAX_RANDOM_DEVIATION = 10.0
"""How far a stored output may be from a random simulator's mean, in standard deviations."""


class SimulatorChangedError(JobError):
    """The simulator no longer gives the outputs that a run stored."""


def reproduces_output(
    simulator: Simulator, query: Batch, stored: Tensor, entries: np.ndarray | None = None
) -> bool:
    """Return True if `simulator` gives the real vector `stored` for the single row of `query`.

    `stored` holds the `entries` of the flat output, by default all. One query is enough if they agree.
    Otherwise the query is repeated with other seeds, to tell a changed simulator from a random one.
    """
    stored, outputs, failure_message = stored.double().cpu(), list[Tensor](), ""
    for _ in range(MAX_ATTEMPT_COUNT):
        result = simulator.evaluate(
            replace(
                query, start_index=query.start_index + len(outputs), max_total_retries=0, is_journaled=False
            )
        )
        if result.outputs is None:
            failure_message = result.failure_message
            continue
        flat = result.outputs.detach().cpu().reshape(1, -1)
        try:
            output = view_as_real_rows(flat if entries is None else flat[:, entries])[0].double()
        except IndexError:  # The output has another size now.
            return False
        if output.shape != stored.shape:
            return False
        if _is_close(output, stored):
            return True
        outputs.append(output)
        # Random counts often repeat by chance.
        if len(outputs) == 2 and _is_close(*outputs) and bool(output.frac().nan_to_num().any()):
            return False
    if len(outputs) < 2:
        raise RunError(
            "A query that succeeded earlier was repeated, to test that the simulator is unchanged, and "
            f"it failed. {failure_message}".strip()
        )
    repeats = torch.stack(outputs)
    deviation = (stored - repeats.mean(0)).nan_to_num(0, 0, 0).norm()
    return bool(deviation < MAX_RANDOM_DEVIATION * repeats.std(0).nan_to_num(0, 0, 0).norm())


def check_replayed_outputs(simulator: Simulator, batch: Batch, result: BatchResult) -> bool:
    """Raise an error if `simulator` no longer gives the last output that `result` took from the journal.

    Return True if there was an output to test.
    """
    if result.outputs is None or not result.replayed_count:
        return False
    replayed = view_as_real_rows(result.outputs.reshape(len(batch), -1)[: result.replayed_count].detach())
    if not len(rows := (~replayed.isnan()).any(1).nonzero()):
        return False
    row = int(rows[-1])
    inputs = {name: part[row : row + 1] for name, part in batch.inputs.items()}
    query = replace(batch, inputs=inputs, start_index=batch.start_index + row)
    if not reproduces_output(simulator, query, replayed[row]):
        raise SimulatorChangedError(
            "The simulator changed since the interruption: a repeated query gave another output. "
            "Use another directory, or --overwrite to start again."
        )
    return True


def _is_close(output: Tensor, stored: Tensor) -> bool:
    """Return True if `output` equals `stored` up to rounding, which can vary with batch size and machine."""
    magnitudes = stored.nan_to_num(0, 0, 0).abs()
    is_float32 = all(bool(((v.float() == v) | v.isnan()).all()) for v in (output, stored))
    scale = float(magnitudes[magnitudes > 0].median().nan_to_num())
    tolerance = FLOAT32_RELATIVE_TOLERANCE if is_float32 else RELATIVE_TOLERANCE
    return torch.allclose(output, stored, rtol=tolerance, atol=tolerance * scale / 100, equal_nan=True)
