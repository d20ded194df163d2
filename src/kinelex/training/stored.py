"""Examples whose token ids were written by `encode`, and are read instead of computed."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kinelex.actions import ActionSpace, Chunks, Normalizer
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError
from kinelex.tokenizers import Tokenizer, Tokens
from kinelex.tokenizers.stored import TokenDataset
from kinelex.training.examples import Examples


@dataclass(frozen=True, eq=False)
class StoredExamples(Examples):
    """The ids spell actions as recorded, so these examples are neither relative, mirrored nor padded."""

    stored: TokenDataset

    @cached_property
    def chunks(self) -> Chunks:
        return self.data.chunks(self.pipeline.horizon)

    def tokens(self, rows: Array) -> Tokens:
        return self.stored.tokens(rows)

    def tokenizer(self) -> Tokenizer:
        """The stored tokenizer, made to take the network's normalised chunks, once its ids prove to be this data's."""
        own, targets, rows = self.stored.tokenizer, self.pipeline.targets, spread_indices(len(self.chunks), 200)
        self.data.space.require_like(own.space, self.data.name, "the stored tokenizer")
        if (
            len(self.stored) != len(self.chunks)
            or np.mean([a == b for a, b in zip(own.encode(self.chunks[rows]), self.tokens(rows), strict=True)]) < 0.9
        ):
            raise KinelexError(
                f"The ids in {self.stored.folder.shown} are not those of {self.data.name}. Encode this data, "
                "with the same options."
            )
        through = Normalizer(targets.apply(own.normalizer.offset), own.normalizer.scale / targets.scale)
        tolerance = None if own.tolerance is None else own.tolerance / targets.scale * 1.001
        return replace(own, normalizer=through, space=ActionSpace.named(own.space.names), tolerance=tolerance)
