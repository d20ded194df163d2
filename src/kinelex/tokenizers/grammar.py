"""Which ids may come next, and when a sequence is complete."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from kinelex.base.arrays import Array
from kinelex.base.errors import DecodeError
from kinelex.tokenizers.tokens import PAD, Tokens


class Grammar(ABC):
    """A batch of sequences being written. Whatever is drawn from `allowed()` until `complete` decodes."""

    def __init__(self, batch: int) -> None:
        self.tokens = Tokens(np.zeros((batch, 0), np.int64), np.zeros(batch, np.int64))
        self.complete: Array = np.zeros(batch, bool)
        """(B,), true for the rows that spell a whole chunk."""

    @abstractmethod
    def _allowed(self) -> Array:
        """(B, vocab_size) or (vocab_size,): the ids that may follow `self.tokens`."""

    @abstractmethod
    def _advance(self, rows: Array, ids: Array) -> Array:
        """Note that `rows` have just gained `ids`, and return which of them are now complete."""

    def allowed(self) -> Array:
        """(B, vocab_size), true for the ids that may come next. A complete row allows none."""
        return np.asarray(self._allowed() & ~self.complete[:, None])

    def settle(self, logits: Array) -> Array:
        """The logits (B, vocab_size) to act on. Where ids have a geometry, these favour the centre of each mode."""
        return logits

    def push(self, ids: ArrayLike) -> None:
        """Append one id to each row, (B,). Complete rows ignore theirs."""
        allowed, column = self.allowed(), np.where(self.complete, PAD, ids)
        rows = np.flatnonzero(~self.complete)
        new = column[rows]
        if (wrong := (new < 0) | (new >= allowed.shape[1]) | ~allowed[rows, new % allowed.shape[1]]).any():
            raise DecodeError(f"Id {new[wrong][0]} may not come next in row {rows[wrong][0]}. Choose among allowed().")
        self.tokens = Tokens(np.column_stack([self.tokens.ids, column]), self.tokens.lengths + ~self.complete)
        self.complete[rows] = self._advance(rows, new)

    def sample(self, logits: Callable[[Tokens], Array], draws: np.random.Generator | Array) -> Tokens:
        """Draw every row to its end. `logits` scores the next id, (B, vocab_size), given the ids so far.

        `draws` is a generator, or numbers from 0 to 1, (B, N), of which each step uses the next column.
        """
        while not self.complete.all():
            scores = np.where(self.allowed() | self.complete[:, None], logits(self.tokens), -np.inf).astype(np.float64)
            if not np.isfinite(best := scores.max(1, keepdims=True)).all():
                raise DecodeError("The logits are NaN or infinite, or rule out every id that the grammar allows.")
            totals, step = np.exp(scores - best).cumsum(1), self.tokens.ids.shape[1]
            shares = draws[:, step % draws.shape[1]] if isinstance(draws, np.ndarray) else draws.random(len(totals))
            self.push((totals > np.minimum(shares, 1 - 1e-12)[:, None] * totals[:, -1:]).argmax(1))
        return self.tokens


class FixedGrammar(Grammar):
    """Sequences of one length, in which position `i` takes the ids from `first` up to `stops[i]`."""

    def __init__(self, batch: int, vocab_size: int, stops: Array, first: int = 0) -> None:
        super().__init__(batch)
        self._ids, self._stops, self._first = np.arange(vocab_size), stops, first

    def _allowed(self) -> Array:
        position = min(self.tokens.ids.shape[1], len(self._stops) - 1)
        return np.asarray((self._ids >= self._first) & (self._ids < self._stops[position]))

    def _advance(self, rows: Array, ids: Array) -> Array:
        return np.asarray(self.tokens.lengths[rows] == len(self._stops))
