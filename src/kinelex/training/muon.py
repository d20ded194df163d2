"""Muon (Jordan et al., 2024): a step for matrices, as long in their weak directions as in their strong ones."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NARROWEST = 32
STEP_SIZE = 0.4
"""About the RMS of a step, in learning rates."""
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
"""The odd polynomial that drives singular values toward 1."""
ITERATIONS = 4


def matrices(network: nn.Module) -> list[Tensor]:
    """The trained weights of the linear and convolutional layers that are wide both ways."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)]
    weights = dict.fromkeys(layer.weight for layer in layers if layer.weight.requires_grad)
    return [weight for weight in weights if min(weight.flatten(1).shape) >= NARROWEST]


def orthogonalize(stack: Tensor) -> Tensor:
    """Matrices (N, rows, columns) with the same singular vectors, and singular values near 1."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalize(stack.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    stack = stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(ITERATIONS):
        gram = stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        stack = torch.baddbmm(stack, polynomial, stack, beta=linear)
    return stack


class Muon:
    """Unlike PyTorch's own, it takes convolutions, steps matrices of one shape together, and obeys autocast."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self.weight_decay = weight_decay
        self.groups: dict[str, list[Tensor]] = defaultdict(list)
        for weight in weights:
            self.groups[f"momentum {tuple(weight.shape)}"].append(weight)
        self.momenta = {name: torch.zeros_like(torch.stack(group).flatten(2)) for name, group in self.groups.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for name, group in self.groups.items():
            gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in group]
            gradient = torch.stack(gradients).flatten(2)
            momentum = self.momenta[name].lerp_(gradient, 1 - MOMENTUM)
            updates = orthogonalize(gradient.lerp_(momentum, MOMENTUM))
            length = rate * STEP_SIZE * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(group, updates, strict=True):
                weight.mul_(1 - rate * self.weight_decay).sub_(update.reshape(weight.shape), alpha=length)
