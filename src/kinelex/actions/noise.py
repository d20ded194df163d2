"""Which columns hold no signal: constants, and the sensor noise of a parked joint."""

import numpy as np

from kinelex.base.arrays import Array, correlations, spread_indices

SAMPLE = 20_000
OF_OWN_SIZE = 0.02
"""Noise spans at most this share of the column's own value."""
ROUGH = 0.5
"""From frame to frame, noise changes by at least this many of its standard deviations."""


def parked(values: Array, episode_ends: Array, *, of_others: float, beside: Array | None = None) -> Array:
    """(D,), true for the columns of `values` (N, D) that are constant, or small, rough and related to nothing.

    Args:
        of_others: Near zero, a column is small if it spans at most this share of what moving columns usually do.
        beside: Other columns of the same frames, (N, K). A column that follows one of them is signal.
    """
    low, high = values.min(0).astype(np.float64), values.max(0).astype(np.float64)
    span, size = high - low, np.maximum(abs(low), abs(high))
    constant = span <= 2.5e-7 * size
    rows = np.setdiff1d(spread_indices(len(values), SAMPLE), episode_ends - 1)
    if len(rows) < 20:
        return np.asarray(constant)
    both = values[rows] if beside is None else np.hstack([values[rows], beside[rows]])
    following = values[rows + 1] if beside is None else np.hstack([values[rows + 1], beside[rows + 1]])
    levels, steps = both.astype(np.float64), following.astype(np.float64) - both
    is_rough = np.sqrt(np.mean(steps**2, 0)) >= ROUGH * levels.std(0)
    rough = is_rough[: len(span)]
    flickers = rough & (span <= OF_OWN_SIZE * size)
    scales = span[~rough] if not rough.all() else size[flickers & ~constant]
    switches = ((levels[:, : len(span)] == low) | (levels[:, : len(span)] == high)).all(0)
    faint = rough & ~switches & (span <= of_others * (np.median(scales) if len(scales) else 0))
    suspects = np.flatnonzero((flickers | faint) & ~constant)
    signals = np.hstack([levels[:, ~is_rough], steps[:, ~is_rough]])
    related = abs(correlations(levels[:, suspects], signals)).max(1, initial=0) > max(0.3, 5 / np.sqrt(len(rows)))
    constant[suspects[~related]] = True
    return np.asarray(constant)


def parked_actions(actions: Array, episode_ends: Array, states: Array | None = None) -> Array:
    """(D,). Small deltas look like noise, and freezing one would be a wrong action, so only the faintest count."""
    return parked(actions, episode_ends, of_others=1e-4, beside=states)


def parked_states(states: Array, episode_ends: Array, actions: Array) -> Array:
    """(S,)."""
    return parked(states, episode_ends, of_others=0.02, beside=actions)
