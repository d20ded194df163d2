"""Angles and rotations without jumps, for learning and coding; and back, as the data spells them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions.circles import Circles, wrap
from kinelex.actions.convert import checked
from kinelex.actions.rotations import RotationGroup
from kinelex.actions.space import ActionSpace
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.storage import Tree

ROTATION_SAMPLE = 20_000


@dataclass(frozen=True, eq=False)
class Unwrap:
    """Takes the jumps out of periodic dimensions and rotations, so that a chunk across the seam is smooth.

    Made by `fit`, it also gives equal poses equal numbers, and `invert` answers in the range that the data used.
    Each array is (D,), with NaN for the dimensions that it does not concern.
    """

    space: ActionSpace
    centre: Array | None = None
    """The pose that a chunk's first step is spelt nearest to. The seam then lies where the data does not go."""
    middle: Array | None = None
    """The middle of the range that the data is written in, such as 180 for 0..360."""
    periods: Array | None = None
    """The space's, but for joints that the data winds past a whole turn: there, the turns count."""

    @classmethod
    def fit(cls, space: ActionSpace, frames: Array) -> Self:
        """Learn how `frames` (N, D) spell their angles and rotations."""
        centre, middle = np.full((2, len(space)), np.nan)
        periods = space.circles.periods.copy()
        for i in space.circles.periodic:
            angles = np.unique(frames[:, i]).astype(np.float64)
            if _winds(angles, periods[i]):
                periods[i] = np.nan
                continue
            middle[i] = _written_around(angles, periods[i])
            centre[i] = wrap(_arc_centre(angles, periods[i]), periods[i], middle[i])
        for group in space.circles.rotations:
            if not group.is_euler:
                values = frames[spread_indices(len(frames), ROTATION_SAMPLE)].astype(np.float64)
                centre[group.columns] = _usual_rotation(group, values)
                middle[group.columns] = _written_rotation(group, values, centre[group.columns])
        for i in space.columns("delta"):  # a small step back is never a whole turn forward
            if np.isfinite(periods[i]):
                centre[i] = middle[i] = 0
        return cls(space, centre, middle, periods)

    @cached_property
    def circles(self) -> Circles:
        own = self.space.circles
        return own if self.periods is None else Circles(self.periods, own.rotations)

    @cached_property
    def window(self) -> Array:
        """(D,): what `invert` spells each dimension nearest to. Declared limits outrank the data."""
        low, high, periods = self.space.values("low"), self.space.values("high"), self.circles.periods
        learnt = np.where(np.isfinite(periods), 0.0, np.nan) if self.middle is None else self.middle
        declared = np.select([np.isnan(high), np.isnan(low)], [low + periods / 2, high - periods / 2], (low + high) / 2)
        roomy = (high - low > periods) & (low <= learnt - periods / 2) & (learnt + periods / 2 <= high)
        return np.where(np.isnan(declared + periods) | roomy, learnt, declared)

    def apply(self, actions: ArrayLike, start: Array | None = None) -> Array:
        """Actions (..., T, D) that move the short way at each step, beginning nearest to `start` or to `centre`."""
        return self.circles.unwrap(checked(actions, len(self.space)), self.centre if start is None else start)

    def each(self, actions: Array) -> Array:
        """Actions (..., D), each on its own spelt nearest to `centre`."""
        return self.circles.nearest(actions, self.centre) if self.circles and self.centre is not None else actions

    def invert(self, actions: ArrayLike) -> Array:
        """Actions (..., D) within their declared limits' period, or the data's, or the one centred on zero."""
        result = checked(actions, len(self.space))
        for group in self.circles.rotations:
            if len(group.columns) == 3:  # a quaternion keeps its sign, so that it never flips
                own = result[..., group.columns]
                swapped = self._remoteness(group, group.twin(own)) < self._remoteness(group, own)
                result[..., group.columns] = np.where(swapped, group.twin(own), own)
        return self.circles.wrap(result, self.window)

    def frames(self, frames: Array, chunks: Array) -> Array:
        """`frames` (N, D) as unwrapped `chunks` spell them, with the furthest steps that those take past the seam."""
        steps = chunks.reshape(-1, len(self.space))
        return np.concatenate([self.each(frames), steps[steps.argmin(0)], steps[steps.argmax(0)]])

    def state(self) -> Tree:
        return {"centre": self.centre, "middle": self.middle, "periods": self.periods}

    def _remoteness(self, group: RotationGroup, values: Array) -> Array:
        """(..., 1): how far a spelling is from the data's. Of Euler angles, the middle one tells the twins apart."""
        gaps = values - self.window[group.columns]
        if group.is_euler:
            return abs(wrap(gaps[..., 1:2], group.turn))
        return np.asarray(np.linalg.norm(gaps, axis=-1, keepdims=True))


def _winds(angles: Array, period: float) -> bool:
    """Whether sorted `angles` cover more than a period without a break."""
    stretches = np.split(angles, np.flatnonzero(np.diff(angles) > period / 4) + 1)
    return any(stretch[-1] - stretch[0] > 1.02 * period for stretch in stretches)


def _arc_centre(angles: Array, period: float) -> Array:
    """The point opposite the widest gap between `angles`."""
    around = np.sort(angles % period)
    gaps = np.diff(around, append=around[0] + period)
    return np.asarray(around[gaps.argmax()] + gaps.max() / 2 + period / 2)


def _written_around(angles: Array, period: float) -> float:
    """The middle of the period that sorted `angles` are written in: a usual one if they fill most of it."""
    low, high, slack = angles[0], angles[-1], 1e-4 * period
    if high - low > period + slack:  # the same poses in several spellings
        return float(angles[len(angles) // 2])
    for middle in (0.0, period / 2) if high - low > period / 2 else ():
        if middle - period / 2 - slack <= low and high <= middle + period / 2 + slack:
            return middle
    return float(low + high) / 2


def _usual_rotation(group: RotationGroup, frames: Array) -> Array:
    """The mean rotation, in the spelling that most of `frames` are near. A tie goes to the standard one."""
    mean = frames[:1].copy()
    group.write(group.read(frames).mean(), mean)
    own = mean[0, group.columns]
    own = own * np.sign(own[abs(own).argmax()]) if len(own) == 4 else own
    own_distance, twin_distance = (
        np.linalg.norm(frames[:, group.columns] - spelling, axis=1) for spelling in (own, group.twin(own))
    )
    return own if np.mean(own_distance <= twin_distance) >= 0.5 else group.twin(own)


def _written_rotation(group: RotationGroup, frames: Array, centre: Array) -> Array:
    """Zero if rotation vectors stay within half a turn, as the standard spelling does; otherwise their centre."""
    standard = np.linalg.norm(frames[:, group.columns], axis=1).max() <= 0.5001 * group.turn
    return np.zeros(3) if len(centre) == 3 and standard else centre
