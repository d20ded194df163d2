"""A batch of id sequences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import DecodeError

PAD = -1


@dataclass(frozen=True)
class Lengths:
    """Tokens per chunk. `over_budget` is the share of chunks that need more than the budget."""

    mean: float
    p50: float
    p99: float
    max: int
    over_budget: float


@dataclass(frozen=True, eq=False)
class Tokens:
    """`tokens[i]` is one row's ids."""

    ids: Array
    """(B, L) int64, padded with -1."""
    lengths: Array
    """(B,)."""
    clipped: int = 0
    """How many values lay outside the range that the tokenizer covers."""

    @classmethod
    def full(cls, ids: Array, clipped: int = 0) -> Self:
        """From ids (B, L) without padding."""
        return cls(ids.astype(np.int64, copy=False), np.full(len(ids), ids.shape[1]), int(clipped))

    @classmethod
    def from_flat(cls, flat: Array, lengths: Array) -> Self:
        """From all rows' ids end to end."""
        if len(lengths) == 1:
            return cls(flat[None, : lengths[0]].astype(np.int64), lengths)
        ids = np.full((len(lengths), lengths.max(initial=0)), PAD)
        ids[np.arange(ids.shape[1]) < lengths[:, None]] = flat[: lengths.sum()]
        return cls(ids, lengths)

    @classmethod
    def of(cls, rows: Any) -> Tokens:
        """From `Tokens`, a padded array (B, L), a list of id lists, or one row of ids."""
        if isinstance(rows, Tokens):
            return rows
        try:
            if hasattr(rows, "ndim") and rows.ndim == 2:
                ids = _whole_numbers(rows)
                return cls(ids, np.logical_or.accumulate(ids[:, ::-1] != PAD, axis=1).sum(1))
            arrays = [_whole_numbers(row) for row in ([rows] if len(rows) and np.isscalar(rows[0]) else rows)]
            lengths = np.array([len(row) for row in arrays], dtype=np.int64)
            return cls.from_flat(arrays[0] if len(arrays) == 1 else np.concatenate([lengths[:0], *arrays]), lengths)
        except (TypeError, ValueError, IndexError) as error:
            raise DecodeError(f"Ids must be rows of whole numbers, such as [[3, 14], [15]]: {error}") from error

    @classmethod
    def join(cls, parts: Sequence[Tokens]) -> Tokens:
        """Several batches as one."""
        lengths = np.concatenate([part.lengths for part in parts])
        ids, row = np.full((len(lengths), lengths.max(initial=0)), PAD), 0
        for part in parts:
            ids[row : row + len(part), : part.ids.shape[1]] = part.ids
            row += len(part)
        return cls(ids, lengths, sum(part.clipped for part in parts))

    @property
    def mask(self) -> Array:
        """(B, L), false on padding."""
        return np.asarray(np.arange(self.ids.shape[1]) < self.lengths[:, None])

    def take(self, rows: slice | Array) -> Tokens:
        """The sequences at `rows`."""
        return Tokens(self.ids[rows], self.lengths[rows])

    def prefix(self, length: int) -> Tokens:
        """At most the first `length` ids of each row."""
        return Tokens(self.ids[:, :length], np.minimum(self.lengths, length), self.clipped)

    def summary(self, budget: float = np.inf) -> Lengths:
        """How long the rows are, and how many overflow `budget`."""
        p50, p99 = np.quantile(self.lengths, [0.5, 0.99]).tolist()
        return Lengths(
            float(self.lengths.mean()), p50, p99, int(self.lengths.max()), float(np.mean(self.lengths > budget))
        )

    def tolist(self) -> list[list[int]]:
        return [row[:length] for row, length in zip(self.ids.tolist(), self.lengths.tolist(), strict=True)]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: Any) -> Any:
        return self.ids[row, : self.lengths[row]].tolist() if isinstance(row, int | np.integer) else self.take(row)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.tolist())


def _whole_numbers(values: Any) -> Array:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"got {array.flat[0]!r}")
    if array.ndim != getattr(values, "ndim", 1):
        raise TypeError(f"got a row of shape {array.shape}")
    return array.astype(np.int64, copy=False)
