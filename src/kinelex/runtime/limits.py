"""Declared position and speed limits, enforced one action at a time."""

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.actions.space import wrap
from kinelex.base.arrays import Array


class Limits:
    """`position` and `speed` count the actions that each limit changed."""

    def __init__(self, space: ActionSpace, fps: float) -> None:
        self.space, self.position, self.speed = space, 0, 0
        self._low, self._high = (
            np.nan_to_num(space.values("low"), nan=-np.inf),
            np.nan_to_num(space.values("high"), nan=np.inf),
        )
        modes, fastest = np.array([d.mode or "absolute" for d in space.dimensions]), space.values("max_speed")
        self._reach = np.where(np.isnan(fastest), np.inf, np.where(modes == "velocity", fastest, fastest / fps))
        self._targets, self._periods = modes == "absolute", space.values("period")
        self._paced = bool(np.isfinite(self._reach).any())

    def enforce(self, action: Array, previous: Array | None) -> Array:
        """The nearest allowed action (..., D) after `previous`, in which NaN means unknown."""
        placed = limited = action.clip(self._low, self._high)
        self.position += bool((placed != action).any())
        if self._paced:
            origin = np.where(self._targets, np.nan if previous is None else previous, 0.0)
            move = placed - origin
            move = np.where(np.isnan(self._periods) | ~self._targets, move, wrap(move, self._periods))
            if (fast := abs(move) > self._reach * (1 + 1e-9)).any():
                self.speed += 1
                slowed = origin + move.clip(-self._reach, self._reach)
                circular = np.isfinite(self._periods + self._low) & self._targets
                with np.errstate(invalid="ignore"):
                    slowed = np.where(circular, wrap(slowed, self._periods, self._low + self._periods / 2), slowed)
                limited = np.where(fast, slowed, placed)
        return limited
