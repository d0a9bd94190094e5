"""The families of models that the selector compares. A new residual model is one line in `FAMILIES`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from zoapmc.models.dataset import Dataset
from zoapmc.models.model import Model
from zoapmc.models.normalization import Normalization
from zoapmc.models.residuals.gaussian_process import GaussianProcessResidual
from zoapmc.models.residuals.mlp import MlpResidual
from zoapmc.models.residuals.quadratic import QuadraticResidual
from zoapmc.models.stage import Residual, Stage
from zoapmc.models.stages.hammerstein import fit_hammerstein
from zoapmc.models.stages.local_linear import fit_local_linear
from zoapmc.models.stages.single_index import fit_single_index
from zoapmc.models.training_data import TrainingData


@dataclass(frozen=True)
class FitContext:
    dataset: Dataset
    """The successful queries that are not held out."""
    inverse_noise_std: Tensor
    identified_model: Model | None
    """The chain that a detector initialised."""
    normalization: Normalization | None
    """Given if the simulator is to be learned by regression."""
    rng: torch.Generator

    @cached_property
    def data(self) -> TrainingData:
        assert self.normalization
        return self.normalization.build_training_data(self.dataset)


Family = Callable[[FitContext, Model | None], Model | None]
"""Fits a model, starting from the family's previous one. It returns None if it does not apply."""


def keep_identified(context: FitContext, previous: Model | None) -> Model | None:
    return context.identified_model


def refit_identified(context: FitContext, previous: Model | None) -> Model | None:
    model = context.identified_model
    return (
        model.refit(context.dataset, context.inverse_noise_std, context.rng)
        if model and model.is_trainable
        else None
    )


def fit_chain(
    fit: Callable[[TrainingData], tuple[Stage, ...]], context: FitContext, previous: Model | None
) -> Model | None:
    stages = fit(context.data) if context.normalization else ()
    return Model(stages, normalization=context.normalization) if stages else None


def fit_residual(kind: type[Residual], context: FitContext, previous: Model | None) -> Model | None:
    """Fit a residual model to what the Jacobians at the modes leave, or to the outputs if there are none."""
    if not context.normalization:
        return None
    stages = fit_local_linear(context.data)
    chain_outputs = Model(stages).predict(context.data.inputs)
    residual = kind.fit(context.data, chain_outputs, previous.residual if previous else None, context.rng)
    return Model(stages, residual, context.normalization) if residual else None


FAMILIES: dict[str, Family] = {
    "identified chain": keep_identified,
    "refitted chain": refit_identified,
    "local linear": partial(fit_chain, fit_local_linear),
    "hammerstein": partial(fit_chain, fit_hammerstein),
    "single index": partial(fit_chain, fit_single_index),
    "quadratic": partial(fit_residual, QuadraticResidual),
    "gaussian process": partial(fit_residual, GaussianProcessResidual),
    "mlp": partial(fit_residual, MlpResidual),
}
"""In order of increasing cost."""
SLOW_FAMILIES = ("mlp",)
"""Their fit takes longer than the rest of a round."""
