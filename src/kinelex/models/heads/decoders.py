"""Small networks that score a chunk's ids, given a context."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context, Trunk, mlp
from kinelex.tokenizers import Tokenizer

HEAD_SIZE = 48
POSITIONS = 256
"""A variable-length sequence has this many positions of its own; later ones share the last."""
WAVES = 64


def _positions(tokenizer: Tokenizer) -> int:
    """Robots that share a vocabulary share a decoder too, whatever the length of each one's sequences."""
    return POSITIONS if tokenizer.universal else tokenizer.length or POSITIONS


class Lexicon(nn.Module):
    """A vector for each id. Where ids have a geometry, neighbours share a smooth part."""

    waves: Tensor

    def __init__(self, tokenizer: Tokenizer, width: int, spread: float) -> None:
        super().__init__()
        size = tokenizer.vocab_size - tokenizer.first_id
        if tokenizer.stepwise:
            numbers = torch.arange(1, 33)
            cosines = torch.cos(torch.pi * torch.linspace(0, 1, size)[:, None] * numbers) / numbers**0.5
            self.register_buffer("waves", cosines, persistent=False)
        elif (rows := tokenizer.embeddings(WAVES)) is not None:
            self.register_buffer("waves", torch.from_numpy(rows[tokenizer.first_id :]) * 2 / WAVES**0.5)
        smooth = hasattr(self, "waves")
        self.own = nn.Parameter(spread * (0.1 if smooth else 1) * torch.randn(size, width))
        self.smooth = nn.Parameter(spread * torch.randn(self.waves.shape[1], width)) if smooth else None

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


class AttentionBlock(nn.Module):
    """Causal self-attention and an MLP, each normalised first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, max(width // HEAD_SIZE, 1))
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width))

    def forward(self, hidden: Tensor, past: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The new `hidden` (B, L, width), and its keys and values (B, L, 2 * width).

        Given those of the `past`, `hidden` is the one position after them.
        """
        width = hidden.shape[2]
        queries, own = self.project(hidden).split([width, 2 * width], 2)
        seen = own if past is None else torch.cat([past, own], 1)
        queries, keys, values = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (queries, *seen.chunk(2, 2))
        )
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=past is None)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden), own


class AttentionDecoder(Decoder):
    """A causal transformer, with the context added at every position.

    Its cache is (B, 1 + ids so far, size): the context, and then each position's keys and values in all layers.
    """

    def __init__(self, b: Blueprint, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.width = b.width
        self.words = Lexicon(tokenizer, b.width, 0.1)
        self.places = nn.Embedding(_positions(tokenizer), b.width)
        self.blocks = nn.ModuleList(AttentionBlock(b.width) for _ in range(b.depth))
        self.norm = nn.LayerNorm(b.width)
        self.out = Lexicon(tokenizer, b.width, 0.03)

    def _embed(self, previous: Tensor, positions: Tensor) -> Tensor:
        places: Tensor = self.places(positions.clamp(max=self.places.num_embeddings - 1))
        return self.words.embed(previous) * (positions > 0)[..., None] + 0.3 * places

    def forward(self, context: Context, ids: Tensor, real: Tensor) -> Tensor:
        hidden = context.features[:, None] + self._embed(ids.roll(1, 1), torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            hidden, _ = block(hidden)
        return self.out.score(self.norm(hidden[real]))

    def start(self, context: Context) -> Tensor:
        return context.features[:, None].repeat(1, 1, 2 * len(self.blocks))

    def step(self, cache: Tensor, previous: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        hidden = cache[:, :1, : self.width] + self._embed(previous, position)[:, None]
        entries = []
        for block, past in zip(self.blocks, cache[:, 1:].split(2 * self.width, 2), strict=True):
            hidden, entry = block(hidden, past)
            entries.append(entry)
        return self.out.score(self.norm(hidden[:, 0])), torch.cat([cache, torch.cat(entries, 2)], 1)


class RunningSumDecoder(Decoder):
    """The decoder of version 1 policies. It reads the id before, and a sum of all earlier ids, which is its cache."""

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
        self.places = nn.Parameter(0.3 * torch.randn(_positions(tokenizer), b.width))
        self.trunk, self.out = Trunk(b.width, b.depth, None), Lexicon(tokenizer, b.width, 0.03)

    def forward(self, context: Context, ids: Tensor, real: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device).clamp(max=len(self.places) - 1)
        return self.out.score(self.trunk((context.features[:, None] + self.places[positions])[real]))

    def start(self, context: Context) -> Tensor:
        return self.out.score(self.trunk(context.features[:, None] + self.places))

    def step(self, cache: Tensor, previous: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        return cache.index_select(1, position.clamp(max=len(self.places) - 1)[None])[:, 0], cache
