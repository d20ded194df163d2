"""Statistics of a stream, in little memory. Moments and extremes are exact; quantiles come from a sketch."""

import numpy as np

from kinelex.actions.normalize import Statistics
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError

SKETCH_SIZE = 2**15


class QuantileSketch:
    """Munro and Paterson's: a full level is sorted, and every other row of it moves up at twice the weight."""

    def __init__(self) -> None:
        self._levels: list[list[Array]] = []
        self._sizes: list[int] = []

    @property
    def rank_error(self) -> float:
        """A quantile's rank is off by at most this share of the values."""
        return len(self._levels) / SKETCH_SIZE

    def add(self, rows: Array, level: int = 0) -> None:
        if level == len(self._levels):
            self._levels.append([])
            self._sizes.append(0)
        self._levels[level].append(rows.copy())
        self._sizes[level] += len(rows)
        if self._sizes[level] >= SKETCH_SIZE:
            full = np.concatenate(self._levels[level])
            paired, odd = np.split(full, [len(full) // 2 * 2])
            self._levels[level], self._sizes[level] = [odd.copy()], len(odd)
            self.add(np.sort(paired, axis=0)[level % 2 :: 2], level + 1)

    def quantiles(self, shares: list[float]) -> Array:
        """(len(shares), D)."""
        rows = np.concatenate([part for level in self._levels for part in level])
        weights = np.repeat(2.0 ** np.arange(len(self._sizes)), self._sizes)
        return np.stack([np.quantile(column, shares, weights=weights, method="inverted_cdf") for column in rows.T], 1)


class RunningStatistics:
    def __init__(self) -> None:
        self.sketch = QuantileSketch()
        self._count = 0

    def _begin(self, dims: int) -> None:
        self._mean, self._squares = np.zeros(dims), np.zeros(dims)
        self._low, self._high = np.full(dims, np.inf), np.full(dims, -np.inf)

    def update(self, values: Array) -> None:
        """Add `values` (N, D)."""
        if not self._count:
            self._begin(values.shape[1])
        if values.shape[1] != len(self._mean):
            raise KinelexError(
                f"Episodes with {len(self._mean)} and {values.shape[1]} action dimensions cannot be pooled. "
                "Use --exclude."
            )
        columns = np.ascontiguousarray(values.T, np.float64)
        self.sketch.add(values)
        self._low, self._high = np.minimum(self._low, columns.min(1)), np.maximum(self._high, columns.max(1))
        shift, total = columns.mean(1) - self._mean, self._count + len(values)
        self._squares += len(values) * (columns.var(1) + shift**2 * self._count / total)
        self._mean, self._count = self._mean + shift * len(values) / total, total

    def result(self) -> Statistics:
        deviation = np.sqrt(self._squares / self._count)
        q01, q99 = self.sketch.quantiles([0.01, 0.99]).astype(np.float64)
        return Statistics(self._mean, deviation, self._low, self._high, q01, q99)
