"""Carries the queries that a checkpoint of format 1 has paid for into the loop's state."""

from dataclasses import replace

from zoapmc.inference.method import Posterior
from zoapmc.models.dataset import Dataset
from zoapmc.models.model import Model
from zoapmc.models.stages.ensemble import EnsembleStage
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.samplers.surrogate.migration import operators  # noqa: F401
from zoapmc.samplers.surrogate.migration.chains import count_tried_detectors, migrate_form
from zoapmc.samplers.surrogate.migration.jacobians import migrate_contest_state, migrate_secant_state
from zoapmc.samplers.surrogate.migration.records import Fields, LegacyRecord
from zoapmc.samplers.surrogate.migration.regression import build_regression_state, migrate_learning_state
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.chain import ChainStrategy
from zoapmc.samplers.surrogate.strategies.ensemble import EnsembleStrategy
from zoapmc.samplers.surrogate.strategies.global_regression import GlobalRegressionStrategy
from zoapmc.samplers.surrogate.validation import describe_model

DETECTION_STRATEGIES = (ChainStrategy.name, GlobalRegressionStrategy.name)
"""Format 1 tried the equivalents of these before its stage `formless`, and so before any `ContestState`."""


def migrate_state(record: LegacyRecord, problem: InverseProblem) -> SurrogateState:
    """Return the loop's state for `record`, the sampler's state in format 1.

    Final samples are kept if their checks were stored too. Otherwise they are drawn and validated again.
    """
    fields, state = record.fields, _migrate_queries(record, problem)
    if not (fields.get("stage") == "done" and fields.get("checks")):
        return state
    return replace(
        state,
        phase="done",
        posterior=Posterior(fields["samples"], method=fields.get("route", "guided diffusion")),
        checks=fields["checks"],
        chi2=fields["misfit"],
        diagnostics=state.diagnostics | describe_model(state),
    )


def _migrate_queries(record: LegacyRecord, problem: InverseProblem) -> SurrogateState:
    fields = record.fields
    match record.class_name:
        case "SecantState":
            return migrate_secant_state(fields, problem)
        case "ContestState":
            return replace(migrate_contest_state(fields, problem), exhausted_strategies=DETECTION_STRATEGIES)
        case "FormingState":
            return _migrate_forming_state(fields, problem)
        case "EnsembleState":
            return _migrate_ensemble_state(fields, problem)
        case "EmulationState":
            return build_regression_state(Dataset(fields["points"], fields["outputs"]), fields["survey"])
    return migrate_learning_state(fields, problem)


def _migrate_ensemble_state(fields: Fields, problem: InverseProblem) -> SurrogateState:
    return SurrogateState(
        Dataset.create_empty(problem),
        strategy=EnsembleStrategy.name,
        properties=fields["survey"],
        member_indices=fields["order"][fields["drawn"] :],
        model=Model((EnsembleStage(fields["points"], fields["outputs"]),)),
        diagnostics={"prior_draws": len(fields["points"])},
    )


def _migrate_forming_state(fields: Fields, problem: InverseProblem) -> SurrogateState:
    """The field `ledger` holds validation points, and a form's field `own` holds its training set."""
    dataset, form, stage = fields["ledger"], fields["form"], fields["stage"]
    state = SurrogateState(
        dataset, properties=fields["survey"], detector_index=count_tried_detectors(fields["tried"])
    ).mark_validation_rows(dataset, len(dataset.points), holds_out_all=True)
    if stage == "formless":
        return replace(state, exhausted_strategies=DETECTION_STRATEGIES, held_out_count=0)
    if stage == "finding":
        return replace(state, strategy=ChainStrategy.name)
    training = form.fields.get("own") or Dataset.create_empty(problem)
    if form.class_name == "Whole":
        state = build_regression_state(training.append(dataset.points, dataset.outputs), fields["survey"])
        return replace(state, exhausted_strategies=(ChainStrategy.name,))
    return replace(
        state,
        dataset=dataset.append(training.points, training.outputs),
        phase="sampling",
        strategy=ChainStrategy.name,
        model=migrate_form(form, problem),
        is_draft=stage == "learning",
    )
