"""LeRobot's observations under Kinelex's keys: a dataset's frame, or what a robot's `get_observation` returns."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data.pictures import as_rgb

STATE_KEYS = ("observation.state", "observation.environment_state")
CAMERA_PREFIX = "observation.images."


def own_keys(observation: Mapping[str, Any], state_names: Sequence[str], cameras: Collection[str]) -> Mapping[str, Any]:
    """`observation`, with the `state`, `images` and `prompt` that it lacks taken from LeRobot's keys."""
    found: dict[str, Any] = {}
    if state_names and "state" not in observation and (state := _state(observation, state_names)) is not None:
        found["state"] = state
    if cameras and "images" not in observation:
        keys = {camera: _camera_key(observation, camera) for camera in cameras}
        found["images"] = {camera: _picture(observation[key], key) for camera, key in keys.items() if key is not None}
    if "prompt" not in observation and (task := observation.get("task")) is not None:
        found["prompt"] = task[0] if isinstance(task, list) and len(task) == 1 else task
    return {**observation, **found} if found else observation


def _state(observation: Mapping[str, Any], names: Sequence[str]) -> Any:
    if all(name in observation for name in names):
        return [observation[name] for name in names]
    parts = [_single(observation[key], key, 1) for key in STATE_KEYS if key in observation]
    if not parts:
        return None
    return parts[0] if len(parts[0]) == len(names) else np.concatenate(parts)


def _camera_key(observation: Mapping[str, Any], camera: str) -> str | None:
    """A dataset calls `observation.images.top` what a robot calls `top`."""
    spellings = (camera, camera.removeprefix(CAMERA_PREFIX), CAMERA_PREFIX + camera)
    return next((key for key in spellings if key in observation), None)


def _picture(value: Any, key: str) -> Array:
    """A dataset's pictures are channel first and 0..1; a robot's are bytes."""
    pixels = _single(value, key, 3)
    return as_rgb(pixels, (0, 1), key) if pixels.dtype.kind == "f" else pixels


def _single(value: Any, key: str, axes: int) -> Array:
    """An array or tensor with `axes` axes, or a batch of one such."""
    array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    array = array[0] if array.ndim == axes + 1 and len(array) == 1 else array
    if array.ndim != axes or not array.size or array.dtype.kind not in "biuf":
        raise KinelexError(
            f"The observation's {key!r} must be numbers with {axes} axes, not {array.dtype} {array.shape}. "
            "Send one observation at a time."
        )
    return array
