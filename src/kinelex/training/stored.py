"""Examples whose token ids were written by `encode`, and are read instead of computed."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace, Normalizer
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError
from kinelex.policy.transforms import NormalizeActions
from kinelex.tokenizers import Tokenizer, Tokens
from kinelex.tokenizers.stored import TokenDataset
from kinelex.training.examples import Examples


@dataclass(frozen=True, eq=False)
class StoredExamples(Examples):
    """The ids spell actions as recorded, so these examples are neither relative, mirrored nor padded."""

    stored: TokenDataset

    def tokens(self, rows: Array) -> Tokens:
        return self.stored.tokens(rows)

    def identity(self) -> Any:
        return self.stored.tokenizer.state()

    def tokenizer(self) -> Tokenizer:
        """The stored tokenizer, made to take the network's normalised chunks, once its ids prove to be this data's."""
        own, chunks = self.stored.tokenizer, self.moments.chunks
        targets = self.pipeline.find(NormalizeActions)
        rows = spread_indices(len(chunks), 200)
        self.data.space.require_like(own.space, self.data.name, "the stored tokenizer")
        if (
            len(self.stored) != len(chunks)
            or np.mean([a == b for a, b in zip(own.encode(chunks[rows]), self.tokens(rows), strict=True)]) < 0.9
        ):
            raise KinelexError(
                f"The ids in {self.stored.folder.shown} are not those of {self.data.name}. Encode this data, "
                "with the same options."
            )
        through = Normalizer(
            (own.normalizer.offset - targets.offset) / targets.scale, own.normalizer.scale / targets.scale
        )
        tolerance = None if own.tolerance is None else own.tolerance / targets.scale * 1.001
        return replace(own, normalizer=through, space=ActionSpace.named(own.space.names), tolerance=tolerance)
