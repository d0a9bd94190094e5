"""Converts the format 1 states of regression models, with their multi-start searches."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from zoapmc.designs.context import BATCH_SIZE
from zoapmc.designs.optimization.bfgs import BfgsState
from zoapmc.designs.optimization.multi_start import (
    MAX_UNSEEN_MODE_PROBABILITY,
    MultiStartState,
    estimate_unseen_mode_probability,
)
from zoapmc.designs.optimization.optimizer import LevenbergMarquardtState, Mode
from zoapmc.inference.checks import check_unseen_modes
from zoapmc.models.dataset import Dataset
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.operators.matrix import MatrixBlock, ProbedOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.problem.simulator_properties import SimulatorProperties
from zoapmc.samplers.surrogate.migration.records import Fields
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.global_regression import GlobalRegressionStrategy
from zoapmc.samplers.surrogate.strategies.local_regression import LocalRegressionStrategy

INITIAL_CAUTION = 3.0
"""Format 1 stored the trust radius of BFGS as the field `caution`, which is this divided by the radius."""


def build_regression_state(dataset: Dataset, properties: SimulatorProperties | None) -> SurrogateState:
    """Return the state that fits a global model to `dataset`, and validates it on the newest batch."""
    state = SurrogateState(
        dataset, "sampling", GlobalRegressionStrategy.name, properties=properties, is_draft=True
    )
    return state.mark_validation_rows(dataset, min(len(dataset.points), BATCH_SIZE))


def migrate_learning_state(fields: Fields, problem: InverseProblem) -> SurrogateState:
    state, starts = build_regression_state(fields["ledger"], fields["survey"]), fields["starts"]
    is_searching = fields["stage"] == "searching"
    if not (is_searching or fields["found"] or fields["survey"] is None):
        return state
    search = _migrate_starts(starts.fields, state, problem) if starts else None
    state = replace(
        state,
        strategy=LocalRegressionStrategy.name,
        exhausted_strategies=(GlobalRegressionStrategy.name,),
        search=search,
    )
    if is_searching or not (search and fields["found"]):
        return replace(state, phase="proposing")
    probability = estimate_unseen_mode_probability(problem, search)
    return replace(
        state,
        search=replace(search, is_finished=True),
        best_cost=search.modes[0].cost,
        design_checks=(check_unseen_modes(probability, MAX_UNSEEN_MODE_PROBABILITY),),
        held_out_count=state.held_out_count if fields["held"] else 0,
        trust_radius=fields["reach"],
    )


def _migrate_starts(fields: Fields, state: SurrogateState, problem: InverseProblem) -> MultiStartState:
    """Format 1 ran up to two starts at once. The second, `follower`, is queued at its current point."""
    modes = tuple(
        Mode(_migrate_climb(peak, state), peak["cost"], peak["point"], peak["root"], peak["arrivals"])
        for peak in (record.fields for record in fields["peaks"])
    )
    queue = Dataset.create_empty(problem)
    current = None
    for climb in (record.fields for record in (fields["climb"], fields["follower"]) if record):
        if not current and climb["root"] is not None:
            current = _migrate_climb(climb, state)
        else:
            queue = queue.append(climb["point"][None], _find_output(climb, state.dataset)[None])
    points = fields["queue"][:, :-1]  # the last column is the cost
    queue = queue.append(points, _find_outputs(points, state.dataset))
    return MultiStartState(queue, 0, current, current.point if current else None, modes, fields["count"])


def _migrate_climb(fields: Fields, state: SurrogateState) -> LevenbergMarquardtState | BfgsState:
    point, output = fields["point"], _find_output(fields, state.dataset)
    if not state.properties:
        return BfgsState(point, output, fields["root"], INITIAL_CAUTION / fields["caution"], fields["last"])
    size = len(point)
    block = MatrixBlock(torch.arange(size, device=point.device), fields["tangent"].jacobian)
    operator = ProbedOperator((block,), len(output), "cells", ((size,),))
    jacobian = JacobianEstimate(point, output, state.properties, operator, size)
    is_fresh = torch.equal(point, fields["leg"].fields["origin"])
    return LevenbergMarquardtState(point, output, jacobian, fields["caution"], size, is_fresh=is_fresh)


def _find_output(climb: Fields, dataset: Dataset) -> Tensor:
    output: Tensor = (
        climb["tangent"].output if climb["tangent"] else _find_outputs(climb["point"][None], dataset)[0]
    )
    return output


def _find_outputs(points: Tensor, dataset: Dataset) -> Tensor:
    """Return the outputs that `dataset` holds for `points`, with a row of NaN for a point that it lacks."""
    distances, rows = torch.cdist(points, dataset.points, p=math.inf).min(1)
    return dataset.outputs[rows].masked_fill(distances[:, None] > 0, math.nan)
