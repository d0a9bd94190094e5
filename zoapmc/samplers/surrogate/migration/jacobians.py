"""Converts the format 1 states that hold one Jacobian: linear probing, and Gauss-Newton searches."""

from dataclasses import replace

from zoapmc.designs.optimization.multi_start import MultiStartState
from zoapmc.designs.optimization.optimizer import LevenbergMarquardtState, Mode
from zoapmc.inference.method import Posterior
from zoapmc.models.dataset import Dataset
from zoapmc.models.jacobian_estimate import JacobianEstimate
from zoapmc.operators.matrix import ProbedOperator
from zoapmc.problem.inverse_problem import InverseProblem
from zoapmc.samplers.surrogate.migration.records import Fields, LegacyRecord
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.linear import LinearStrategy
from zoapmc.samplers.surrogate.strategies.linearization import LinearizationStrategy


def migrate_jacobian(record: LegacyRecord, problem: InverseProblem) -> JacobianEstimate:
    """Convert the class `Model`, which is also the saved model of a linear simulator."""
    fields, shapes = record.fields, tuple(tuple(part.shape) for part in problem.unknown.parts)
    operator = (
        fields.get("found")
        or fields.get("windowed")
        or ProbedOperator(
            fields["blocks"],
            len(fields["base"]),
            fields["frame"],
            shapes,
            prior_basis=problem.prior.spectrum.basis,
            nonzeros_per_output=fields.get("per_row"),
        )
    )
    is_traced = isinstance(operator, ProbedOperator) and not operator.blocks and fields["tried"]
    return JacobianEstimate(
        fields["centre"],
        fields["base"],
        fields["survey"],
        None if is_traced else operator,
        fields["tried"],
        fields["slack"],
        fields.get("is_approximate", False),
        fields.get("repeats", 1),
    )


def migrate_secant_state(fields: Fields, problem: InverseProblem) -> SurrogateState:
    jacobian = migrate_jacobian(fields["model"], problem)
    state = SurrogateState(
        fields.get("paid") or Dataset.create_empty(problem),
        strategy=LinearStrategy.name,
        properties=jacobian.properties,
        jacobian=jacobian,
        anchor=(fields["point"], fields["output"]),
        chi2=fields["misfit"],
        diagnostics={"model_reused": fields["is_reused"]},
    )
    if fields["stage"] == "streaming":
        proposal = Posterior(problem.project_to_bounds(fields["passes"].samples))
        return replace(state, phase="validating", proposal=proposal, correction_progress=fields["passes"])
    if jacobian.properties.is_linear:
        return state
    search = _migrate_search(fields, problem)
    state = replace(state, strategy=LinearizationStrategy.name, search=search)
    return replace(state, phase="sampling") if search.is_finished else state


def migrate_contest_state(fields: Fields, problem: InverseProblem) -> SurrogateState:
    """Each finished start becomes a mode. Format 1 kept only the best one's Jacobian, which alone is used."""
    state = migrate_secant_state(fields["current"].fields, problem)
    if not (fields["best"] and state.search):
        return state
    best = _migrate_optimizer_state(fields["best"].fields, problem)
    modes = tuple(
        Mode(best, finish["cost"], finish["mean"], best.point.new_tensor(finish["variance"]).sqrt())
        for finish in (record.fields for record in fields["finishes"])
    )
    return replace(state, search=replace(state.search, modes=modes, start_count=len(modes)))


def _migrate_search(fields: Fields, problem: InverseProblem) -> MultiStartState:
    """Without a prior density, a search goes on until a second start has confirmed its mode or failed to."""
    current, queue = _migrate_optimizer_state(fields, problem), Dataset.create_empty(problem)
    agreements = [check.passed for check in fields.get("checks", ()) if check.name == "unconfirmed_modes"]
    if fields["stage"] not in ("probing", "searching") and (problem.has_prior_density or agreements):
        mode = replace(_build_mode(current, problem), visit_count=1 + any(agreements))
        return MultiStartState(queue, 0, modes=(mode,), start_count=mode.visit_count, is_finished=True)
    rival = fields["rival"]
    modes = (_build_mode(_migrate_optimizer_state(rival.fields, problem), problem),) if rival else ()
    return MultiStartState(queue, 0, current, modes=modes, start_count=len(modes))


def _migrate_optimizer_state(fields: Fields, problem: InverseProblem) -> LevenbergMarquardtState:
    return LevenbergMarquardtState(
        fields["point"],
        fields["output"],
        migrate_jacobian(fields["model"], problem),
        damping=fields["caution"],
        target_rank=fields["wanted"],
        max_rank=fields["most"],
        is_probing=fields["stage"] == "probing",
        is_fresh=fields["is_fresh"],
        iteration_count=fields["rounds"],
    )


def _build_mode(state: LevenbergMarquardtState, problem: InverseProblem) -> Mode[LevenbergMarquardtState]:
    return Mode(state, float(problem.likelihood.compute_misfit(state.output[None])), state.point)
