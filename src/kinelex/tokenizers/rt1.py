"""`rt1`: RT-1's published bins."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import Normalizer
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.tokenizers.base import Request, Tokenizer, fixed_length_ids
from kinelex.tokenizers.bins import DEFAULT_BINS, given_range
from kinelex.tokenizers.grammar import FixedGrammar, Grammar
from kinelex.tokenizers.tokens import Tokens


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RT1(Tokenizer):
    """Truncates to `vocab_size - 1` steps and decodes, in float32, to the lower edge: half a step low on average."""

    name = "rt1"
    low: Array
    high: Array
    one_hot: list[list[int]]
    """The start and stop column of each one-hot field, which takes one token."""

    @classmethod
    def fit(
        cls,
        request: Request,
        *,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        one_hot: Sequence[Sequence[int]] = (),
    ) -> Self:
        """The bounds are `low..high`, else the action space's limits, else -1..1 once normalised."""
        space, normalizer, dims = request.space, request.normalizer, len(request.space)
        if low is None and high is None and (space.values("low") < space.values("high")).all():
            low, high = space.values("low"), space.values("high")
        if low is None and high is None:
            least = np.where((request.low == request.high) & (not normalizer.is_identity), 0.0, -1.0)
            most = np.ones(dims)
        else:
            normalizer, (least, most) = Normalizer.identity(dims), given_range(low, high, dims)
        spans = sorted([int(start), int(stop)] for start, stop in one_hot)
        if (np.diff([0, *(edge for start, stop in spans for edge in (start, stop - 1, stop)), dims]) < 0).any():
            raise KinelexError(
                f"one_hot must list separate (start, stop) spans within {dims} columns, not {one_hot!r}."
            )
        offset, scale = normalizer.offset.copy(), normalizer.scale.copy()
        for start, stop in spans:
            offset[start:stop], scale[start:stop] = 0, 1
        common = request.common(Normalizer(offset, scale))
        tokenizer = cls(**common, vocab_size=request.vocab_size or DEFAULT_BINS, low=least, high=most, one_hot=spans)
        request.require_met(tokenizer)
        return tokenizer

    @classmethod
    def unwraps(cls, options: Mapping[str, Any], normalized: bool) -> bool:
        return False

    @cached_property
    def _token_columns(self) -> Array:
        """The column at which each of a step's tokens starts."""
        return np.delete(np.arange(self.dims), [i for start, stop in self.one_hot for i in range(start + 1, stop)])

    @property
    def length(self) -> int:
        return self.horizon * len(self._token_columns)

    def grammar(self, batch: int = 1) -> Grammar:
        stops = np.full(self.dims, self.vocab_size)
        for start, stop in self.one_hot:
            stops[start] = stop - start
        return FixedGrammar(batch, self.vocab_size, np.tile(stops[self._token_columns], self.horizon))

    @property
    def stepwise(self) -> bool:
        return not self.one_hot

    def encode_normalized(self, chunks: Array) -> Tokens:
        low, high = self.low.astype(chunks.dtype), self.high.astype(chunks.dtype)
        inside = chunks.clip(low, high)
        ids = ((inside - low) / (high - low) * (self.vocab_size - 1)).astype(np.int64)
        for start, stop in self.one_hot:
            field = inside[..., start:stop] = chunks[..., start:stop]
            if not (np.isin(field, (0, 1)).all() and (field.sum(-1) == 1).all()):
                raise KinelexError(
                    f"Columns {start} to {stop - 1} are declared one-hot, so each step needs one 1 among 0s."
                )
            ids[..., start] = field.argmax(-1)
        return Tokens.full(ids[..., self._token_columns].reshape(len(ids), self.length), int((inside != chunks).sum()))

    def decode_normalized(self, tokens: Tokens) -> Array:
        flat, valid = fixed_length_ids(tokens, self.length)
        ids = np.zeros((len(flat), self.horizon, self.dims), np.float32)
        ids[..., self._token_columns] = flat.reshape(len(flat), self.horizon, len(self._token_columns))
        low, high = self.low.astype(np.float32), self.high.astype(np.float32)
        chunks: Array = (ids / (self.vocab_size - 1) * (high - low) + low).astype(np.float64)
        for start, stop in self.one_hot:
            chunks[..., start:stop] = ids[..., start, None] == np.arange(stop - start)
            valid &= (ids[..., start] < stop - start).all(1)
        chunks[~valid] = np.nan
        return chunks
