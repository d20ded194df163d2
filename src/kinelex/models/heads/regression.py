"""Heads that give a whole chunk in one pass: plain regression, and ACT's conditional VAE."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.layers import Context, Trunk, masked_mean, mlp

LATENT, KL_WEIGHT = 32, 10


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


class CVAEHead(RegressionHead):
    """L1 regression with a latent that sees the chunk in training, and is zero at run time."""

    def __init__(self, b: Blueprint) -> None:
        super().__init__(b, Regressor(b), power=1)
        self.encoder = mlp(b.width + b.horizon * b.dims, b.width, 2 * LATENT)
        self.style = nn.Linear(LATENT, b.width, bias=False)

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        mean, log_variance = (
            self.encoder(torch.cat([context.features, (chunk * mask).flatten(1)], 1)).float().chunk(2, 1)
        )
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence: Tensor = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(1).mean()
        styled = replace(context, features=context.features + self.style(latent))
        return super().loss(styled, chunk, mask) + KL_WEIGHT * divergence
