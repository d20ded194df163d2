"""FAST's grammar: valid UTF-8, the right number of coefficients, and each of a size that the data makes plausible."""

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.fast import utf8
from kinelex.tokenizers.fast.train import REACH
from kinelex.tokenizers.fast.vocabulary import Vocabulary
from kinelex.tokenizers.grammar import Grammar

MARGIN = 0.25
"""A coefficient may pass its fitted range by this share of that range, and by one step more."""
SYMBOL_BYTES = 3


def fit_bounds(coefficients: Array) -> Array:
    """(2, H * D): the least and most that each coefficient may be, from rounded ones (B, H, D).

    Motion may run either way, and more slowly than it was seen, so a frequency gets the room of all above it.
    """
    largest = np.maximum.accumulate(abs(coefficients).max(0)[::-1])[::-1]
    low, high = -largest, largest.copy()
    low[0], high[0] = coefficients[:, 0].min(0), coefficients[:, 0].max(0)
    room = (MARGIN * (high - low)).astype(np.int64) + 1
    return np.array([low - room, high + room]).reshape(2, -1).clip(-REACH, REACH)


class Plausible:
    """The ids that keep every coefficient within its bounds.

    An id that suits one place is absurd at another: a slow wave's size, at a high frequency, shakes the arm apart.
    Fitted vocabularies spell each coefficient in three bytes, whose order is that of the numbers.
    """

    def __init__(self, vocabulary: Vocabulary, code_points: Array) -> None:
        self._spellings = vocabulary.spellings
        self._low, self._high = (np.array([int.from_bytes(chr(p).encode()) for p in row]) for row in code_points)
        self._masks: dict[tuple[int, bytes], Array] = {}
        self._symbols: dict[bytes, tuple[Array, ...]] = {}

    def after(self, position: int, pending: bytes) -> Array:
        """(vocab_size,), for a row that has written the bytes `pending` of the coefficient at `position`."""
        if (position, pending) not in self._masks:
            owners, offsets, least, most = self._symbols_after(pending)
            places = np.minimum(position + offsets, len(self._low) - 1)
            outside = (most < self._low[places]) | (least > self._high[places])
            self._masks[position, pending] = np.bincount(owners[outside], minlength=len(self._spellings)) == 0
        return self._masks[position, pending]

    def _symbols_after(self, pending: bytes) -> tuple[Array, ...]:
        """For each symbol of each id: the id, its place in the id, and the least and most that it can become."""
        if pending not in self._symbols:
            rows = []
            for token, spelling in enumerate(self._spellings):
                text = (pending + spelling)[: SYMBOL_BYTES if pending else None]
                for start in range(0, len(text), SYMBOL_BYTES):
                    symbol = text[start : start + SYMBOL_BYTES]
                    extremes = (int.from_bytes(symbol.ljust(SYMBOL_BYTES, fill)) for fill in (b"\x80", b"\xbf"))
                    rows.append((token, start // SYMBOL_BYTES, *extremes))
            self._symbols[pending] = tuple(np.array(rows).T)
        return self._symbols[pending]


class FastGrammar(Grammar):
    """An id is allowed if its bytes continue valid UTF-8 that can be finished, and start no symbol too many."""

    def __init__(self, batch: int, vocabulary: Vocabulary, symbols: int, plausible: Plausible | None) -> None:
        super().__init__(batch)
        self._after, self._started = vocabulary.transitions
        finishable = np.arange(utf8.STATES + 1) == utf8.BETWEEN  # the last entry answers for INVALID
        for _ in range(3):
            finishable[:-1] |= finishable[self._after[:, self._started == 0]].any(1)
        self._fits = finishable[self._after]
        self._states = np.zeros(batch, np.int64)
        self._left = np.full(batch, symbols)
        self._spellings = vocabulary.spellings
        self._plausible = plausible
        self._written = [b""] * batch

    def _allowed(self) -> Array:
        allowed: Array = self._fits[self._states] & (self._started <= self._left[:, None])
        if self._plausible is not None:
            for row, text in enumerate(self._written):
                position = len(text) // SYMBOL_BYTES
                allowed[row] &= self._plausible.after(position, text[SYMBOL_BYTES * position :])
        return allowed

    def _advance(self, rows: Array, ids: Array) -> Array:
        self._states[rows] = self._after[self._states[rows], ids]
        self._left[rows] -= self._started[ids]
        for row, token in zip(rows.tolist(), ids.tolist(), strict=True):
            self._written[row] += self._spellings[token]
        return np.asarray((self._left[rows] == 0) & (self._states[rows] == utf8.BETWEEN))
