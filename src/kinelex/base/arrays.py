"""Array types, and the checks that guard every entrance."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kinelex.base.errors import KinelexError

type Array = NDArray[Any]


def as_floats(values: ArrayLike, what: str) -> Array:
    """`values` as float32 if that is what they are, else as float64."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise KinelexError(f"{what} must be a rectangular array of numbers ({error}).") from error
    if array.dtype.kind not in "fiub":
        raise KinelexError(f"{what} must be real numbers, but have type {array.dtype}. Convert them to floats.")
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def first_not_finite(array: Array) -> tuple[int, ...] | None:
    """The index of the first NaN or infinity, if there is one."""
    finite = np.isfinite(array)
    return None if finite.all() else tuple(int(i) for i in np.unravel_index(finite.argmin(), array.shape))


def require_finite(array: Array, what: str) -> Array:
    """Return `array`, unless it holds a NaN or an infinity."""
    if (index := first_not_finite(array)) is not None:
        raise KinelexError(
            f"{what} must be finite, but the value at index {list(index)} is {spell(array[index])}. "
            "Repair or remove it."
        )
    return array


def spell(value: float) -> str:
    """A value that is not finite, as people write it."""
    return "NaN" if math.isnan(value) else f"infinite ({value})"


def correlations(first: Array, second: Array) -> Array:
    """(A, B), between the columns of `first` (N, A) and `second` (N, B). A constant correlates with nothing."""
    if not len(first):
        return np.zeros((first.shape[1], second.shape[1]))
    first, second = ((values - values.mean(0)) / (values.std(0) + 1e-12) for values in (first, second))
    return np.asarray(first.T @ second / len(first))


def run_starts(values: Array) -> Array:
    """Where each run of equal rows begins in `values` (N, ...)."""
    changes = (values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))
    return np.append(0, np.flatnonzero(changes) + 1)


def spread_indices(count: int, most: int) -> Array:
    """At most `most` indices below `count`, evenly spread and in order."""
    return np.arange(count) if count <= most else np.linspace(0, count - 1, most).round().astype(np.int64)
