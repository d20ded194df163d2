"""A tokenizer's link to the state, where it codes targets as offsets from it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import ActionSpace, ChunkRelative
from kinelex.base.arrays import Array, as_floats, require_finite
from kinelex.base.errors import KinelexError, listing


@dataclass(frozen=True)
class Anchors:
    space: ActionSpace
    columns: list[int | None]
    """The state column of each dimension; `None` leaves it as it is."""
    state_names: list[str]

    def checked(self, state: ArrayLike | None, count: int) -> Array:
        """`state` as (count, S)."""
        shape = count, len(self.state_names)
        remedy = f"Give state= of shape {shape}, with {listing(self.state_names)} at each chunk's start."
        if state is None:
            raise KinelexError(f"This tokenizer codes actions relative to the state, but got none. {remedy}")
        states = np.atleast_2d(as_floats(state, "The state"))
        if states.shape != shape:
            raise KinelexError(f"The state has shape {states.shape}. {remedy}")
        return require_finite(states, "The state")

    def offsets(self, chunks: Array, states: Array) -> Array:
        """Targets (B, H, D) less the states (B, S)."""
        return ChunkRelative(self.space, self.columns).shift(chunks, states, -1)

    def targets(self, offsets: Array, states: Array) -> Array:
        return ChunkRelative(self.space, self.columns).shift(offsets, states, +1)
