"""One episode's actions at another control rate."""

import math
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions.convert import checked
from kinelex.actions.rotations import RotationGroup
from kinelex.actions.space import ActionSpace
from kinelex.actions.unwrap import Unwrap
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, require_count, require_positive


@dataclass(frozen=True)
class Resample:
    """Targets are interpolated, deltas summed, velocities averaged and grippers held. Rates are in Hz.

    Lowering the rate loses detail, so `invert` restores only what the lower rate can carry.
    """

    space: ActionSpace
    fps: float
    new_fps: float
    unwrap: Unwrap | None = None
    """How the whole dataset spells its angles; by default, as the actions that are resampled do."""

    def __post_init__(self) -> None:
        require_positive(self.fps, "The rate")
        require_positive(self.new_fps, "The new rate")
        if unknown := self.space.columns(None):
            raise KinelexError(
                f"Resampling must know whether {listing(self.space.names[i] for i in unknown)} are absolute, delta "
                "or velocity. Declare `mode` in the action space; "
                "`kinelex inspect DATA --write-space FILE` writes one to start from."
            )

    def apply(self, actions: ArrayLike) -> Array:
        """Actions (T, D) at `fps` to (T', D) at `new_fps`."""
        return self._resample(checked(actions, len(self.space)), self.fps / self.new_fps)

    def invert(self, actions: ArrayLike) -> Array:
        """Actions (T', D) at `new_fps` to `fps`."""
        return self._resample(checked(actions, len(self.space)), self.new_fps / self.fps)

    def _resample(self, actions: Array, stride: float) -> Array:
        count = require_count(len(actions) if actions.ndim == 2 else 0, "The number of (steps, dims) rows")
        edges = np.minimum(np.arange(math.ceil(count / stride - 1e-9) + 1) * stride, count)
        times, steps = np.minimum(edges[:-1], count - 1), np.arange(count + 1)
        unwrap = self.unwrap or Unwrap.fit(self.space, actions)
        actions = unwrap.apply(actions)
        result: Array = actions[(times + 1e-9).astype(int)]
        held = result.copy()
        for i in self.space.columns("absolute"):
            result[:, i] = np.interp(times, steps[:-1], actions[:, i])
        for i, dimension in enumerate(self.space.dimensions):
            if dimension.mode in ("delta", "velocity") and dimension.gripper != "binary":
                moved = np.diff(np.interp(edges, steps, np.append(0, actions[:, i].cumsum())))
                result[:, i] = moved if dimension.mode == "delta" else moved / np.diff(edges)
        for group in self.space.rotations().values():
            self._resample_rotation(group, actions, edges, result)
        return unwrap.invert(unwrap.circles.nearest(result, np.where(self._turning, held, np.nan)))

    @property
    def _turning(self) -> Array:
        """(D,), true for the columns of rotations, which come back from SciPy in its own spelling."""
        return np.array([d.rotation is not None for d in self.space.dimensions])

    def _resample_rotation(self, group: RotationGroup, actions: Array, edges: Array, result: Array) -> None:
        from scipy.spatial.transform import Rotation, Slerp

        mode, rotations = self.space.dimensions[group.columns[0]].mode, group.read(actions)
        steps = np.arange(len(actions) + 1)
        if mode == "absolute":
            held = rotations[np.minimum(steps, len(actions) - 1)]
            group.write(Slerp(steps, held)(edges[:-1]), result)
        elif mode == "delta":
            turns = (rotations[i] for i in range(len(actions)))
            totals = accumulate(turns, lambda total, turn: turn * total, initial=Rotation.identity())
            path = Slerp(steps, Rotation.concatenate(list(totals)))(edges)
            group.write(path[1:] * path[:-1].inv(), result)
