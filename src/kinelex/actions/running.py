"""Statistics of a stream, in constant memory. Moments and extremes are exact; quantiles come from KLL sketches."""

import numpy as np
from datasketches import kll_doubles_sketch

from kinelex.actions.normalize import Statistics
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError

SKETCH_SIZE = 4000


class RunningStatistics:
    def __init__(self, dims: int) -> None:
        self._sketches = [kll_doubles_sketch(SKETCH_SIZE) for _ in range(dims)]
        self._count, self._mean, self._squares = 0, np.zeros(dims), np.zeros(dims)

    @staticmethod
    def rank_error() -> float:
        """With 99% confidence, a quantile's rank is off by at most this share of the values."""
        return float(kll_doubles_sketch.get_normalized_rank_error(SKETCH_SIZE, False))

    def update(self, values: Array) -> None:
        """Add `values` (N, D)."""
        if values.shape[1] != len(self._sketches):
            raise KinelexError(
                f"Episodes with {len(self._sketches)} and {values.shape[1]} action dimensions cannot be pooled. "
                "Use --exclude."
            )
        columns = np.ascontiguousarray(values.T, np.float64)
        for sketch, column in zip(self._sketches, columns, strict=True):
            sketch.update(column)
        shift, total = columns.mean(1) - self._mean, self._count + len(values)
        self._squares += len(values) * (columns.var(1) + shift**2 * self._count / total)
        self._mean, self._count = self._mean + shift * len(values) / total, total

    def result(self) -> Statistics:
        ranks = [
            (s.get_min_value(), s.get_max_value(), s.get_quantile(0.01), s.get_quantile(0.99)) for s in self._sketches
        ]
        return Statistics(self._mean, np.sqrt(self._squares / self._count), *np.array(ranks).T.copy())
