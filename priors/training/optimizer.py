"""One step of denoiser training, without host synchronisation, so that it replays as one CUDA graph."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional

from ..denoiser import Denoiser

WEIGHT_DECAY = 0.05
MOMENTUM = 0.95
SECOND_MOMENTUM = 0.99
NOISE_BIN_COUNT = 24


def orthogonalize(x: Tensor) -> Tensor:
    """Map each singular value of the wide matrices `x` to about one (Muon's Newton-Schulz iteration)."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class MuonOptimizer:
    """Muon for the inner convolutions and Adam for the rest, on one flat vector of float32 weights.

    torch.optim.Muon takes no convolutions. On a GPU the network runs in float16: bfloat16 would round away
    the noise at the lowest levels. `state` is everything that a resumed run needs.
    """

    def __init__(self, denoiser: Denoiser) -> None:
        self.shapes = [parameter.shape for parameter in denoiser.unet.parameters()]
        weights = torch.cat([parameter.detach().flatten() for parameter in denoiser.unet.parameters()])
        self.denoiser = denoiser.cast(torch.float16 if weights.is_cuda else torch.float32)
        self.parameters = list(self.denoiser.unet.requires_grad_().parameters())
        self.state = {
            "weights": weights,
            "average": weights.clone(),
            "momentum": torch.zeros_like(weights),
            "second_momentum": torch.zeros_like(weights),
            "binned_loss": weights.new_full((2, NOISE_BIN_COUNT), 0.01),
            "loss_scale": weights.new_tensor(256.0),
            "count": weights.new_zeros(()),
        }
        self.learning_rate = weights.new_zeros(())
        self.convolution_groups: dict[int, list[int]] = defaultdict(list)
        """Indices of parameters, by their output channels: each group is orthogonalised as one batch."""
        for index, (name, parameter) in enumerate(denoiser.unet.named_parameters()):
            if parameter.ndim == 4 and not name.startswith(("conv_in", "conv_out")):
                self.convolution_groups[len(parameter)].append(index)
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._pool = torch.cuda.graph_pool_handle() if weights.is_cuda else None

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split([shape.numel() for shape in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    @torch.no_grad()
    def load_weights(self, denoiser: Denoiser, vector: Tensor) -> Denoiser:
        torch._foreach_copy_(list(denoiser.unet.parameters()), self.unflatten(vector))
        return denoiser

    def step(self, clean: Tensor, sigma: Tensor, noise: Tensor, learning_rate: float) -> None:
        self.learning_rate.fill_(learning_rate)
        if not clean.is_cuda:
            self._step(clean, sigma, noise)
        elif clean.shape in self._graphs:
            graph, inputs = self._graphs[clean.shape]
            torch._foreach_copy_(inputs, [clean, sigma, noise])
            graph.replay()
        else:
            self._capture_graph([clean.clone(), sigma.clone(), noise.clone()])

    def _capture_graph(self, inputs: list[Tensor]) -> None:
        """Run one step on `inputs` as a warm-up, then capture the step as a CUDA graph, which executes
        nothing.
        """
        with torch.cuda.device(inputs[0].device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._step(*inputs)
            with torch.cuda.graph(graph, pool=self._pool, stream=stream):
                self._step(*inputs)
        self._graphs[inputs[0].shape] = graph, inputs

    def _step(self, clean: Tensor, sigma: Tensor, noise: Tensor) -> None:
        denoised = self.load_weights(self.denoiser, self.state["weights"])(
            clean + sigma[:, None, None, None] * noise, sigma
        )
        losses = (denoised - clean).square().mean((1, 2, 3)) / self.denoiser.schedule.compute_scalings(
            sigma
        ).output ** 2
        loss = (losses / self._update_running_loss(sigma, losses.detach())).mean()
        gradients = torch.autograd.grad(loss * self.state["loss_scale"], self.parameters)
        self._update_weights(torch.cat([gradient.flatten() for gradient in gradients]).float())

    def _update_running_loss(self, sigma: Tensor, losses: Tensor) -> Tensor:
        """Update and return the running mean loss in the bin of each `sigma`, which normalises the noise
        levels.
        """
        schedule, binned = self.denoiser.schedule, self.state["binned_loss"]
        position = (sigma / schedule.sigma_min).log() / math.log(schedule.sigma_max / schedule.sigma_min)
        bins = (position * NOISE_BIN_COUNT).long().clamp(0, NOISE_BIN_COUNT - 1)
        membership = (bins[:, None] == torch.arange(NOISE_BIN_COUNT, device=sigma.device)).float()
        binned.lerp_(torch.stack([losses.nan_to_num(1, 1) @ membership, membership.sum(0)]), 0.005)
        return (binned[0] / binned[1])[bins].clamp(min=1e-3)

    def _update_weights(self, gradient: Tensor) -> None:
        state = self.state
        norm = gradient.norm()
        is_finite = norm.isfinite()
        state["loss_scale"].mul_(torch.where(is_finite, 1.001, 0.5)).clamp_(max=8192)
        gradient = torch.where(is_finite, gradient / norm.clamp(min=1e-12), 0)

        count = state["count"].add_(1)
        lookahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
        second = state["second_momentum"].lerp_(gradient**2, (1 / count).clamp(min=1 - SECOND_MOMENTUM))
        update = lookahead / (second.sqrt() + 1e-10)
        sources, targets = self.unflatten(lookahead), self.unflatten(update)
        for rows, group in self.convolution_groups.items():
            widths = [self.shapes[index][1:].numel() for index in group]
            padded = [
                functional.pad(sources[i].flatten(1), (0, max(widths) - w))
                for i, w in zip(group, widths, strict=True)
            ]
            for index, width, matrix in zip(group, widths, orthogonalize(torch.stack(padded)), strict=True):
                # Scaled to the usual size of Adam's update, so that one learning rate serves both.
                torch.mul(matrix[:, :width], 0.2 * math.sqrt(max(rows, width)), out=targets[index].flatten(1))
        state["weights"].sub_(self.learning_rate * update.add_(state["weights"], alpha=WEIGHT_DECAY))
        state["average"].lerp_(state["weights"], (30 / count).clamp(max=1))
