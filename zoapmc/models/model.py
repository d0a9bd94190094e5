"""The surrogate model: a chain of stages, an optional residual model, and the model's error."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from zoapmc.formats.state import stored
from zoapmc.models.dataset import Dataset
from zoapmc.models.joint_fit import fit_jointly
from zoapmc.models.normalization import Normalization
from zoapmc.models.stage import Residual, Stage
from zoapmc.models.stages.affine import AffineStage
from zoapmc.models.training_data import TrainingData
from zoapmc.operators.autograd import RowwiseJacobian
from zoapmc.operators.linear_operator import LinearOperator


@stored
class Model:
    """Predicts the simulator's outputs from latent rows, as chain(x) + residual(x)."""

    stages: tuple[Stage, ...]
    residual: Residual | None = None
    normalization: Normalization | None = None
    """If given, the stages and the residual map its inputs to its targets."""
    error_variance: Tensor | None = None
    """The variance of the model's independent error in each output. It counts as noise."""
    error_factor: Tensor | None = None
    """F of shape (k, m), where FᵀF is the covariance of the error that is correlated across outputs."""

    @property
    def name(self) -> str:
        if self.affine_stage:
            return LinearOperator.name
        chain = " → ".join(stage.name for stage in self.stages)
        return " + ".join(filter(None, [chain, self.residual.name if self.residual else ""]))

    @property
    def affine_stage(self) -> AffineStage | None:
        """The only stage, if the model is affine in the latent."""
        is_single_stage = len(self.stages) == 1 and not (self.residual or self.normalization)
        return self.stages[0] if is_single_stage and isinstance(self.stages[0], AffineStage) else None

    @property
    def is_trainable(self) -> bool:
        return self.residual is not None or any(stage.get_parameters() for stage in self.stages)

    def predict(self, x: Tensor) -> Tensor:
        targets = self.predict_targets(x)
        return self.normalization.to_outputs(targets) if self.normalization else targets

    def predict_targets(self, x: Tensor) -> Tensor:
        inputs = self.normalization.to_inputs(x) if self.normalization else x
        outputs = self._apply_chain(inputs)
        return outputs + self.residual.apply(inputs) if self.residual else outputs

    def linearize(self, x: Tensor) -> tuple[Tensor, LinearOperator]:
        """Return the outputs, and a Jacobian whose products take one row for each row of `x`."""
        parts = [*self.stages, *filter(None, [self.residual])]
        if self.normalization or (self.stages and self.residual):
            jacobian = RowwiseJacobian(self.predict, x)
            return jacobian.output.detach(), jacobian
        x, operator = parts[0].linearize(x)
        for stage in parts[1:]:
            x, outer = stage.linearize(x)
            operator = outer @ operator
        return x, operator

    def compute_nonlinear_inputs(self, x: Tensor) -> Tensor:
        """Return the inputs of the first stage that is not affine."""
        inputs = self.normalization.to_inputs(x) if self.normalization else x
        return (
            self.stages[0].apply(inputs)
            if self.stages and isinstance(self.stages[0], AffineStage)
            else inputs
        )

    def refit(self, dataset: Dataset, inverse_noise_std: Tensor, rng: torch.Generator) -> Self:
        """Refit the parameters to the successful queries in `dataset`, from their current values."""
        if self.normalization:
            data = self.normalization.build_training_data(dataset)
        else:
            data = TrainingData(dataset.points, dataset.outputs, inverse_noise_std)
        model = replace(self, stages=fit_jointly(self.stages, data))
        if not self.residual:
            return model
        residual = self.residual.fit(data, model._apply_chain(data.inputs), self.residual, rng)
        return replace(model, residual=residual or self.residual)

    def _apply_chain(self, inputs: Tensor) -> Tensor:
        """Apply the stages to `inputs` in order. Return zeros if there are no stages."""
        for stage in self.stages:
            inputs = stage.apply(inputs)
        return inputs if self.stages else inputs.new_zeros(len(inputs), 1)
