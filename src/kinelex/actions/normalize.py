"""Per-dimension statistics, and the one normaliser that every tokenizer and policy uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kinelex.base.arrays import Array, as_floats, require_finite
from kinelex.base.errors import KinelexError, listing, lookup, warn

RARE_RATIO = 20
"""A dimension moves rarely if its whole range is this many times its q01..q99 range."""


@dataclass(frozen=True, eq=False)
class Statistics:
    """Exact statistics of each dimension, each (D,), in robot units."""

    mean: Array
    std: Array
    min: Array
    max: Array
    q01: Array
    q99: Array

    @classmethod
    def of(cls, values: ArrayLike) -> Self:
        """Measure `values` (..., D), one column at a time to bound memory."""
        array = require_finite(as_floats(values, "Values"), "Values")
        if array.ndim < 2 or not array.size:
            raise KinelexError(f"Statistics need at least one row of shape (..., dims), not shape {array.shape}.")
        columns = (column.astype(np.float64) for column in array.reshape(-1, array.shape[-1]).T)
        rows = [(c.mean(), c.std(), c.min(), c.max(), *np.quantile(c, [0.01, 0.99])) for c in columns]
        return cls(*np.array(rows).T.copy())

    @property
    def constant(self) -> Array:
        """(D,), true where a dimension varies by no more than float32 rounding."""
        return np.asarray(self.max - self.min <= 2.5e-7 * np.maximum(abs(self.max), abs(self.min)))

    @property
    def rare(self) -> Array:
        """(D,), true where q01..q99 misses nearly all of the range."""
        return np.asarray(~self.constant & (self.max - self.min > RARE_RATIO * (self.q99 - self.q01)))

    def require_known(self, *fields: str) -> None:
        if missing := [field for field in fields if not np.isfinite(getattr(self, field)).all()]:
            raise KinelexError(f"These statistics lack {listing(missing)}. Choose another method, or fit on the data.")


@dataclass(frozen=True, eq=False)
class Normalizer:
    """`(x - offset) / scale` per dimension, clipped to -1..1 only if `clip` says so."""

    offset: Array
    scale: Array
    clip: Array | None = None
    """(D,), true for the dimensions that `apply` clips."""

    def __post_init__(self) -> None:
        for field in ("offset", "scale"):
            values = require_finite(np.asarray(getattr(self, field), dtype=np.float64), f"A normaliser's {field}")
            object.__setattr__(self, field, values)
        if self.offset.ndim != 1 or self.offset.shape != self.scale.shape or (self.scale <= 0).any():
            raise KinelexError(f"A normaliser needs one offset and one positive scale a dimension, not {self.scale}.")

    @classmethod
    def identity(cls, dims: int) -> Self:
        return cls(np.zeros(dims), np.ones(dims))

    @classmethod
    def fit(cls, values: ArrayLike, method: str = "quantile", names: Sequence[str] | None = None) -> Self:
        """Fit on `values` (..., D). Given `names`, warn of the dimensions that move too rarely for quantiles."""
        statistics = Statistics.of(values)
        if names is not None and method == "quantile" and statistics.rare.any():
            rare = listing(np.array(names)[statistics.rare])
            warn(f"Scaled by min..max, since they move rarely: {rare}.")
        return cls.from_statistics(statistics, method)

    @classmethod
    def from_statistics(cls, statistics: Statistics, method: str = "quantile") -> Self:
        """`quantile` maps q01..q99 to -1..1, `minmax` the whole range, `zscore` mean ± std; `none` changes nothing."""
        s = statistics
        needs = {"quantile": ("q01", "q99"), "minmax": ("min", "max"), "zscore": ("mean", "std"), "none": ()}
        s.require_known(*lookup("normalisation", method, needs))
        if method == "none":
            return cls.identity(len(s.mean))
        if method == "zscore":
            offset, scale = s.mean, s.std
        else:
            whole = s.rare | (method == "minmax")
            low, high = np.where(whole, s.min, s.q01), np.where(whole, s.max, s.q99)
            offset, scale = (low + high) / 2, (high - low) / 2
        return cls(np.where(s.constant, s.min, offset), np.where(s.constant | (scale == 0), 1.0, scale))

    @property
    def is_identity(self) -> bool:
        return not self.offset.any() and bool((self.scale == 1).all()) and self.clip is None

    def apply(self, values: ArrayLike) -> Array:
        """Robot units (..., D) to normalised ones."""
        result = (self._checked(values) - self.offset) / self.scale
        return np.asarray(result if self.clip is None else np.where(self.clip, result.clip(-1, 1), result))

    def invert(self, values: ArrayLike) -> Array:
        """Normalised values (..., D) to robot units. It never clips."""
        return np.asarray(self._checked(values) * self.scale + self.offset)

    def _checked(self, values: ArrayLike) -> Array:
        array = as_floats(values, "Values")
        if array.shape[-1:] != self.scale.shape:
            raise KinelexError(
                f"This normaliser has {len(self.scale)} dimensions, but the values have shape {array.shape}."
            )
        return array
