"""A planar scene as its object sees it: pushing works the same wherever the object lies."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kinelex.actions.space import PlanarScene
from kinelex.base.arrays import Array


@dataclass(frozen=True)
class ObjectFrame:
    """Expresses states and (x, y) actions in the frame of the scene's object.

    `sides` (B,) is +1, or -1 to mirror a row about the object's y axis.
    """

    scene: PlanarScene

    def features(self, states: Array, goals: Array, sides: Array | float = 1.0) -> Array:
        """(B, F): the points and `goals` (B or 1, 3) as the object sees them, then the other columns of `states`."""
        declared, count = self._declared, len(states)
        columns = states.take(declared + [i for i in range(states.shape[1]) if i not in declared], 1)
        points = np.empty((count, len(self.scene.points) + 1, 2))
        points[:, :-1], points[:, -1] = columns[:, 3 : len(declared)].reshape(count, -1, 2), goals[:, :2]
        seen = self.apply(points - columns[:, None, :2], states, sides).reshape(count, -1)
        turn = np.exp(1j * sides * (goals[:, 2] - columns[:, 2]))[:, None].view(np.float64)
        return np.concatenate([seen, turn, columns[:, len(declared) :]], axis=1)

    def apply(self, offsets: Array, states: Array, sides: Array | float = 1.0) -> Array:
        """Offsets (B, T, 2) in the world's axes, to the object's."""
        return _mirrored(_turned(offsets, -states[:, self.scene.pose[2]]), sides)

    def invert(self, offsets: Array, states: Array, sides: Array | float = 1.0) -> Array:
        """Offsets (B, T, 2) in the object's axes, to the world's."""
        return _turned(_mirrored(offsets, sides), states[:, self.scene.pose[2]])

    @cached_property
    def _declared(self) -> list[int]:
        return [*self.scene.pose, *(column for point in self.scene.points for column in point)]


def _turned(offsets: Array, angles: Array) -> Array:
    turned: Array = np.ascontiguousarray(offsets, np.float64).view(np.complex128) * np.exp(1j * angles)[:, None, None]
    return turned.view(np.float64)


def _mirrored(offsets: Array, sides: Array | float) -> Array:
    if isinstance(sides, float):
        return offsets if sides > 0 else offsets * (-1, 1)
    return np.asarray(offsets * np.column_stack([sides, np.ones_like(sides)])[:, None])
