"""The plain softmax head over any tokenizer, and its two small decoders."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kinelex.base.arrays import Array
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.layers import Context, Trunk
from kinelex.tokenizers import Tokenizer, Tokens

POSITIONS = 256
"""A variable-length sequence has this many positions of its own; later ones share the last."""


class Lexicon(nn.Module):
    """A vector for each id. Neighbouring bins mean nearly the same, so theirs share a smooth part."""

    waves: Tensor

    def __init__(self, tokenizer: Tokenizer, width: int, spread: float) -> None:
        super().__init__()
        size, waves = tokenizer.vocab_size - tokenizer.first_id, torch.arange(1, 33 if tokenizer.stepwise else 1)
        cosines = torch.cos(torch.pi * torch.linspace(0, 1, size)[:, None] * waves) / waves**0.5
        self.register_buffer("waves", cosines, persistent=False)
        self.own = nn.Parameter(spread * (0.1 if tokenizer.stepwise else 1) * torch.randn(size, width))
        self.smooth = nn.Parameter(spread * torch.randn(len(waves), width)) if tokenizer.stepwise else None

    def table(self) -> Tensor:
        return self.own if self.smooth is None else self.own + (self.waves @ self.smooth).float()

    def embed(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.table())

    def score(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.table()).float()


class Decoder(nn.Module, ABC):
    """Scores ids, which it counts from the tokenizer's `first_id`."""

    parallel = False

    @abstractmethod
    def forward(self, context: Context, ids: Tensor, real: Tensor) -> Tensor:
        """Logits (N, V) for the N positions of `ids` (B, L) at which `real` is true, each from the ids before it."""

    @abstractmethod
    def start(self, context: Context) -> Any:
        """The cache before the first id."""

    @abstractmethod
    def step(self, cache: Any, previous: Tensor, position: Tensor) -> tuple[Tensor, Any]:
        """Logits (B, V) at `position`, a scalar, given the id (B,) before it; and the new cache."""


class CausalDecoder(Decoder):
    """Reads the id before, and a running sum of all earlier ids, each marked by its position. The sum is its cache."""

    def __init__(self, b: Blueprint, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.last, self.quiet = (tokenizer.length or POSITIONS) - 1, min(1, 4 / (tokenizer.length or 16) ** 0.5)
        self.words, self.places = Lexicon(tokenizer, 2 * b.width, 0.1), nn.Embedding(self.last + 1, 2 * b.width)
        self.trunk, self.out = Trunk(b.width, b.depth, None), Lexicon(tokenizer, b.width, 0.03)

    def _embed(self, previous: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """What an id adds to the running sum, and what only the next position sees."""
        lasting, latest = (self.words.embed(previous) * (positions > 0)[..., None]).chunk(2, -1)
        mark, place = self.places(positions.clamp(max=self.last)).chunk(2, -1)
        return self.quiet * lasting * mark, latest + 0.3 * place

    def forward(self, context: Context, ids: Tensor, real: Tensor) -> Tensor:
        lasting, latest = self._embed(ids.roll(1, 1), torch.arange(ids.shape[1], device=ids.device))
        return self.out.score(self.trunk((context.features[:, None] + lasting.cumsum(1) + latest)[real]))

    def start(self, context: Context) -> Tensor:
        return context.features

    def step(self, cache: Tensor, previous: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        lasting, latest = self._embed(previous, position)
        return self.out.score(self.trunk(cache + lasting + latest)), cache + lasting


class ParallelDecoder(Decoder):
    """Scores all positions in one pass, each without the ids before it."""

    parallel = True

    def __init__(self, b: Blueprint, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.places = nn.Parameter(0.3 * torch.randn(tokenizer.length or POSITIONS, b.width))
        self.trunk, self.out = Trunk(b.width, b.depth, None), Lexicon(tokenizer, b.width, 0.03)

    def forward(self, context: Context, ids: Tensor, real: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device).clamp(max=len(self.places) - 1)
        return self.out.score(self.trunk((context.features[:, None] + self.places[positions])[real]))

    def start(self, context: Context) -> Tensor:
        return self.out.score(self.trunk(context.features[:, None] + self.places))

    def step(self, cache: Tensor, previous: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        return cache.index_select(1, position.clamp(max=len(self.places) - 1)[None])[:, 0], cache


class TokenHead(Head):
    """Cross-entropy on the tokenizer's ids; sampling follows its grammar, and stops when every row is complete.

    A transform mixes steps, so a padded chunk is encoded whole: its padding holds targets and stops deltas.
    """

    learns_ids = True

    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer, decoder: Decoder) -> None:
        super().__init__(blueprint)
        self.tokenizer, self.decoder = tokenizer, decoder

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        return self.token_loss(context, self.tokenizer.encode(chunk.cpu().numpy()), mask)

    def token_loss(self, context: Context, tokens: Tokens, mask: Tensor) -> Tensor:
        ids, real = (
            torch.as_tensor(x, device=mask.device) for x in (tokens.ids - self.tokenizer.first_id, tokens.mask)
        )
        if self.tokenizer.stepwise:
            real = real & mask.any(2, keepdim=True).expand_as(mask).flatten(
                1
            )  # padded dimensions are read back, so they train
        # Score a round number of positions: every new matrix size costs the CPU back end a fresh plan.
        scored = real | ((~real).flatten().cumsum(0) <= -real.sum() % 128).view_as(real)
        logits = self.decoder(context, ids.clamp(min=0), scored)
        return nn.functional.cross_entropy(logits, ids.masked_fill(~real, -1)[scored], ignore_index=-1)

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        cache, device = self.decoder.start(context), noise.device

        def logits(previous: Array, position: int) -> Array:
            nonlocal cache
            scores, cache = self.decoder.step(
                cache, torch.as_tensor(previous, device=device), torch.tensor(position, device=device)
            )
            return np.asarray(scores.detach().float().cpu() / max(self.blueprint.temperature, 1e-6))

        return torch.as_tensor(self.tokenizer.sample(logits, noise.cpu().numpy()), dtype=noise.dtype, device=device)

    def graphs(self) -> tuple[Callable[[Context, Tensor], Any], Callable[..., Any] | None]:
        return lambda context, _: self.decoder.start(context), self.decoder.step

    @property
    def representation(self) -> str:
        return self.tokenizer.name

    def sequential_steps(self, tokens: float) -> float:
        return 1 if self.decoder.parallel else tokens
