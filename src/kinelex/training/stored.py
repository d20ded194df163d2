"""Examples that bring their own token ids: stored by `encode`, or spelt by their robot's own tokenizer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError
from kinelex.tokenizers import Tokenizer, Tokens
from kinelex.tokenizers.stored import TokenDataset
from kinelex.training.examples import Examples
from kinelex.training.tokenizers import states_for


@dataclass(frozen=True, eq=False)
class SpeltExamples(Examples):
    tokenizer: Tokenizer

    def tokens(self, rows: Array, chunks: Array, rng: np.random.Generator) -> Tokens:
        return self.tokenizer.encode(chunks[:, : self.tokenizer.horizon, : self.tokenizer.dims], rng=rng)

    def identity(self) -> Any:
        return self.tokenizer.state()


@dataclass(frozen=True, eq=False)
class StoredExamples(Examples):
    """The ids spell chunks as they were recorded, so these examples are neither mirrored nor padded."""

    stored: TokenDataset

    def __post_init__(self) -> None:
        tokenizer, chunks = self.stored.tokenizer, self.moments.chunks
        rows = spread_indices(len(chunks), 200)
        expected = tokenizer.encode(chunks[rows], state=states_for(tokenizer, self.data, chunks[rows]))
        if (
            len(self.stored) != len(chunks)
            or np.mean([a == b for a, b in zip(expected, self.stored.tokens(rows), strict=True)]) < 0.9
        ):
            raise KinelexError(
                f"The ids in {self.stored.folder.shown} are not those of {self.data.name}. Encode this data, "
                "with the same options."
            )

    def tokens(self, rows: Array, chunks: Array, rng: np.random.Generator) -> Tokens:
        return self.stored.tokens(rows)

    def identity(self) -> Any:
        return self.stored.tokenizer.state()
