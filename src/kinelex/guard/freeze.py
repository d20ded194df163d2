"""A camera that has stopped: it takes several observations to tell, so each executor and connection has a watch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import ObservationError
from kinelex.guard.state import StateCheck

COMPARED_BYTES = 200_000


@dataclass
class _Sighting:
    content: bytes
    seconds: float
    state: Array | None
    repeats: int = 0


class FreezeWatch:
    """Refuses a picture that stays the same to the byte, for longer than `allowed` says, while the state moves."""

    def __init__(self, allowed: Mapping[str, float], states: StateCheck | None) -> None:
        self._allowed = allowed
        self._states = states
        self._first: dict[str, _Sighting] = {}

    def see(self, images: Mapping[str, Any], state: Array | None, seconds: float) -> None:
        """Note one observation, made at `seconds` on any clock."""
        for name, allowed in self._allowed.items():
            if not isinstance(picture := images.get(name), np.ndarray) or not picture.ndim:
                continue  # the policy says what is wrong with it
            content = picture[:: 1 + picture.nbytes // COMPARED_BYTES].tobytes()
            first = self._first.get(name)
            if first is None or first.content != content:
                self._first[name] = _Sighting(content, seconds, None if state is None else state.copy())
                continue
            first.repeats += 1
            if seconds - first.seconds > allowed and first.repeats > 1 and self._moved(state, first.state):
                raise ObservationError(
                    f"The image {name!r} has been exactly the same for {seconds - first.seconds:.2g} s, where training "
                    f"allows {allowed:.2g} s. The likely cause: a frozen camera. Restart it."
                )

    def _moved(self, state: Array | None, before: Array | None) -> bool:
        return self._states is None or state is None or before is None or self._states.moved(state, before)
