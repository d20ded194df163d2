"""`openvla`: OpenVLA's published bins, written over the end of a text vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kinelex.actions import load_normalizer
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, require_count
from kinelex.base.storage import PathLike
from kinelex.tokenizers.base import Request, Tokenizer, fixed_length_ids
from kinelex.tokenizers.bins import DEFAULT_BINS
from kinelex.tokenizers.tokens import Tokens


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class OpenVLA(Tokenizer):
    """`edges` edges over -1..1, hence one centre fewer. Ids count down from `vocab_size - 1` as the action grows."""

    name = "openvla"
    edges: int

    @classmethod
    def fit(
        cls,
        request: Request,
        *,
        text_vocab_size: int = 32_000,
        statistics: PathLike | None = None,
        unnorm_key: str | None = None,
    ) -> Self:
        """`vocab_size` is the number of action ids. `statistics` is a `dataset_statistics.json` to normalise with."""
        edges, common = request.vocab_size or DEFAULT_BINS, request.common()
        require_count(text_vocab_size, "text_vocab_size", least=edges)
        if statistics is not None:
            common["normalizer"] = normalizer = replace(load_normalizer(statistics, unnorm_key), clip=None)
            if len(normalizer.scale) != len(request.space):
                raise KinelexError(
                    f"{statistics} describes {len(normalizer.scale)} dimensions, "
                    f"but the chunks have {len(request.space)}."
                )
        tokenizer = cls(**common, vocab_size=text_vocab_size, edges=edges)
        request.require_met(tokenizer)
        return tokenizer

    @classmethod
    def unwraps(cls, options: Mapping[str, Any], normalized: bool) -> bool:
        return False

    @property
    def first_id(self) -> int:
        return self.vocab_size - self.edges

    @property
    def stepwise(self) -> bool:
        return True

    def encode_normalized(self, chunks: Array) -> Tokens:
        values = chunks.reshape(len(chunks), self.horizon * self.dims)
        bins = np.digitize(values.clip(-1, 1), np.linspace(-1, 1, self.edges))
        return Tokens.full(self.vocab_size - bins, int((abs(values) > 1 + 1e-6).sum()))

    def decode_normalized(self, tokens: Tokens) -> Array:
        ids, valid = fixed_length_ids(tokens, self.horizon * self.dims, self.first_id)
        edges = np.linspace(-1, 1, self.edges)
        values: Array = ((edges[:-1] + edges[1:]) / 2)[np.minimum(self.vocab_size - 1 - ids, self.edges - 2)]
        values[~valid] = np.nan
        return values.reshape(len(ids), self.horizon, self.dims)
