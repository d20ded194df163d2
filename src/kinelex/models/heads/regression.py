"""Heads that give a whole chunk in one pass."""

from torch import Tensor, nn

from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.layers import Context, Trunk, masked_mean


class Regressor(nn.Module):
    """A context to a flat chunk, (B, H * D)."""

    def __init__(self, b: Blueprint) -> None:
        super().__init__()
        self.trunk = Trunk(b.width, b.depth, b.horizon * b.dims)

    def forward(self, context: Context) -> Tensor:
        chunk: Tensor = self.trunk(context.features)
        return chunk


class RegressionHead(Head):
    """Squared error (`power` 2) learns the mean of what was demonstrated; L1 (`power` 1) its median."""

    def __init__(self, blueprint: Blueprint, network: nn.Module, power: int) -> None:
        super().__init__(blueprint)
        self.network, self.power = network, power

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        return masked_mean((self._predict(context) - chunk).abs() ** self.power, mask)

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        return self._predict(context)

    def _predict(self, context: Context) -> Tensor:
        chunk: Tensor = self.network(context)
        return chunk.reshape(-1, *self.shape)
