"""Where a tokenizer's ids lie in a language model's vocabulary. Ids never pass through text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import Chunks
from kinelex.base.arrays import Array
from kinelex.base.errors import DecodeError, KinelexError
from kinelex.tokenizers import Tokenizer, Tokens

LEAST_TEXT = 256
"""Overwriting leaves at least this many ids for text."""


@dataclass(frozen=True)
class VocabularyMap:
    """Action ids take the model's ids from `start` up to `stop`: counting down if `reverse`, else up."""

    tokenizer: Tokenizer
    start: int
    reverse: bool = False

    @classmethod
    def overwriting(cls, tokenizer: Tokenizer, text_vocab_size: int, *, reserved: int = 0) -> Self:
        """OpenVLA's layout: over the last, least used, text tokens, counting down, below `reserved` special ones.

        `text_vocab_size` is the text tokenizer's own, such as 32,000, not the model's padded one.
        """
        size = tokenizer.vocab_size - tokenizer.first_id
        if text_vocab_size - reserved - size < LEAST_TEXT:
            raise KinelexError(
                f"A vocabulary of {text_vocab_size:,} is too small for {size:,} action ids beside {reserved} "
                "reserved and "
                f"{LEAST_TEXT} text ids. Fit with a smaller vocab_size, or use VocabularyMap.appending."
            )
        return cls(
            tokenizer, text_vocab_size - reserved - size, reverse=not tokenizer.first_id
        )  # openvla's count down already

    @classmethod
    def paligemma(cls, tokenizer: Tokenizer) -> Self:
        """As openpi and LeRobot put FAST into PaliGemma: `257023 - id`."""
        return cls.overwriting(tokenizer, 257_152, reserved=128)

    @classmethod
    def appending(cls, tokenizer: Tokenizer, text_vocab_size: int) -> Self:
        """After the text tokens. `install` then makes room for them."""
        return cls(tokenizer, text_vocab_size)

    @property
    def size(self) -> int:
        return self.tokenizer.vocab_size - self.tokenizer.first_id

    @property
    def stop(self) -> int:
        return self.start + self.size

    def to_model(self, ids: ArrayLike) -> Array:
        """The tokenizer's ids to the model's."""
        places = np.asarray(ids, dtype=np.int64) - self.tokenizer.first_id
        return np.asarray(self.stop - 1 - places if self.reverse else self.start + places)

    def from_model(self, ids: ArrayLike) -> Array:
        """The model's ids to the tokenizer's. A text id raises."""
        array = np.asarray(ids, dtype=np.int64)
        if (text := ~self.holds(array)).any():
            raise DecodeError(f"Id {array[text][0]} is text: action ids run from {self.start} to {self.stop - 1}.")
        return np.asarray((self.stop - 1 - array if self.reverse else array - self.start) + self.tokenizer.first_id)

    def holds(self, ids: Array) -> Array:
        return np.asarray((ids >= self.start) & (ids < self.stop))

    def install(self, model: Any) -> None:
        """Give a Hugging Face model room for the action ids, and start their rows from the tokenizer's embeddings."""
        if model.get_input_embeddings().num_embeddings < self.stop:
            model.resize_token_embeddings(self.stop, mean_resizing=False)
        first = self.tokenizer.first_id
        ids = self.to_model(np.arange(first, self.tokenizer.vocab_size))
        for layer in dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]):
            weight = layer.detach()
            if (rows := self.tokenizer.embeddings(weight.shape[1])) is not None:
                text = weight[: self.start]
                weight[ids] = text.mean(0) + text.std(0).mean() * weight.new_tensor(rows[first:])

    def encode(self, chunks: Chunks | ArrayLike, **options: Any) -> list[list[int]]:
        """Chunks (B, H, D) to rows of the model's ids. `options` are those of `Tokenizer.encode`."""
        tokens = self.tokenizer.encode(chunks, **options)
        return Tokens(self.to_model(tokens.ids), tokens.lengths).tolist()

    def decode(self, rows: Any, *, state: ArrayLike | None = None) -> Array:
        """Rows of generated ids to chunks (B, H, D). Padding after a row's last action id is dropped."""
        kept: list[Array] = []
        for row in map(np.array, rows.tolist() if hasattr(rows, "tolist") else rows):
            if not (actions := np.flatnonzero(self.holds(row))).size:
                raise DecodeError(
                    f"Row {len(kept)} holds no action id, only {row[:8].tolist()}. Generate under ActionConstraint."
                )
            kept.append(self.from_model(row[: actions[-1] + 1]))
        return self.tokenizer.decode(kept, state=state)

    def require_free(self, prompt: Sequence[int]) -> None:
        """Refuse a prompt that uses a token which now means an action."""
        if used := [token for token in prompt if self.start <= token < self.stop]:
            raise KinelexError(
                f"The prompt uses text id {used[0]}, which collides with the action ids {self.start} to "
                f"{self.stop - 1}. "
                "Reword it, fit with a smaller vocab_size, or use VocabularyMap.appending."
            )
