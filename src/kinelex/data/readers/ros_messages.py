"""ROS messages as named numbers, text and pictures."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data.dataset import MAX_DIMS
from kinelex.data.table import Column

JOINT_FIELDS = ("position", "velocity", "effort")
_SKIPPED = ("header", "layout", "stamp", "time_from_start")
_CHANNELS = {"rgb8": [0, 1, 2], "bgr8": [2, 1, 0], "rgba8": [0, 1, 2], "bgra8": [2, 1, 0], "mono8": [0, 0, 0]}
_DEPTH = ("16UC1", "32FC1", "mono16", "compressedDepth")


def columns(message: Any, topic: str) -> dict[str, Column]:
    """The columns of a topic, from its first message. Joints' velocities and efforts get columns of their own."""
    kind = _kind(message)
    if kind in ("Image", "CompressedImage"):
        encoding = message.encoding if kind == "Image" else message.format
        return {topic: Column("depth") if any(name in encoding for name in _DEPTH) else Column.picture(topic)}
    if kind == "String":
        return {topic: Column("text")}
    if kind == "JointState":
        filled = [field for field in JOINT_FIELDS if len(getattr(message, field))]
        if not filled:
            return {topic: Column("other", (), "it holds no numbers")}
        return dict.fromkeys([topic, *(f"{topic}/{field}" for field in filled[1:])], Column("number", (-1,)))
    if kind == "JointTrajectory":
        return {topic: Column("number", (-1,))}
    width = sum(1 for _ in zip(range(MAX_DIMS + 1), _numbers(message, ""), strict=False))
    if not 0 < width <= MAX_DIMS or kind in ("TFMessage", "Log", "ParameterEvent", "DiagnosticArray", "CameraInfo"):
        return {topic: Column("other", (), f"it is a {kind}")}
    return {topic: Column("number", () if width == 1 else (width,))}


def entries(message: Any, field: str, column: str) -> dict[str, float] | str:
    """The numbers of one message by name, or its text. `field` picks among a joint state's."""
    kind = _kind(message)
    if kind == "String":
        return str(message.data)
    if kind == "JointState":
        own = field or next((name for name in JOINT_FIELDS if len(getattr(message, name))), "position")
        return _by_joint(message.name, getattr(message, own))
    if kind != "JointTrajectory":
        return dict(_numbers(message, ""))
    if len(message.points) > 1:
        raise KinelexError(
            f"A message of {column!r} holds a whole trajectory of {len(message.points)} points, not one command. "
            "Name a topic that streams commands, or the measured joints, with --action."
        )
    points = [point.positions if len(point.positions) else point.velocities for point in message.points]
    return _by_joint(message.joint_names, points[0]) if points else {}


def picture(message: Any, topic: str) -> Array | bytes:
    """An image file's bytes, or RGB pixels."""
    if _kind(message) == "CompressedImage":
        return bytes(message.data)
    if message.encoding not in _CHANNELS:
        raise KinelexError(f"{topic} has the encoding {message.encoding!r}. Kinelex reads {', '.join(_CHANNELS)}.")
    channels = 1 if message.encoding == "mono8" else len(message.encoding) - 1
    rows = message.data.reshape(message.height, message.step)[:, : message.width * channels]
    return np.asarray(rows.reshape(message.height, message.width, channels)[..., _CHANNELS[message.encoding]])


def _kind(message: Any) -> str:
    return str(message.__msgtype__.rpartition("/")[2])


def _by_joint(joints: list[str], values: Array) -> dict[str, float]:
    return dict(zip(joints or [f"data_{i}" for i in range(len(values))], values.tolist(), strict=False))


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, bool | int | float):
        yield name, float(value)
    elif isinstance(value, np.ndarray | list):
        for i, item in enumerate(value[: MAX_DIMS + 1].tolist() if isinstance(value, np.ndarray) else value):
            yield from _numbers(item, f"{name}_{i}")
    elif is_dataclass(value):
        for field in fields(value):
            is_constant = field.name.isupper() or field.name.startswith("__")
            if not is_constant and field.name not in _SKIPPED and not field.name.endswith("covariance"):
                yield from _numbers(getattr(value, field.name), f"{name}.{field.name}".lstrip("."))
