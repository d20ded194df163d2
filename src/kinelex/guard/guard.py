"""The guard as one saved thing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
import numpy as np

from kinelex.actions import ActionSpace, Unwrap
from kinelex.base.arrays import Array
from kinelex.base.storage import Tree
from kinelex.guard.camera import CameraCheck
from kinelex.guard.envelope import Envelope
from kinelex.guard.freeze import FreezeWatch
from kinelex.guard.limits import Limits
from kinelex.guard.state import StateCheck


@dataclass(frozen=True, eq=False, kw_only=True)
class Guard:
    """What the demonstrations say of a policy's inputs and outputs. Declared limits are in its action space."""

    envelopes: list[Envelope]
    spelling: Tree
    """The fitted fields of `Unwrap`."""
    states: StateCheck | None = None
    cameras: dict[str, CameraCheck] = field(default_factory=dict)
    freeze_seconds: dict[str, float] = field(default_factory=dict)
    """How long each camera's picture may stay the same."""

    def limits(self, space: ActionSpace, fps: float, state_names: Sequence[str] | None) -> Limits:
        return Limits(space, fps, self.envelopes, Unwrap(space, **self.spelling), state_names)

    def check(self, state: Array, pictures: Mapping[str, Array]) -> None:
        """Raise `ObservationError` if the state (S,) or a picture, at the network's size, cannot be right."""
        if self.states is not None:
            self.states.check(state)
        for name, picture in pictures.items():
            if name in self.cameras:
                self.cameras[name].check(name, picture, self.cameras)

    def watch(self) -> FreezeWatch:
        """A new watch, for one episode or one client."""
        return FreezeWatch(self.freeze_seconds, self.states)

    def describe(self) -> dict[str, Any]:
        """All but the cameras' pictures, as plain data, so that an executor elsewhere can enforce it too."""
        spelling = {
            name: None if values is None else [None if np.isnan(value) else value for value in values.tolist()]
            for name, values in self.spelling.items()
        }
        return {
            "envelopes": msgspec.to_builtins(self.envelopes),
            "spelling": spelling,
            "states": msgspec.to_builtins(self.states),
            "freeze_seconds": self.freeze_seconds,
        }

    def state(self) -> Tree:
        """`describe`, with the cameras. They go by position, since a name may hold a slash."""
        cameras = {str(i): vars(check) | {"name": name} for i, (name, check) in enumerate(self.cameras.items())}
        return self.describe() | {"cameras": cameras}

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> Self:
        """From `state` or `describe`."""
        cameras = [dict(camera) for camera in state.get("cameras", {}).values()]
        return cls(
            envelopes=msgspec.convert(state["envelopes"], list[Envelope]),
            spelling={name: v and np.array(v, np.float64) for name, v in state["spelling"].items()},
            states=state["states"] and msgspec.convert(state["states"], StateCheck),
            cameras={camera.pop("name"): CameraCheck(**camera) for camera in cameras},
            freeze_seconds=dict(state["freeze_seconds"]),
        )
