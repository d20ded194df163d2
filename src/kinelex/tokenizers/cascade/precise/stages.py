"""The additive stages. Each token picks a codeword in a few directions of what the tokens before it left over."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.tokenizers.cascade.linear import on_grid, principal_directions

MOST_STAGES = 3
MOST_CODES = 2048
RANK = 5
BLUR = 0.45
"""Codebooks are fitted to points blurred by this share of their spread."""
SHORT = 2.4, 7.0
"""A stage is added while the remainder would take between this many tokens. Stages are easier to learn than the
remainder; but below this they would overshoot the precision, and above it they cost length and explain little."""


@dataclass(frozen=True, eq=False)
class Stages:
    directions: Array
    """(stages, rank, H * D), orthonormal within a stage."""
    codes: Array
    """(stages, codes, rank). An id past the last code wraps around."""

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def _scorers(self) -> Array:
        """(stages, rank + 1, codes): times (point, 1), this gives minus half the squared distance, up to a constant."""
        both = np.concatenate([self.codes, -0.5 * (self.codes**2).sum(-1, keepdims=True)], -1)
        return np.ascontiguousarray(both.transpose(0, 2, 1))

    @cached_property
    def _stacked(self) -> Array:
        return self.directions.reshape(-1, self.directions.shape[2])

    @cached_property
    def _overlaps(self) -> Array:
        return np.asarray(self.directions @ self._stacked.T)

    def choose(self, values: Array) -> Array:
        """The ids (B, stages) for values (B, H * D)."""
        left, rank = values @ self._stacked.T, self.codes.shape[2]
        ids = np.empty((len(values), len(self)), np.int64)
        for stage in range(len(self)):
            ids[:, stage] = _nearest(left[:, stage * rank : (stage + 1) * rank], self._scorers[stage])
            left -= self.codes[stage, ids[:, stage]] @ self._overlaps[stage]
        return ids

    def render(self, ids: Array, lengths: Array | None = None) -> Array:
        """The sum (B, H * D) of the codewords of `ids` (B, stages), each row up to its length."""
        codes = self.codes[np.arange(len(self)), ids % self.codes.shape[1]]
        if lengths is not None:
            codes *= (np.arange(len(self)) < lengths[:, None])[..., None]
        return np.asarray(codes.reshape(len(ids), len(self._stacked)) @ self._stacked)


def fit_stages(values: Array, vocab_size: int, step: float, rng: np.random.Generator) -> Stages:
    """Fit to centred values (B, H * D). `step` is the remainder's, by which its length is estimated."""
    directions, codes, left = [], [], values.copy()
    size, rank = min(vocab_size, MOST_CODES), min(RANK, values.shape[1])
    for stage in range(MOST_STAGES):
        basis, variances = principal_directions(left[spread_indices(len(left), 4000)], 32, rng)
        if stage and not SHORT[0] <= np.log2(1 + 12 * variances / step**2).sum() / 2 / np.log2(size) <= SHORT[1]:
            break
        basis = on_grid(np.pad(basis[:rank], ((0, max(0, rank - len(basis))), (0, 0))), 16)
        points = left @ basis.T
        book = on_grid(_codebook(points, size, rng), 6)
        left -= book[_nearest(points, Stages(basis[None], book[None])._scorers[0])] @ basis
        directions.append(basis)
        codes.append(book)
    return Stages(np.stack(directions), np.stack(codes))


def _nearest(points: Array, scorer: Array) -> Array:
    extended = np.ones((len(points), len(scorer)), scorer.dtype)
    extended[:, :-1] = points
    return np.concatenate([(extended[i : i + 128] @ scorer).argmax(1) for i in range(0, max(len(points), 1), 128)])


def _codebook(points: Array, size: int, rng: np.random.Generator) -> Array:
    """k-means on blurred copies of the points: a few dozen episodes alone would be memorised, not covered."""
    spread = np.sqrt(np.mean(points**2)) + 1e-9
    blur = BLUR * np.minimum(points.std(0), np.median(points.std(0)))

    def draw(count: int) -> Array:
        return np.asarray(
            (points[rng.integers(len(points), size=count)] + blur * rng.normal(size=(count, len(blur)))) / spread
        )

    book, weight = draw(size), np.ones(size)
    for _ in range(20):
        batch = draw(16 * max(size, 64))
        nearest = _nearest(batch, np.vstack([book.T, -0.5 * (book**2).sum(1)]).astype(np.float32))
        sums = np.stack([np.bincount(nearest, column, size) for column in batch.T], 1)
        kept = 0.5 * weight + 1e-9
        weight = kept + np.bincount(nearest, minlength=size)
        book = (kept[:, None] * book + sums) / weight[:, None]
    return np.asarray(book * spread)
