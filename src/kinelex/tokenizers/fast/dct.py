"""FAST's rounded DCT, as one matrix product that gives the same whole numbers as SciPy's transform."""

from functools import cache
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.compiled import kernel

_BEYOND = 1e9


@cache
def dct_matrix(horizon: int) -> Array:
    """The orthonormal DCT-II, (frequency, step)."""
    frequency, step = np.ogrid[:horizon, :horizon]
    return np.asarray(
        np.cos(np.pi * (2 * step + 1) * frequency / (2 * horizon)) * np.sqrt((2 - (frequency == 0)) / horizon)
    )


def rounded_dct(chunks: Array, scale: float) -> Array:
    """`round(scale * dct(chunks))` for chunks (B, H, D), as int32 (B, H * D).

    A coefficient so near a tie that the order of arithmetic decides it is left to SciPy, in the input's own type.
    """
    count, horizon, dims = chunks.shape
    coefficients = dct_matrix(horizon) @ chunks.astype(np.float64, copy=False)
    rounded, doubtful = np.empty((count, horizon * dims), np.int32), np.empty(count, np.bool_)
    epsilon = 4e-7 if chunks.dtype == np.float32 else 1e-13
    if _round(coefficients.reshape(rounded.shape), scale, epsilon, rounded, doubtful):
        from scipy.fft import dct

        exact = np.around(dct(chunks[doubtful], axis=1, norm="ortho") * scale)
        rounded[doubtful] = np.nan_to_num(exact, nan=_BEYOND).clip(-_BEYOND, _BEYOND).reshape(len(exact), -1)
    return rounded


def rounding_errors(coefficients: Array, scale: float) -> Array:
    """The errors (B, H, D) that rounding DCT `coefficients` at `scale` leaves in the chunks."""
    return np.asarray(dct_matrix(coefficients.shape[1]).T @ (np.rint(coefficients * scale) / scale - coefficients))


@kernel
def _round(coefficients: Array, scale: float, epsilon: float, rounded: Array, doubtful: Array) -> int:
    doubts = 0
    for row in range(len(coefficients)):
        values, out = coefficients[row], rounded[row]
        largest: Any = 1
        furthest: Any = 0  # whole numbers, so that the loop vectorises
        for i in range(len(values)):
            value = values[i] * scale
            value = value if abs(value) < _BEYOND else _BEYOND
            nearest = np.rint(value)
            out[i] = np.int32(nearest)
            largest = max(largest, abs(np.int32(nearest)))
            furthest = max(furthest, np.int32(abs(value - nearest) * 2.0**30))
        doubtful[row] = 0.5 - furthest / 2.0**30 <= 2.0**-29 + epsilon * largest
        doubts += doubtful[row]
    return doubts
