"""Everything between robot units and the network, for training and serving alike."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import msgspec
import numpy as np

from kinelex.actions import ActionSpace, ChunkRelative, Normalizer, Unwrap
from kinelex.actions.circles import Circles
from kinelex.actions.scene import ObjectFrame
from kinelex.base.arrays import Array
from kinelex.base.storage import Tree
from kinelex.guard import Guard
from kinelex.guard.envelope import positions
from kinelex.policy.slot import Slot


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline:
    space: ActionSpace
    fps: float
    horizon: int
    execute_steps: int
    state_names: list[str]
    """Empty if the policy reads no state."""
    cameras: list[str]
    image_size: int
    prompts: list[str] | None
    """The prompts that it knows; empty if it reads any text; `None` if it reads none."""
    anchors: list[int | None]
    """The state column that each dimension is relative to."""
    goal: Array | None
    """The object's usual final pose, (3,), where the space declares a scene."""
    features: Normalizer
    targets: Normalizer
    low: Array
    high: Array
    """The extremes of the normalised training targets, each (D,)."""
    guard: Guard
    parked: Array | None
    """(S,): the value that the network is shown for a state column without signal; NaN for the others."""
    slot: Slot | None = None

    @property
    def width(self) -> int:
        """The dimensions of the network's chunks: more than the robot's, in a mixture with a wider one."""
        return len(self.space) if self.slot is None else self.slot.dims

    @property
    def max_committed(self) -> int:
        """The most steps, already on their way to the robot, that a new chunk can be made to continue."""
        return self.horizon // 2

    @cached_property
    def _relative(self) -> ChunkRelative | None:
        return ChunkRelative(self.space, self.anchors) if any(column is not None for column in self.anchors) else None

    @cached_property
    def frame(self) -> ObjectFrame | None:
        return None if self.goal is None or self.space.scene is None else ObjectFrame(self.space.scene)

    @cached_property
    def _unwrap(self) -> Unwrap:
        return Unwrap(self.space, **self.guard.spelling)

    @cached_property
    def _anchored(self) -> Array:
        return np.array([column is not None for column in self.anchors])

    @cached_property
    def _circles(self) -> Circles:
        """An offset from the state always goes the short way, even on a joint that winds."""
        own = self.space.circles
        return Circles(np.where(self._anchored, own.periods, self._unwrap.circles.periods), own.rotations)

    def _pose(self, states: Array) -> Array:
        """(B, D): where `states` put each dimension, spelt as the network sees it; NaN if they do not measure it."""
        return self._unwrap.each(positions(states, [envelope.state for envelope in self.guard.envelopes]))

    def steady(self, states: Array) -> Array:
        """States (B, S) without what means nothing: a parked joint's noise, and the spelling of a pose."""
        if self.parked is not None:
            states = np.where(np.isnan(self.parked), states, self.parked)
        if self._circles:
            states, pose = states.copy(), self._pose(states)
            for i, envelope in enumerate(self.guard.envelopes):
                if envelope.state is not None:
                    states[:, envelope.state] = pose[:, i]
        return states

    def describe(self, states: Array, goals: Array | None = None, sides: Array | float = 1.0) -> Array:
        """States (B, S) to normalised features (B, F). Training gives each row its goal, and the side of its mirror."""
        states = self.steady(states)
        if self.frame is not None:
            goals = np.asarray(self.goal)[None] if goals is None else goals
            states = self.frame.features(states, goals, sides)
        return self.features.apply(states)

    def vector(self, features: Array, prompts: list[str] | None, committed: Array, counts: Array) -> Array:
        """The network's input (B, N): features, which known prompt, and `counts` (B,) steps of `committed`."""
        held = np.arange(self.max_committed) < counts[:, None]
        steps = (committed[:, : self.max_committed] * held[..., None]).reshape(len(held), held.shape[1] * self.width)
        which = [np.array(prompts)[:, None] == np.array(self.prompts)] if self.prompts else []
        if self.slot is None:
            return np.concatenate([features, *which, steps, held], axis=1, dtype=np.float32)
        real = self.slot.pad(np.ones((len(held), len(self.space))))  # last, where the network looks for it
        return np.concatenate(
            [self.slot.widen(np.column_stack([features, *which])), steps, held, real], axis=1, dtype=np.float32
        )

    def to_network(self, chunks: Array, states: Array, sides: Array | float = 1.0) -> Array:
        """Chunks (B, T, D) in robot units, and the states (B, S) at their start, to normalised targets."""
        chunks = chunks if self._relative is None else self._relative.apply(chunks, states)
        if self._circles:
            start = self._pose(states)
            if self._unwrap.centre is not None:
                start = np.where(np.isnan(start), self._unwrap.centre, start)
            chunks = self._circles.unwrap(chunks, np.where(self._anchored, self.space.identity(), start))
        if self.frame is not None:
            chunks = self.frame.apply(chunks, states, sides)
        return self.targets.apply(chunks) if self.slot is None else self.slot.pad(self.targets.apply(chunks))

    def to_robot(self, outputs: Array, states: Array) -> Array:
        """The inverse of `to_network`, to valid actions. A dimension that never moved in training stays put."""
        chunks = self.targets.invert(np.where(self.low == self.high, self.low, outputs[..., : len(self.space)]))
        if self.frame is not None:
            chunks = self.frame.invert(chunks, states)
        chunks = chunks if self._relative is None else self._relative.invert(chunks, states)
        if self._circles:
            chunks = self._unwrap.invert(self._circles.unwrap(chunks, positions(states, self.anchors)))
        return self.space.project(chunks)

    def state(self) -> Tree:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return (
            own
            | {"space": msgspec.to_builtins(self.space), "guard": self.guard.state()}
            | {key: dict(vars(own[key])) for key in ("features", "targets")}
        )

    @classmethod
    def restore(cls, state: Tree) -> Self:
        parts: Tree = {key: Normalizer(**state[key]) for key in ("features", "targets")}
        parts |= {"space": msgspec.convert(state["space"], ActionSpace), "slot": state["slot"] and Slot(*state["slot"])}
        parts["guard"] = Guard.restore(state["guard"])
        return cls(**state | parts)
