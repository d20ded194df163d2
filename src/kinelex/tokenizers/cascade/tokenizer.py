"""The cascade tokenizer: a few ids that a language model can learn."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from kinelex.actions import ActionSpace, Normalizer
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError, require_count
from kinelex.base.storage import Tree, fields_of
from kinelex.tokenizers.base import Request, Tokenizer
from kinelex.tokenizers.cascade.binding import Binding
from kinelex.tokenizers.cascade.codebook import LEAST_IDS, MOST_IDS, Codebook, codebook
from kinelex.tokenizers.cascade.escape import HEADER, HEADROOM, Escape, misses, padded_dims
from kinelex.tokenizers.cascade.fit import FIT_CHUNKS, fitted_binding, prior_binding
from kinelex.tokenizers.cascade.precise import PreciseCascade
from kinelex.tokenizers.cascade.settle import settle
from kinelex.tokenizers.fast.tokenizer import DEFAULT_VOCABULARY
from kinelex.tokenizers.grammar import Grammar
from kinelex.tokenizers.tokens import Tokens

LONGEST = 256
WAVE_NUMBERS = 0.7, 4.0
"""The slowest and the quickest wave in an embedding, in radians across one standard deviation."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Cascade(Tokenizer):
    """Each id is a point of one fixed codebook, and the binding says along which motions each position adds it.

    It scales chunks itself, so its normaliser is the identity.
    """

    name = "cascade"
    baseline = "fixed step"
    universal = True
    robot: dict[str, Any]
    """The fields of `binding`."""
    padded: dict[str, Any] | None = None
    """The fields of `escape`, if chunks are padded and may be another robot's."""

    @classmethod
    def fit(cls, request: Request, length: int | None = None, other_robots: bool = True) -> Tokenizer:
        """With a precision, this gives a `PreciseCascade`.

        Args:
            length: The ids in a chunk. By default, enough to bring the error to a quarter of the motion.
            other_robots: If the chunks are padded, leave a way to spell those of other robots.
        """
        if request.precision is not None:
            if length is not None:
                raise KinelexError(f"Got length={length!r} and a {request.precision.kind}. Give only one of them.")
            return PreciseCascade.fit(request)
        size = min(request.vocab_size or DEFAULT_VOCABULARY, MOST_IDS)
        if size < LEAST_IDS:
            raise KinelexError(f"cascade needs a vocab_size of {LEAST_IDS} or more, not {size}. Or give it rmse=.")
        book = codebook(size)
        binding = fitted_binding(request, book, None if length is None else require_count(length, "length", 1, LONGEST))
        padded = None
        if other_robots and padded_dims(request.low, request.high) and 2 * len(request.space) < size:
            sample = request.chunks[spread_indices(len(request.chunks), FIT_CHUNKS)]
            padded = {
                "offset": np.where(request.low == request.high, 0, request.normalizer.offset),
                "scale": request.normalizer.scale,
                "limit": HEADROOM * float(misses(book, binding, sample).max()),
            }
        common = request.common(Normalizer.identity(len(request.space)))
        return cls(**common, vocab_size=size, robot=fields_of(binding), padded=padded)

    @classmethod
    def unfitted(cls, horizon: int, dims: int, normalizer: Normalizer | None = None) -> Self:
        """For any robot, without its data. Without a `normalizer`, it takes normalised chunks, padded or not."""
        identity = Normalizer.identity(dims)
        scaling = normalizer or identity
        if len(scaling.scale) != dims:
            raise KinelexError(f"The normaliser has {len(scaling.scale)} dimensions, but dims is {dims}.")
        moving = np.ones(dims, bool)
        padded = None
        if normalizer is None:  # nothing tells the robot's width, so each row does
            padded = {"offset": scaling.offset, "scale": scaling.scale, "limit": -1.0}
        elif not scaling.is_identity:
            scaled = (scaling.scale != 1) | (scaling.offset != 0)  # a normaliser leaves padding as it is
            moving = np.arange(dims) <= np.flatnonzero(scaled).max(initial=0)
        return cls(
            horizon=horizon,
            space=ActionSpace.named(dims),
            normalizer=identity,
            vocab_size=DEFAULT_VOCABULARY,
            robot=fields_of(prior_binding(horizon, scaling, moving)),
            padded=padded,
        )

    @classmethod
    def restore(cls, fields: Tree) -> Tokenizer:
        return PreciseCascade(**fields) if "coder" in fields else cls(**fields)

    @classmethod
    def sweep(cls, horizon: int) -> list[dict[str, Any]]:
        return [{"rmse": share} for share in (0.04, 0.015, 0.006)]

    @classmethod
    def covering(cls, targets: Array) -> dict[str, Any]:
        return {"other_robots": False}

    def reshaped(self, horizon: int, dims: int) -> Tokenizer:
        unbound = self.escape is not None and self.escape.limit < 0
        return self.unfitted(horizon, dims) if unbound else super().reshaped(horizon, dims)

    @cached_property
    def book(self) -> Codebook:
        return codebook(self.vocab_size)

    @cached_property
    def binding(self) -> Binding:
        return Binding(**self.robot)

    @cached_property
    def escape(self) -> Escape | None:
        return None if self.padded is None else Escape(self.book, self.binding, **self.padded)

    @property
    def length(self) -> int | None:
        return len(self.binding) if self.escape is None else None

    def grammar(self, batch: int = 1) -> Grammar:
        return _CascadeGrammar(batch, self)

    def embeddings(self, width: int) -> Array:
        radii = np.linalg.norm(self.book.points, axis=1, keepdims=True)
        even = self.book.points * np.arcsinh(radii) / radii.clip(min=1e-9)  # the outer points lie further apart
        count = (require_count(width, "width") + 1) // 2
        waves = np.random.default_rng(0).standard_normal((count, even.shape[1]))
        waves *= np.geomspace(*WAVE_NUMBERS, count)[:, None] / np.linalg.norm(waves, axis=1, keepdims=True)
        phases = even @ waves.T
        features = np.stack([np.sin(phases), np.cos(phases)], 2).reshape(len(phases), -1)[:, :width]
        return np.asarray((features - features.mean(0)) / features.std(0), np.float32)

    def encode_normalized(self, chunks: Array) -> Tokens:
        return self.encode_dithered(chunks, None)

    def encode_dithered(self, chunks: Array, rng: np.random.Generator | None) -> Tokens:
        return self.binding.encode(self.book, chunks, rng) if self.escape is None else self.escape.encode(chunks, rng)

    def decode_normalized(self, tokens: Tokens) -> Array:
        return self.binding.decode(self.book, tokens) if self.escape is None else self.escape.decode(tokens)

    def explain(self, ids: list[int]) -> str:
        if not ids:
            return "it holds no id"
        if self.escape is not None and self.escape.layouts(Tokens.of([ids]))[0] and len(ids) == HEADER:
            return "it gives only a header"
        return "it gives a quaternion of length zero"

    def _shorten(self, tokens: Tokens, budget: int) -> Tokens:
        if self.escape is not None and budget <= HEADER and self.escape.layouts(tokens).any():
            return super()._shorten(tokens, budget)
        return tokens.prefix(budget)


class _CascadeGrammar(Grammar):
    """Every id is allowed at every position."""

    def __init__(self, batch: int, tokenizer: Cascade) -> None:
        super().__init__(batch)
        self._tokenizer = tokenizer

    def settle(self, logits: Array) -> Array:
        settled = settle(self._tokenizer.book, logits)
        escape, written = self._tokenizer.escape, self.tokens.ids
        if escape is not None and written.shape[1] < HEADER:  # a header's ids are no points
            in_header = (written[:, 0] if written.shape[1] else logits.argmax(1)) == escape.marker
            likeliest = np.where(logits == logits.max(1, keepdims=True), 0, settled.min(1, keepdims=True))
            settled[in_header] = likeliest[in_header]
        return settled

    def _allowed(self) -> Array:
        return np.ones(self._tokenizer.vocab_size, bool)

    def _advance(self, rows: Array, ids: Array) -> Array:
        tokens, escape = self.tokens.take(rows), self._tokenizer.escape
        needed = len(self._tokenizer.binding) if escape is None else escape.lengths(tokens)
        return np.asarray(tokens.lengths >= needed)
