"""The head interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context
from kinelex.tokenizers import Tokens


class Head(nn.Module, ABC):
    """Chunks are (B, H, D) and normalised. The steps already committed reach a head inside its context."""

    learns_ids = False
    """True if its loss, or a part of it, is cross-entropy on every id of a chunk."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint, self.shape = blueprint, (blueprint.horizon, blueprint.dims)

    @abstractmethod
    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        """A scalar. `mask` (B, H, D) is false on padded steps and dimensions."""

    def token_loss(self, context: Context, chunk: Tensor, mask: Tensor, tokens: Tokens) -> Tensor:
        """`loss`, given the chunk's ids."""
        return self.loss(context, chunk, mask)

    def sample(self, context: Context, noise: Tensor | None = None) -> Tensor:
        """One chunk a row. Its only randomness is `noise`, standard normal (B, H * D), drawn here if not given."""
        if noise is None:
            noise = torch.randn(len(context.features), self.shape[0] * self.shape[1], device=context.features.device)
        return self.generate(context, noise)

    @abstractmethod
    def generate(self, context: Context, noise: Tensor) -> Tensor:
        """`sample`, given its noise."""

    def graphs(self) -> tuple[Callable[[Context, Tensor], Any], Callable[..., Any] | None]:
        """`sample` as functions of tensors, to export: its first pass, and the pass for each id if it writes some."""
        return self.sample, None

    @property
    def representation(self) -> str:
        """What it acts in: "continuous", unless it writes every id of its chunk in some tokenizer."""
        return "continuous"

    def sequential_steps(self, tokens: float) -> float:
        """The network calls that one chunk takes one after another, if its tokenizer spells it in `tokens`."""
        return 1
