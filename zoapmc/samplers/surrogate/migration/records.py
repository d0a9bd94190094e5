"""The classes of format 1 that need the problem to be converted load as plain records."""

from functools import partial
from typing import Any

from torch import Tensor

from zoapmc.formats.state import migrates, renamed_from, stored
from zoapmc.inference.corrections.block_cg import BlockCgState
from zoapmc.models.dataset import Dataset, Linearization
from zoapmc.problem.simulator_properties import SimulatorProperties

RECORD_NAMES = (
    *("SecantState", "ContestState", "LearningState", "FormingState", "EnsembleState", "EmulationState"),
    *("Model", "Finish", "Starts", "Climb", "Leg"),
    *("Cellwise", "Codec", "Tuned", "Curved", "Modulus", "Local", "Ratios", "Whole"),
)
DROPPED_NAMES = (
    *("Units", "Entrant", "Planes", "Bends", "Curves", "Quadratic", "Process", "Network"),
    *("Chains", "Round"),
)
"""These are dropped. The records' queries determine them."""
Fields = dict[str, Any]


@stored
class LegacyRecord:
    class_name: str
    fields: Fields


def _build_record(class_name: str, **fields: Any) -> LegacyRecord:
    return LegacyRecord(class_name, fields)


for _name in RECORD_NAMES:
    migrates(_name)(partial(_build_record, _name))
migrates(*DROPPED_NAMES)(lambda **fields: None)
renamed_from("Passes", count="iteration_count")(BlockCgState)
renamed_from("Tangent", slopes="jacobian")(Linearization)
renamed_from(
    "Survey",
    probe_size="step_size",
    error="difference_error",
    floor="relative_noise_std",
    unit="inverse_noise_std",
    is_repeatable="is_deterministic",
    is_inset="in_training_range",
    random_size="random_step_size",
    finest_size="finest_step_size",
)(SimulatorProperties)


@migrates("Ledger")
def migrate_ledger(
    points: Tensor,
    outputs: Tensor,
    probes: tuple[Linearization, ...] = (),
    peaks: tuple[Linearization, ...] = (),
    modes: Tensor | None = None,
) -> Dataset:
    return Dataset(points, outputs, probes, peaks, modes)
