"""A planar scene as its object sees it: pushing works the same wherever the object lies."""

from dataclasses import dataclass

import numpy as np

from kinelex.actions.space import PlanarScene
from kinelex.base.arrays import Array


@dataclass(frozen=True)
class ObjectFrame:
    """Expresses states and (x, y) actions in the frame of the scene's object.

    `sides` (B,) is +1, or -1 to mirror a row about the object's y axis.
    """

    scene: PlanarScene

    def features(self, states: Array, goals: Array, sides: Array) -> Array:
        """(B, F): the points and `goals` (B, 3) as the object sees them, then the other columns of `states`."""
        x, y, angle = self.scene.pose
        points = np.concatenate(
            [states[:, np.array(self.scene.points, int).reshape(-1, 2)], goals[:, None, :2]], axis=1
        )
        seen = self.apply(points - states[:, None, [x, y]], states, sides).reshape(len(states), -1)
        turn = (goals[:, 2] - states[:, angle]) * sides
        return np.column_stack([seen, np.cos(turn), np.sin(turn), states[:, self.other_columns(states.shape[1])]])

    def other_columns(self, width: int) -> list[int]:
        used = {*self.scene.pose, *(column for point in self.scene.points for column in point)}
        return [column for column in range(width) if column not in used]

    def apply(self, offsets: Array, states: Array, sides: Array) -> Array:
        """Offsets (B, T, 2) in the world's axes, to the object's."""
        return np.asarray(offsets @ self._axes(states, sides))

    def invert(self, offsets: Array, states: Array, sides: Array) -> Array:
        """Offsets (B, T, 2) in the object's axes, to the world's."""
        return np.asarray(offsets @ self._axes(states, sides).transpose(0, 2, 1))

    def _axes(self, states: Array, sides: Array) -> Array:
        cos, sin = np.cos(states[:, self.scene.pose[2]]), np.sin(states[:, self.scene.pose[2]])
        return np.array([[cos * sides, sin * sides], [-sin, cos]]).T
