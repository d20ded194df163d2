"""The one account of circles and rotations: which numbers spell the same pose, and which spelling to use.

An angle is the same after a whole period. A quaternion, a rotation vector and Euler angles each have a second
spelling, their twin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kinelex.actions.rotations import RotationGroup
from kinelex.base.arrays import Array


def wrap(values: Array, period: float | Array, centre: float | Array = 0.0) -> Array:
    """`values` moved by whole periods to within half a period of `centre`."""
    return np.asarray(values - period * np.floor((values - centre) / period + 0.5))


@dataclass(frozen=True, eq=False)
class Circles:
    """The dimensions of an action in which different numbers mean the same. False if there are none."""

    periods: Array
    """(D,), NaN where a dimension has none. Euler angles have one."""
    rotations: Sequence[RotationGroup]
    """The rotations that have a twin."""

    @cached_property
    def periodic(self) -> Array:
        """The columns with a period."""
        return np.flatnonzero(np.isfinite(self.periods))

    def __bool__(self) -> bool:
        return bool(len(self.periodic) or self.rotations)

    def wrap(self, actions: Array, centre: Array) -> Array:
        """`actions` (..., D), with each angle within half a period of `centre`. A NaN centre leaves it alone."""
        moved = wrap(actions, self.periods, centre)
        return np.where(np.isnan(moved), actions, moved)

    def nearest(self, actions: Array, reference: Array) -> Array:
        """The spelling of `actions` (..., D) that is nearest to `reference`, in which NaN means no preference."""
        result = np.array(np.broadcast_arrays(actions, reference)[0], dtype=np.float64)
        for group in self.rotations:
            self._swap(result, group, self._twin_is_nearer(result, group, reference))
        return self.wrap(result, reference)

    def unwrap(self, actions: Array, start: Array | None = None) -> Array:
        """`actions` (..., T, D) with each step spelt nearest to the one before; the first, to `start` (..., D)."""
        result = np.array(actions, dtype=np.float64)
        if start is not None:
            result[..., 0, :] = self.nearest(result[..., 0, :], start)
        later, earlier = result[..., 1:, :], result[..., :-1, :]
        for group in self.rotations:
            flips = self._twin_is_nearer(later, group, earlier)
            self._swap(later, group, flips.cumsum(-1) % 2 == 1)
        columns, periods = self.periodic, self.periods[self.periodic]
        turns = np.rint((later[..., columns] - earlier[..., columns]) / periods)
        later[..., columns] -= periods * turns.cumsum(-2)
        return result

    def _twin_is_nearer(self, actions: Array, group: RotationGroup, reference: Array) -> Array:
        own = actions[..., group.columns]
        gaps = np.stack([own, group.twin(own)]) - reference[..., group.columns]
        if group.is_euler:
            gaps = wrap(gaps, group.turn)
        own_distance, twin_distance = (gaps**2).sum(-1)
        return np.asarray(twin_distance < own_distance - 1e-12)

    @staticmethod
    def _swap(actions: Array, group: RotationGroup, rows: Array) -> None:
        own = actions[..., group.columns]
        actions[..., group.columns] = np.where(rows[..., None], group.twin(own), own)
