"""A policy's guard on the robot's side, where it sees every tick and every command."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array, as_floats, require_finite
from kinelex.base.errors import KinelexError, LimitError
from kinelex.guard import Guard, Limited, Limits


class Supervisor:
    """Checks each observation and limits each command. `metadata` is the policy's, and holds its guard if it has one.

    Attributes:
        previous: The last command, (D,), with NaN where it no longer says where the arm is.
    """

    def __init__(self, space: ActionSpace, fps: float, metadata: Mapping[str, Any]) -> None:
        self.guard = Guard.restore(metadata["guard"]) if "guard" in metadata else None
        names = metadata.get("state_names")
        self.limits = (
            Limits(space, fps, state_names=names) if self.guard is None else self.guard.limits(space, fps, names)
        )
        self._width = len(names) if names else None
        self._reads_state = bool(names) or any(column is not None for column in self.limits.measured)
        self.reset(None)

    def reset(self, position: Any) -> None:
        self.previous = None if position is None else _vector(position, "The position", len(self.limits.space)).copy()
        self._state: Array | None = None
        self._watch = None if self.guard is None else self.guard.watch()

    def observe(self, observation: Mapping[str, Any]) -> None:
        """Check this tick's state. `observation` has the policy's own keys."""
        self._state = None
        if self._reads_state and observation.get("state") is not None:
            self._state = _vector(observation["state"], "The observation's state", self._width)
            if self.guard is not None and self.guard.states is not None:
                self.guard.states.check(self._state)

    def watch(self, observation: Mapping[str, Any], seconds: float) -> None:
        """Check the pictures that a plan is about to be made from."""
        if self._watch is not None and isinstance(images := observation.get("images"), Mapping):
            self._watch.see(images, self._state, seconds)

    def lose_track(self) -> None:
        """The arm may have been moved, so the next command starts from the state, wherever that measures it."""
        if self.previous is not None:
            unmeasured = [column is None for column in self.limits.measured]
            self.previous = np.where(unmeasured, self.previous, np.nan)

    def limit(self, action: Array) -> Limited:
        """The command for `action` (D,), as a plan of one step."""
        limited = self.limits.enforce(action[None], self.previous, self._state)
        self.previous = limited.commands[0].copy()
        return limited

    def rest(self, last: Array) -> Array:
        """The action that holds the arm where the command `last` left it."""
        space = self.limits.space
        still, rates = space.at_rest(last), space.rates()
        if ((still < space.values("low")) | (still > space.values("high")))[rates].any():
            raise LimitError("The limits do not allow a delta or velocity of zero, so the arm cannot hold. Stop it.")
        return still


def _vector(values: Any, what: str, width: int | None) -> Array:
    vector = as_floats(values, what)
    if vector.ndim != 1 or width not in (None, len(vector)):
        raise KinelexError(f"{what} must have shape ({width or 'columns'},), not {vector.shape}.")
    return require_finite(vector, what).astype(np.float64, copy=False)
