"""Adam for a network, with a state that can be checkpointed."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from zoapmc.formats.state import renamed_from, stored


@renamed_from("AdamState", first="first_moments", second="second_moments", counts="step_counts")
@stored
class AdamState:
    weights: list[Tensor]
    first_moments: list[Tensor]
    second_moments: list[Tensor]
    step_counts: list[Tensor]


class AdamOptimizer:
    """Trains `module` in place, from its present weights or from those of `state`."""

    def __init__(self, module: nn.Module, state: AdamState | None = None) -> None:
        self.parameters: list[Tensor] = list(module.parameters())
        self.first_moments, self.second_moments = (
            [torch.zeros_like(p) for p in self.parameters] for _ in range(2)
        )
        self.step_counts = [p.new_zeros(()) for p in self.parameters]
        if state:
            saved = state.weights + state.first_moments + state.second_moments + state.step_counts
            for tensor, value in zip(
                self.parameters + self.first_moments + self.second_moments + self.step_counts,
                saved,
                strict=True,
            ):
                tensor.detach().copy_(value)

    @property
    def state(self) -> AdamState:
        groups = self.parameters, self.first_moments, self.second_moments, self.step_counts
        return AdamState(*([value.detach().clone() for value in group] for group in groups))

    def update(self, loss: Tensor, rate: float) -> None:
        """Take one step at the learning rate `rate`, with the gradient's norm clipped to 1."""
        gradients = list(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
        scale = nn.utils.get_total_norm(gradients).clamp_min(1)
        with torch.no_grad():
            adam(
                self.parameters,
                # The fused kernel needs each gradient laid out in memory as its parameter is.
                [
                    torch.div(g, scale, out=torch.empty_like(p))
                    for g, p in zip(gradients, self.parameters, strict=True)
                ],
                self.first_moments,
                self.second_moments,
                [],
                self.step_counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )


def load_weights(module: nn.Module, weights: list[Tensor]) -> None:
    for parameter, value in zip(module.parameters(), weights, strict=True):
        parameter.detach().copy_(value)


def compute_learning_rate(rate: float, progress: float) -> float:
    """Return the learning rate: a short warmup to `rate`, then a linear decay to zero at `progress` 1."""
    return rate * min(0.1 + 50 * progress, 1, 1.25 * (1 - progress))
