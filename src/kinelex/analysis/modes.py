"""Whether a few chunks fall into two groups, and whether what was observed before them tells the groups apart."""

from functools import cache
from math import comb
from typing import NamedTuple

import numpy as np

from kinelex.base.arrays import Array

FALSE_ALARMS = 0.01
"""The share of samples from one flat mode, the hardest case, that pass for two."""
LEAST_GAP = 0.1
"""Modes differ by at least this much, RMS over the chunk, in half ranges of one dimension."""
LEAST_SHARE = 0.15
"""Of the chunks, those in the smaller group."""
TOLD_APART = 0.85
"""A predictor explains the groups if it is right this often on each, on average."""


class Split(NamedTuple):
    """The best cut of N chunks in two."""

    modes: Array
    """(N,), true in one group."""
    gap: float
    separation: float
    """The gap, in standard deviations within the groups."""

    @property
    def is_real(self) -> bool:
        return self.gap > LEAST_GAP and self.separation > _threshold(len(self.modes))


def split_by_step(chunks: Array) -> Split:
    """`chunks` (N, H, D) are compared step by step, so a pause or another speed sets them apart too."""
    flat = chunks.reshape(len(chunks), -1)
    return _split_by_distance(_squared_distances(flat, flat) / chunks.shape[1])


def split_by_path(chunks: Array) -> Split:
    """Two of `chunks` (N, H, D) differ by how far the slower one strays from the line that the quicker one draws."""
    count, horizon, dims = chunks.shape
    origins = np.broadcast_to(chunks[:, :1].mean(0), (count, 1, dims))
    ends = chunks.reshape(-1, dims)
    starts = np.concatenate([origins, chunks[:, :-1]], 1).reshape(-1, dims)
    segments = ends - starts
    lengths = (segments**2).sum(1) + 1e-12
    along = ends @ segments.T - (starts * segments).sum(1)  # (points, segments)
    shares = (along / lengths).clip(0, 1)
    squares = _squared_distances(ends, starts) + shares * (shares * lengths - 2 * along)
    strays = squares.reshape(count, horizon, count, horizon).min(3).mean(1)
    return _split_by_distance(np.minimum(strays, strays.T))


def told_apart(observed: Array, modes: Array) -> bool:
    """Whether `observed` (N, F) gives each row's mode: by one column, linearly from the others, or by the nearest."""
    above, below = observed[modes], observed[~modes]
    sorts = (above.min(0) > below.max(0)) | (above.max(0) < below.min(0))
    by_chance = 2 * observed.shape[1] / comb(len(modes), len(above))
    if sorts.any() and by_chance < FALSE_ALARMS:
        return True
    linear = abs(_left_out_residuals(observed, modes.astype(float))) < 0.5
    distances = _squared_distances(observed, observed) + np.diag(np.full(len(modes), np.inf))
    closest = distances <= distances.min(1, keepdims=True) + 1e-9
    nearest = (closest & (modes[:, None] == modes)).sum(1) / closest.sum(1)
    return any((right[modes].mean() + right[~modes].mean()) / 2 >= TOLD_APART for right in (linear, nearest))


def _split_by_distance(squares: Array) -> Split:
    """Along the axis that keeps most of the squared distances (N, N), as classical scaling finds it."""
    centred = squares - squares.mean(0) - squares.mean(1, keepdims=True) + squares.mean()
    variances, axes = np.linalg.eigh(-centred / 2)
    return _split(axes[:, -1] * np.sqrt(max(variances[-1], 0)))


def _split(values: Array) -> Split:
    count = len(values)
    order = values.argsort()
    ordered = values[order] - values.mean()
    least = max(3, round(LEAST_SHARE * count))
    sizes = np.arange(least, count - least + 1)
    gaps = -ordered.cumsum()[sizes - 1] * count / (sizes * (count - sizes))
    between = gaps**2 * sizes * (count - sizes) / count
    best = between.argmax()
    within = np.sqrt(max((ordered**2).sum() - between[best], 0) / (count - 2))
    return Split(order.argsort() >= sizes[best], float(gaps[best]), float(gaps[best] / (within + 1e-9)))


@cache
def _threshold(count: int) -> float:
    """The separation that `count` draws from one flat mode rarely pass."""
    draws = np.random.default_rng(0).random((1000, count))
    return float(np.quantile([_split(draw).separation for draw in draws], 1 - FALSE_ALARMS))


def _squared_distances(rows: Array, others: Array) -> Array:
    return np.asarray((rows**2).sum(1)[:, None] - 2 * rows @ others.T + (others**2).sum(1))


def _left_out_residuals(observed: Array, values: Array) -> Array:
    """What a ridge regression on the other rows misses of each of `values` (N,)."""
    centred = observed - observed.mean(0)
    similarity = centred @ centred.T
    ridge = 0.01 * np.trace(similarity) / len(values) + 1e-9
    misses = np.linalg.inv(np.eye(len(values)) + similarity / ridge) - 1 / len(values)
    return np.asarray(misses @ values / np.diag(misses))
