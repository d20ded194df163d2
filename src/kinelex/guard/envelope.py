"""Where each dimension of the demonstrations went, and how fast."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from kinelex.actions import Unwrap
from kinelex.base.arrays import Array
from kinelex.data import Dataset

RANGE_MARGIN = 0.1
"""A command may pass the demonstrated range by this share of it, on each side."""
SPEED_MARGIN = 0.25
"""A step may be this share larger than the largest demonstrated."""
SATURATED = 0.01
"""An extreme at which this share of the frames sits is a stop, and gets no margin."""


class Envelope(Struct, frozen=True, omit_defaults=True):
    """One dimension's limits, with their margins, in its unit. `None` is no limit."""

    low: float | None = None
    high: float | None = None
    """On a circle they bound an arc, which may lie across the seam."""
    step: float | None = None
    """The largest change from one command to the next."""
    lead: float | None = None
    """The furthest that a command may be from the measured position."""
    state: int | None = None
    """The state column that measures that position."""


def fit_envelopes(data: Dataset, unwrap: Unwrap, measured: Sequence[int | None], parked: Array) -> list[Envelope]:
    """`measured` is each dimension's state column. `parked` (D,) marks those that never really move."""
    space, circles = data.space, unwrap.circles
    actions = unwrap.each(data.actions.astype(np.float64))
    rows = data.inner_rows()
    following = circles.nearest(actions[rows + 1], actions[rows]) if circles else actions[rows + 1]
    low, high = _ranges(actions, unwrap)
    goes_round = (abs(following - actions[rows + 1]) > 1e-6).any(0)
    step = (1 + SPEED_MARGIN) * abs(following - actions[rows]).max(0, initial=0)
    for group in space.rotations().values():
        if not group.is_euler:  # a rotation's components trade places as it turns, so they share their limits
            goes_round[group.columns] = goes_round[group.columns].any()
            step[group.columns] = step[group.columns].max()
    low[goes_round] = high[goes_round] = np.nan
    units = np.array([d.unit or "" for d in space.dimensions])
    still = parked | (step == 0)
    for i in np.flatnonzero(still):  # never seen to move: as slow as the slowest of its unit
        step[i] = min(step[~still & (units == units[i])], default=np.nan)
    rates = space.rates()
    rest = space.identity()[rates]
    low[rates], high[rates], step[rates] = np.minimum(low[rates], rest), np.maximum(high[rates], rest), np.nan
    lead = np.maximum(step, (1 + SPEED_MARGIN) * _largest_leads(data, unwrap, measured))
    numbers: list[list[Any]] = [
        [None if np.isnan(x) else x for x in row] for row in np.column_stack([low, high, step, lead]).tolist()
    ]
    return [Envelope(*[*row, column]) for row, column in zip(numbers, measured, strict=True)]


def positions(states: Array, measured: Sequence[int | None]) -> Array:
    """Where `states` (..., S) put each dimension, (..., D), with NaN for those that they do not measure."""
    padded = np.concatenate([states, np.full((*states.shape[:-1], 1), np.nan)], axis=-1)
    return padded[..., [-1 if column is None else column for column in measured]]


def _ranges(actions: Array, unwrap: Unwrap) -> tuple[Array, Array]:
    low, high = actions.min(0), actions.max(0)
    margin = np.fmin(RANGE_MARGIN * (high - low), (unwrap.circles.periods - (high - low)) / 4)
    below, above = (np.where((actions == edge).mean(0) >= SATURATED, 0, margin) for edge in (low, high))
    for group in unwrap.space.rotations().values():
        if not group.is_euler:
            below[group.columns] = above[group.columns] = max(margin[group.columns].max(), 1e-3)
    return low - below, high + above


def _largest_leads(data: Dataset, unwrap: Unwrap, measured: Sequence[int | None]) -> Array:
    if data.states is None:
        return np.full(len(measured), np.nan)
    position = positions(data.states, measured)
    commands = unwrap.circles.nearest(data.actions, position) if unwrap.circles else data.actions
    return np.asarray(abs(commands - position).max(0))
