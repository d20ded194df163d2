"""The one small network that every head is made of, and what passes between backbones and heads."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class FeatureMap(NamedTuple):
    """What an encoder made of one camera. Positions run from -1 to 1 across the picture, down and then right."""

    values: Tensor
    """(B, T, channels, rows, columns)."""
    offset: Tensor
    """(B, 2): where the map's centre lies in the recorded picture, which augmentation has shifted."""

    def positions(self) -> Tensor:
        """Where each cell lies in the recorded picture, (B, 1, rows * columns, 2).

        Undoing the shift teaches an encoder to track things, without blurring where they are in the scene.
        """
        axes = [(2 * torch.arange(size, device=self.offset.device) + 1) / size - 1 for size in self.values.shape[3:]]
        centres = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 1)
        return centres + self.offset[:, None, None]


@dataclass(frozen=True)
class Context:
    """What a backbone made of an observation."""

    features: Tensor
    """(B, width)."""
    tokens: Tensor | None = None
    """(B, N, width), for a head that attends to them."""
    memory: tuple[tuple[Tensor, Tensor], ...] = ()
    """A language model's cached keys and values, each (B, heads, T, head size), by layer."""
    attention_mask: Tensor | None = None
    """(B, T), false where the memory is padding."""
    dim_mask: Tensor | None = None
    """(B, 1, D), 0 on the dimensions that a row's robot lacks."""


class Trunk(nn.Module):
    """Residual blocks from (..., width) to (..., outputs), or without `outputs`, to the last hidden state."""

    def __init__(self, width: int, depth: int, outputs: int | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs) if outputs else nn.Identity())

    def forward(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = hidden + block(hidden)
        result: Tensor = self.out(hidden)
        return result.float()


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, outputs))


def time_features(time: Tensor) -> Tensor:
    """Noise levels (B,) from 0 to 1, as waves (B, 8)."""
    angles = time[:, None] * time.new_tensor([1.5, 3, 6, 12])
    return torch.cat([angles.sin(), angles.cos()], 1)


def seeded_rng() -> np.random.Generator:
    """A NumPy generator that follows PyTorch's seed, which differs between steps and between loader workers."""
    return np.random.default_rng(int(torch.randint(1 << 62, ())))


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the real entries only, so that padding neither trains nor dilutes."""
    mask = mask.expand_as(values)
    return (values * mask).sum() / mask.sum().clamp(min=1)
