"""The one small network that every head is made of, and what passes between backbones and heads."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn


class Inputs(NamedTuple):
    vector: Tensor
    """(B, features): the state, and the steps already committed."""
    images: Tensor | None = None
    """(B, cameras, patches, channels), from the frozen image encoder."""
    prompts: list[str] | None = None


@dataclass(frozen=True)
class Context:
    """What a backbone made of an observation."""

    features: Tensor
    """(B, width)."""
    memory: tuple[tuple[Tensor, Tensor], ...] = ()
    """A language model's cached keys and values, each (B, heads, T, head size), by layer."""
    seen: Tensor | None = None
    """(B, T), false where the memory is padding."""
    real: Tensor | None = None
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


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the real entries only, so that padding neither trains nor dilutes."""
    mask = mask.expand_as(values)
    return (values * mask).sum() / mask.sum().clamp(min=1)
