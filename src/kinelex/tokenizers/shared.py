"""One vocabulary for several robots."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from kinelex.actions import PadDims
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.tokenizers.base import Request, Tokenizer
from kinelex.tokenizers.grammar import Grammar
from kinelex.tokenizers.tokens import Tokens


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Shared(Tokenizer):
    """One robot's view of a mixture's tokenizer: its own space and normaliser, with dimensions padded on the way in."""

    name = "shared"
    common: dict[str, Any]
    """The state of the tokenizer that all the robots share."""

    @classmethod
    def fit(cls, request: Request) -> Self:
        raise KinelexError("A shared tokenizer is fitted on a mixture. Use kinelex.fit_mixture.")

    @cached_property
    def inner(self) -> Tokenizer:
        from kinelex.tokenizers.registry import restore_tokenizer

        return restore_tokenizer(self.common)

    @property
    def first_id(self) -> int:
        return self.inner.first_id

    @property
    def length(self) -> int | None:
        return self.inner.length

    def grammar(self, batch: int = 1) -> Grammar:
        return self.inner.grammar(batch)

    def explain(self, ids: list[int]) -> str:
        return self.inner.explain(ids)

    def _shorten(self, tokens: Tokens, budget: int) -> Tokens:
        return self.inner._shorten(tokens, budget)

    def encode_normalized(self, chunks: Array) -> Tokens:
        return self.inner.encode(PadDims(self.dims, self.inner.dims).apply(chunks))

    def decode_normalized(self, tokens: Tokens) -> Array:
        return np.ascontiguousarray(self.inner.try_decode(tokens)[0][..., : self.dims])
