"""The steps between robot units and a network. A policy saves its list of them; each owns its inverse."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from kinelex.actions import ActionSpace, ChunkRelative, Unwrap
from kinelex.base.arrays import Array
from kinelex.base.storage import Tree
from kinelex.guard.envelope import positions

MOTION_CLIP = 5.0
"""In deviations: an angle that wraps, or an object that is put back, is no motion to learn from."""


@dataclass(frozen=True)
class Window:
    """A batch of moments on their way to a network."""

    origin: Array
    """(B, S): the state at each moment, in robot units. No transform changes it."""
    states: Array
    """(B, T, S): the present state, and then ever earlier ones."""
    actions: Array
    """(B, H, D): what follows. At run time these are the steps already committed."""
    mask: Array
    """(B, H), false on steps that are not to be learnt."""
    outcome: Array | None = None
    """In training, (B, S): the state in which each moment's episode ends."""
    rng: np.random.Generator | None = None
    """In training, for a transform that varies its examples."""


@dataclass(frozen=True, eq=False)
class Transform:
    """Its fields are saved, but for `space`, which is the policy's."""

    kind: ClassVar[str]
    space: ActionSpace

    def apply(self, window: Window) -> Window:
        raise NotImplementedError

    def invert(self, actions: Array, origin: Array) -> Array:
        """Undo what `apply` does to actions (B, H, D), given the states (B, S) in robot units."""
        return actions


@dataclass(frozen=True, eq=False)
class Park(Transform):
    """Hides the state columns that hold only sensor noise."""

    kind = "park"
    values: Array
    """(S,): what the network is shown in place of such a column; NaN for the others."""

    def apply(self, window: Window) -> Window:
        return replace(window, states=np.where(np.isnan(self.values), window.states, self.values))


@dataclass(frozen=True, eq=False)
class Respell(Transform):
    """Gives equal poses equal numbers, and takes the jumps out of angles and rotations."""

    kind = "respell"
    spelling: Tree
    """The fitted fields of `Unwrap`."""
    measured: list[int | None]
    """The state column that measures each dimension."""

    def apply(self, window: Window) -> Window:
        states = window.states.copy()
        poses = self._pose(states)
        for i, column in enumerate(self.measured):
            if column is not None:
                states[..., column] = poses[..., i]
        if not window.actions.size:
            return replace(window, states=states)
        start = self._pose(window.origin)
        if self._unwrap.centre is not None:
            start = np.where(np.isnan(start), self._unwrap.centre, start)
        return replace(window, states=states, actions=self._unwrap.circles.unwrap(window.actions, start))

    def invert(self, actions: Array, origin: Array) -> Array:
        anywhere = np.full(len(self.space), np.nan)
        return self._unwrap.invert(self._unwrap.circles.unwrap(actions, anywhere))

    @cached_property
    def _unwrap(self) -> Unwrap:
        return Unwrap(self.space, **self.spelling)

    def _pose(self, states: Array) -> Array:
        return self._unwrap.each(positions(states, self.measured))


@dataclass(frozen=True, eq=False)
class Relative(Transform):
    """Targets as offsets from the present state. An offset goes the short way, even on a joint that winds."""

    kind = "relative"
    columns: list[int | None]
    """The state column of each dimension; `None` leaves it as it is."""

    def apply(self, window: Window) -> Window:
        if not window.actions.size:
            return window
        offsets = self._relative.shift(window.actions, window.origin, -1)
        return replace(window, actions=self._continuous(offsets, self.space.identity()))

    def invert(self, actions: Array, origin: Array) -> Array:
        targets = self._relative.shift(actions, origin, +1)
        return self._continuous(targets, positions(origin, self.columns)) if self.space.circles else targets

    @cached_property
    def _relative(self) -> ChunkRelative:
        return ChunkRelative(self.space, self.columns)

    def _continuous(self, actions: Array, start: Array) -> Array:
        """`actions`, with the relative dimensions running on from `start` without a jump."""
        if not self.space.circles:
            return actions
        moved = [column is not None for column in self.columns]
        return np.where(moved, self.space.circles.unwrap(actions, start), actions)


@dataclass(frozen=True, eq=False)
class NormalizeStates(Transform):
    kind = "normalize states"
    offset: Array
    scale: Array

    def apply(self, window: Window) -> Window:
        return replace(window, states=(window.states - self.offset) / self.scale)


@dataclass(frozen=True, eq=False)
class Motion(Transform):
    """Each earlier state as the change since then, which is small beside the state and would be lost in it."""

    kind = "motion"
    scale: Array
    """(T - 1, S)."""

    def apply(self, window: Window) -> Window:
        now = window.states[:, :1]
        changes = ((now - window.states[:, 1:]) / self.scale).clip(-MOTION_CLIP, MOTION_CLIP)
        return replace(window, states=np.concatenate([now, changes], 1))


@dataclass(frozen=True, eq=False)
class NormalizeActions(Transform):
    kind = "normalize actions"
    offset: Array
    scale: Array

    def apply(self, window: Window) -> Window:
        return replace(window, actions=(window.actions - self.offset) / self.scale)

    def invert(self, actions: Array, origin: Array) -> Array:
        return np.asarray(actions * self.scale + self.offset)


@dataclass(frozen=True, eq=False)
class Pad(Transform):
    """Zeros after a robot's own states and actions, in a network that it shares with wider or longer ones."""

    kind = "pad"
    state_width: int
    dims: int
    steps: int = 0
    """Masked steps to add to a chunk."""

    def apply(self, window: Window) -> Window:
        states = np.pad(window.states, ((0, 0), (0, 0), (0, self.state_width - window.states.shape[2])))
        actions = np.pad(window.actions, ((0, 0), (0, self.steps), (0, self.dims - len(self.space))))
        return replace(window, states=states, actions=actions, mask=np.pad(window.mask, ((0, 0), (0, self.steps))))
