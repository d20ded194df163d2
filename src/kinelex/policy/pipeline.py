"""Everything between robot units and the network, for training and serving alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.storage import Tree, fields_of
from kinelex.guard import Guard
from kinelex.models.observation import Observation
from kinelex.policy.object_frame import ObjectFrame
from kinelex.policy.transforms import (
    Motion,
    NormalizeActions,
    NormalizeStates,
    Pad,
    Park,
    Relative,
    Respell,
    Transform,
    Window,
)

TRANSFORMS: dict[str, type[Transform]] = {
    kind.kind: kind for kind in (Park, Respell, Relative, ObjectFrame, NormalizeStates, Motion, NormalizeActions, Pad)
}


class History(NamedTuple):
    """The earlier observations that a policy reads, where they are known."""

    steps: int = 0
    stride: int = 1
    """The ticks from one to the next."""
    images: bool = False
    """Whether it reads their pictures, or only their states."""

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Self:
        """What a policy's metadata asks for. A server that is not Kinelex's asks for none."""
        return cls(**metadata.get("history", {})) if "max_committed" in metadata else cls()

    @property
    def frames(self) -> int:
        """The pictures that it reads of each camera."""
        return 1 + self.steps if self.images else 1


class Slot(NamedTuple):
    """One robot's place in a network that several share."""

    robot: int
    robots: int
    prompts: int
    """The room for known prompts."""
    dims: int
    horizon: int | None = None
    """The longest robot's, where they differ."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline:
    space: ActionSpace
    fps: float
    horizon: int
    execute_steps: int
    state_names: list[str]
    """Empty if the policy reads no state."""
    cameras: dict[str, tuple[int, int]]
    """The height and width at which the network sees each."""
    prompts: list[str] | None
    """The prompts that it knows; empty if it reads any text; `None` if it reads none."""
    history: History
    transforms: Sequence[Transform]
    low: Array
    high: Array
    """The extremes of the transformed training targets, each (D,). They are equal where a dimension never moved."""
    guard: Guard
    slot: Slot | None = None

    @property
    def width(self) -> int:
        """The dimensions of the network's chunks: more than the robot's, in a mixture with a wider one."""
        return len(self.space) if self.slot is None else self.slot.dims

    @property
    def shape(self) -> tuple[int, int]:
        """Of the network's chunks and noise: larger than the robot's, in a mixture with a longer or wider one."""
        return (self.slot and self.slot.horizon) or self.horizon, self.width

    @property
    def max_committed(self) -> int:
        """The most steps, already on their way to the robot, that a new chunk can be made to continue."""
        return self.horizon // 2

    def find[T: Transform](self, kind: type[T]) -> T:
        """The transform of that kind."""
        return next(transform for transform in self.transforms if isinstance(transform, kind))

    @property
    def anchors(self) -> list[int | None]:
        """The state column that each dimension is learnt relative to, if any."""
        absolute: list[int | None] = [None] * len(self.space)
        return next((transform.columns for transform in self.transforms if isinstance(transform, Relative)), absolute)

    def to_network(self, window: Window) -> Window:
        for transform in self.transforms:
            window = transform.apply(window)
        return window

    def to_robot(self, outputs: Array, origin: Array) -> Array:
        """A network's chunks (B, H, D) as valid actions. A dimension that never moved in training stays put."""
        chunks = np.where(self.low == self.high, self.low, outputs[:, : self.horizon, : len(self.space)])
        for transform in reversed(self.transforms):
            chunks = transform.invert(chunks, origin)
        return self.space.project(chunks)

    def observe(
        self, window: Window, *, remembered: Array, committed: Array, prompts: list[str], images: Sequence[Array] = ()
    ) -> Observation[Array]:
        """What the network is shown of a transformed `window`.

        Args:
            remembered: (B,), how many of each row's earlier states are known.
            committed: (B,), how many of each row's actions are committed.
            images: For each camera, (B, T, height, width, 3).
        """
        count = len(window.states)
        known = np.arange(1 + self.history.steps) <= remembered[:, None]
        room = self.shape[0] // 2
        held = np.arange(room) < committed[:, None]
        steps = np.zeros((count, room, self.width), np.float32)
        given = min(window.actions.shape[1], self.max_committed)
        steps[:, :given] = window.actions[:, :given] * held[:, :given, None]
        task = np.array(prompts)[:, None] == np.array(self.prompts) if self.prompts else np.zeros((count, 0))
        dim_mask = np.zeros((count, 0))
        if self.slot is not None:
            robot = np.tile(np.arange(self.slot.robots) == self.slot.robot, (count, 1))
            task = np.column_stack([task, np.zeros((count, self.slot.prompts - task.shape[1])), robot])
            dim_mask = np.tile(np.arange(self.width) < len(self.space), (count, 1))
        return Observation(
            state=(window.states * known[..., None]).astype(np.float32),
            history_mask=known[:, 1:].astype(np.float32),
            task=task.astype(np.float32),
            committed=steps,
            committed_mask=held.astype(np.float32),
            dim_mask=dim_mask.astype(np.float32),
            images=images,
            prompts=prompts,
        )

    def state(self) -> Tree:
        """Cameras go as a list, since a name may hold a slash."""
        return fields_of(self) | {
            "space": msgspec.to_builtins(self.space),
            "guard": self.guard.state(),
            "cameras": list(self.cameras.items()),
            "transforms": {str(i): _saved(transform) for i, transform in enumerate(self.transforms)},
        }

    @classmethod
    def restore(cls, state: Tree) -> Self:
        space = msgspec.convert(state["space"], ActionSpace)
        saved = [dict(state["transforms"][str(i)]) for i in range(len(state["transforms"]))]
        parts: Tree = {
            "space": space,
            "guard": Guard.restore(state["guard"]),
            "cameras": {name: tuple(size) for name, size in state["cameras"]},
            "history": History(*state["history"]),
            "transforms": [TRANSFORMS[entry.pop("kind")](space, **entry) for entry in saved],
            "slot": state["slot"] and Slot(*state["slot"]),
        }
        return cls(**state | parts)


def _saved(transform: Transform) -> Tree:
    own = {name: value for name, value in fields_of(transform).items() if name != "space"}
    return {"kind": transform.kind, **own}
