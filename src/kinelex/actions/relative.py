"""Absolute targets as offsets: from the chunk's first state, or from the step before."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions.space import ActionSpace
from kinelex.actions.unwrap import Unwrap
from kinelex.base.arrays import Array, as_floats
from kinelex.base.errors import KinelexError, listing, warn


def state_columns(space: ActionSpace, state_names: Sequence[str]) -> list[int | None]:
    """For each dimension, the state column that is declared for it or shares its name."""
    columns: list[int | None] = []
    for dimension in space.dimensions:
        state = dimension.name if dimension.state is None else dimension.state
        if isinstance(state, int) and 0 <= state < len(state_names):
            columns.append(state)
        elif state in state_names:
            columns.append(state_names.index(state))
        elif dimension.state is None:
            columns.append(None)
        else:
            raise KinelexError(
                f"{dimension.name!r} declares state {state!r}, but the state has: {listing(state_names)}."
            )
    return columns


@dataclass(frozen=True)
class ChunkRelative:
    """Every step as an offset from the state at which the chunk began. Grippers stay absolute.

    Rotations are composed, never subtracted, and periods are respected.
    """

    space: ActionSpace
    columns: Sequence[int | None]
    """The state column of each dimension; `None` leaves it as it is."""

    def __post_init__(self) -> None:
        if len(self.columns) != len(self.space):
            raise KinelexError(
                f"Got {len(self.columns)} state columns for {len(self.space)} dimensions. Give one each."
            )
        rates = [self.space.names[i] for i in self.space.columns("delta", "velocity") if self.columns[i] is not None]
        if rates:
            raise KinelexError(
                f"{listing(rates)}: already deltas or velocities, so subtracting the state would be wrong."
            )
        for name, group in self.space.rotations().items():
            if len({self.columns[i] is None for i in group.columns}) > 1:
                raise KinelexError(f"Rotation {name!r} needs a state column for all of its dimensions, or for none.")

    @classmethod
    def match(cls, space: ActionSpace, state_names: Sequence[str]) -> Self:
        """Pair each target with its state column, by declaration or by name, never by position."""
        targets = space.columns("absolute", None)
        if not targets:
            raise KinelexError("These actions are already deltas, velocities or grippers. Use them as they are.")
        columns = state_columns(space, state_names)
        if missing := [space.names[i] for i in targets if columns[i] is None]:
            raise KinelexError(
                f"No state column is known for {listing(missing)}; the state has: {listing(state_names)}. "
                "Declare `state` for each in the action space."
            )
        return cls(space, [column if i in targets else None for i, column in enumerate(columns)])

    def widened(self, chunks: ArrayLike, states: ArrayLike) -> list[str]:
        """The dimensions whose first step spreads more once the state is subtracted: they look like deltas."""
        first = as_floats(chunks, "Chunks")[..., :1, :].reshape(-1, 1, len(self.space))
        offsets = self.shift(first, np.reshape(states, (len(first), -1)), -1)
        wider = offsets.std((0, 1)) > 1.2 * first.std((0, 1)) + 1e-9
        return [d.name for d, flag in zip(self.space.dimensions, wider, strict=True) if flag and d.mode is None]

    def apply(self, chunks: ArrayLike, states: ArrayLike) -> Array:
        """Targets (..., H, D) and the states (..., S) at their start, to offsets (..., H, D)."""
        offsets = self.shift(chunks, states, -1)
        if self.space.columns(None) and (names := self.widened(chunks, states)):
            message = f"Subtracting the state widens the spread of {listing(names)}: they may already be deltas."
            warn(message)
        return offsets

    def invert(self, offsets: ArrayLike, states: ArrayLike) -> Array:
        """Offsets (..., H, D) and the same states, to targets."""
        return self.shift(offsets, states, +1)

    def shift(self, chunks: ArrayLike, states: ArrayLike, sign: int) -> Array:
        """`invert` if `sign` is +1; if -1, `apply` without its check for deltas."""
        values, state = as_floats(chunks, "Chunks"), as_floats(states, "States")
        moved = [i for i, column in enumerate(self.columns) if column is not None]
        sources = [column for column in self.columns if column is not None]
        if (
            values.shape[-1] != len(self.space)
            or state.shape[:-1] != values.shape[:-2]
            or state.shape[-1] <= max(sources, default=0)
        ):
            raise KinelexError(
                f"Expected chunks (..., H, {len(self.space)}) and one state each with columns {sources}, "
                f"but got shapes {values.shape} and {state.shape}."
            )
        anchors = state.take([column or 0 for column in self.columns], -1)[..., None, :]
        return _compose(self.space, values, anchors, moved, sign)


@dataclass(frozen=True)
class StepDelta:
    """Every step as a change from the step before; the first, from the state. Grippers stay absolute."""

    relative: ChunkRelative

    def apply(self, chunks: ArrayLike, states: ArrayLike) -> Array:
        """Targets (..., H, D) and the states (..., S) at their start, to changes (..., H, D)."""
        result = self.relative.apply(chunks, states)
        result[..., 1:, :] = _compose(self.relative.space, result[..., 1:, :], result[..., :-1, :], self._moved, -1)
        return result

    def invert(self, deltas: ArrayLike, states: ArrayLike) -> Array:
        """Changes (..., H, D) and the same states, to targets."""
        offsets = np.array(deltas, dtype=np.float64)
        for step in range(1, offsets.shape[-2]):
            now, before = offsets[..., step, :], offsets[..., step - 1, :]
            offsets[..., step, :] = _compose(self.relative.space, now, before, self._moved, +1)
        return self.relative.invert(offsets, states)

    @property
    def _moved(self) -> list[int]:
        return [i for i, column in enumerate(self.relative.columns) if column is not None]


def _compose(space: ActionSpace, values: Array, anchors: Array, moved: list[int], sign: int) -> Array:
    """Add `anchors` to the `moved` columns of `values`, or with a negative `sign` take them away.

    A periodic offset goes the short way. A sum lands within its declared limits, or else stays beside its anchor.
    """
    shifted = np.array([i in moved for i in range(len(space))])
    result: Array = values + anchors * (shifted * float(sign))
    if space.circles:
        if sign < 0:
            centre = np.where(shifted, 0, np.nan)
        else:
            limited = space.values("high") - space.values("low") <= space.circles.periods
            centre = np.where(shifted & limited, Unwrap(space).window, np.nan)
        result = space.circles.wrap(result, centre)
    for group in space.rotations().values():
        if group.columns[0] in moved and values.size:
            anchor = group.read(np.broadcast_to(anchors, values.shape))
            group.write(group.read(values) * (anchor if sign > 0 else anchor.inv()), result)
    return result
