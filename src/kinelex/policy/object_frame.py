"""A planar scene as its object sees it: pushing works the same wherever the object lies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from kinelex.actions.space import PlanarScene
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data import Dataset
from kinelex.policy.transforms import Transform, Window


@dataclass(frozen=True, eq=False)
class ObjectFrame(Transform):
    """Expresses the state and the (x, y) offsets in the frame of the object that the space's `scene` declares.

    The state becomes the scene's points and the goal as the object sees them, then its other columns. In training,
    under `one_goal` each episode is taken to have aimed where it ended, and under `symmetric` half are mirrored.
    """

    kind = "object frame"
    goal: Array
    """The object's usual final pose, (3,)."""

    @classmethod
    def fit(cls, data: Dataset, scene: PlanarScene, anchors: Sequence[int | None]) -> Self:
        """`anchors` are the state columns that the actions are relative to."""
        states = np.asarray(data.states)
        columns, width = _declared(scene), states.shape[1]
        if len(anchors) != 2 or None in anchors or not set(columns) <= set(range(width)):
            raise KinelexError(
                f"A planar scene needs two absolute dimensions with state columns, and columns below {width}; "
                f"got anchors {anchors} and {scene}."
            )
        if scene.symmetric and len(set(columns)) < width:
            raise KinelexError(
                f"A symmetric scene must declare every state column, to mirror it; it declares {columns} of {width}."
            )
        poses = states[data.episode_ends - 1][:, list(scene.pose)].astype(np.float64)
        heading = np.angle(np.exp(1j * poses[:, 2]).mean())
        poses[:, 2] = heading + np.angle(np.exp(1j * (poses[:, 2] - heading)))
        return cls(data.space, np.median(poses, axis=0))

    def apply(self, window: Window) -> Window:
        scene, count = self._scene, len(window.origin)
        goals, mask = self.goal[None], window.mask
        if scene.one_goal and window.outcome is not None:
            goals = window.outcome[:, list(scene.pose)]
            mask = np.ones_like(mask)  # train on padding too: at the goal, holding the last target is correct
        sides: Array = np.ones(count)
        if scene.symmetric and window.rng is not None:
            sides = window.rng.choice([-1.0, 1.0], count)
        actions = _turned(window.actions, -window.origin[:, scene.pose[2], None])
        actions[..., 0] *= sides[:, None]
        return replace(window, states=self._features(window.states, goals, sides), actions=actions, mask=mask)

    def invert(self, actions: Array, origin: Array) -> Array:
        return _turned(actions, origin[:, self._scene.pose[2], None])

    @cached_property
    def _scene(self) -> PlanarScene:
        if self.space.scene is None:
            raise KinelexError("An object's frame needs an action space that declares a scene.")
        return self.space.scene

    def _features(self, states: Array, goals: Array, sides: Array) -> Array:
        """States (B, T, S) to (B, T, F). `goals` is (B or 1, 3); `sides` (B,) is -1 to mirror a row."""
        declared, batch = _declared(self._scene), states.shape[:2]
        columns = states.take(declared + [i for i in range(states.shape[2]) if i not in declared], 2)
        position, heading = columns[..., None, :2], columns[..., 2:3]
        points = np.empty((*batch, len(self._scene.points) + 1, 2))
        points[:, :, :-1] = columns[..., 3 : len(declared)].reshape(*batch, -1, 2)
        points[:, :, -1] = goals[:, None, :2]
        seen = _turned(points - position, -heading)
        seen[..., 0] *= sides[:, None, None]
        turn = np.exp(1j * sides[:, None, None] * (goals[:, None, 2:] - heading)).view(np.float64)
        return np.concatenate([seen.reshape(*batch, -1), turn, columns[..., len(declared) :]], axis=2)


def _declared(scene: PlanarScene) -> list[int]:
    return [*scene.pose, *(column for point in scene.points for column in point)]


def _turned(points: Array, angles: Array) -> Array:
    """Points (..., N, 2) turned by `angles` (..., 1), in radians."""
    turned: Array = np.ascontiguousarray(points, np.float64).view(np.complex128) * np.exp(1j * angles)[..., None]
    return turned.view(np.float64)
