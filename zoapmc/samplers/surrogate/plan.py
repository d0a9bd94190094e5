"""The strategies in order of preference. The loop and `zoapmc check` both follow this plan."""

from zoapmc.designs.context import DesignContext
from zoapmc.samplers.surrogate.round_size import limit_budget
from zoapmc.samplers.surrogate.state import SurrogateState
from zoapmc.samplers.surrogate.strategies.chain import ChainStrategy
from zoapmc.samplers.surrogate.strategies.characterization import CharacterizationStrategy
from zoapmc.samplers.surrogate.strategies.ensemble import EnsembleStrategy
from zoapmc.samplers.surrogate.strategies.global_regression import GlobalRegressionStrategy
from zoapmc.samplers.surrogate.strategies.linear import LinearStrategy
from zoapmc.samplers.surrogate.strategies.linearization import LinearizationStrategy
from zoapmc.samplers.surrogate.strategies.local_regression import LocalRegressionStrategy
from zoapmc.samplers.surrogate.strategies.saved_model import SavedModelStrategy
from zoapmc.samplers.surrogate.strategies.strategy import Strategy

STRATEGIES: dict[str, Strategy] = {
    strategy.name: strategy
    for strategy in (
        SavedModelStrategy(),
        CharacterizationStrategy(),
        ChainStrategy(),
        LinearStrategy(),
        EnsembleStrategy(),
        GlobalRegressionStrategy(),
        LocalRegressionStrategy(),
        LinearizationStrategy(),
    )
}


def select_strategy(context: DesignContext, state: SurrogateState) -> str | None:
    """Return the name of the first strategy that applies and has not been rejected."""
    candidates = (strategy for name, strategy in STRATEGIES.items() if name not in state.exhausted_strategies)
    return next(
        (each.name for each in candidates if each.is_applicable(limit_budget(context, state, each), state)),
        None,
    )
