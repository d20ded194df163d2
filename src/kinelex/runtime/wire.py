"""openpi's wire format: msgpack maps, with arrays as their raw bytes. Nothing is unpickled."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from kinelex.base.errors import KinelexError, LimitError, ObservationError, OutputError

MAX_MESSAGE_BYTES = 64 << 20
MAX_ITEMS = 100_000
MAX_CONTAINERS = 10_000
REFUSALS = {kind.__name__: kind for kind in (ObservationError, OutputError, LimitError)}
"""A text frame for one of these begins with its name and a colon, so that a client can raise the same."""


def pack(message: Mapping[str, Any]) -> bytes:
    content: bytes = msgpack.packb(message, default=_plain)
    return content


def unpack(content: bytes | str) -> dict[str, Any]:
    if isinstance(content, str):
        raise KinelexError("Expected a binary frame with a msgpack map, but got a text frame.")
    containers = items = 0

    def counted(value: Any) -> Any:
        nonlocal containers, items
        containers, items = containers + 1, items + len(value)
        if containers > MAX_CONTAINERS or items > MAX_ITEMS:
            raise ValueError(f"it has over {MAX_ITEMS:,} items or {MAX_CONTAINERS:,} lists; send arrays as arrays")
        return _restore(value) if isinstance(value, dict) else value

    try:
        message = msgpack.unpackb(
            content, object_hook=counted, list_hook=counted, max_array_len=MAX_ITEMS, max_map_len=1000
        )
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise KinelexError(
            f"The message is not valid msgpack in openpi's format ({str(error)[:200] or type(error).__name__})."
        ) from error
    if not isinstance(message, dict):
        raise KinelexError(f"The message must be a msgpack map, not {type(message).__name__}.")
    return message


def _plain(value: Any) -> dict[bytes, Any]:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufU":
        raise KinelexError(
            f"Cannot send a {getattr(value, 'dtype', type(value).__name__)}. Use NumPy arrays of numbers, or text."
        )
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _restore(value: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in value:
        return value[b"data"]
    if b"__ndarray__" not in value:
        return value
    if (
        not isinstance(name := value[b"dtype"], str)
        or len(name) > 8
        or "," in name
        or "(" in name
        or np.dtype(name).kind not in "biufU"
    ):
        raise ValueError(f"the dtype {name!r} is not a plain number or text")
    array = np.frombuffer(value[b"data"], name).reshape(value[b"shape"])
    return array.item() if array.ndim == 0 else array


def unrename(observation: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """An observation that `rename` turns into this one. A value joined from several keys is shared out evenly."""
    flat = {f"images.{name}": picture for name, picture in observation.get("images", {}).items()}
    flat |= {key: value for key, value in observation.items() if key != "images"}
    moved: dict[str, Any] = {}
    for new in set(keys.values()) & set(flat):
        sources, value = [old for old in keys if keys[old] == new], flat.pop(new)
        moved |= dict(zip(sources, [value] if len(sources) == 1 else np.array_split(value, len(sources)), strict=True))
    flat |= moved
    images = {key.removeprefix("images."): flat.pop(key) for key in list(flat) if key.startswith("images.")}
    return flat | {"images": images} if images else flat


def rename(observation: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Move values to new keys. "images.top" is `["images"]["top"]`; values sent to one key are joined in order."""
    result = {key: value for key, value in observation.items() if key not in keys}
    images = result["images"] = dict(observation["images"]) if isinstance(observation.get("images"), Mapping) else {}
    sources = {f"images.{name}": picture for name, picture in images.items()} | dict(observation)
    moved: dict[str, list[Any]] = {}
    for old, new in keys.items():
        if old not in sources:
            raise KinelexError(
                f"The observation's {old!r} is missing; it has: {', '.join(map(str, observation))[:300]}."
            )
        moved.setdefault(new, []).append(sources[old])
        if old.startswith("images."):
            images.pop(old.removeprefix("images."), None)
    for new, values in moved.items():
        try:
            value = values[0] if len(values) == 1 else np.hstack(values)
        except ValueError as error:
            raise KinelexError(f"The values for {new!r} must be numbers or vectors, to be joined: {error}") from error
        (images if new.startswith("images.") else result)[new.removeprefix("images.")] = value
    return result if images else {key: value for key, value in result.items() if key != "images"}
