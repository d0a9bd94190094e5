"""The saved model of an earlier run, if it predicts this job's simulator."""

from dataclasses import replace

from zoapmc.designs.context import DesignContext
from zoapmc.designs.jacobian import JacobianEstimator
from zoapmc.queries import QueryDesign
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.linear import LinearStrategy
from zoapmc.samplers.surrogate.strategies.strategy import Strategy


class SavedModelStrategy(Strategy):
    name = "testing the saved model"

    def is_applicable(self, context: DesignContext, state: SurrogateState) -> bool:
        return (
            context.problem.has_residuals
            and context.options.saved_jacobian is not None
            and not context.budget.spent
        )

    def propose(self, context: DesignContext, state: SurrogateState) -> QueryDesign[SurrogateState]:
        problem, saved = context.problem, context.options.saved_jacobian
        assert saved
        if not (yield from JacobianEstimator(context).verify(saved)):
            return replace(state, phase="rejected")
        context.budget.announce(0)
        saved = replace(
            saved, properties=saved.properties.rescale(problem.compute_inverse_noise_std(problem.data))
        )
        return replace(
            state,
            strategy=LinearStrategy.name,
            properties=saved.properties,
            jacobian=saved,
            anchor=(saved.point, saved.output),
            diagnostics={"model_reused": True},
        )
