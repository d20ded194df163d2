"""What a reader hands over: tables of named columns, one row a frame, that are read on demand."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, warn

MAX_VALUES = 1 << 29
MAX_DEPTH = 16
RATE_NAMES = ("fps", "control_freq", "frequency", "hz")
_CAMERA = re.compile(r"image|img|rgb|bgr|cam|colou?r|pixel|jpe?g|png|video|vision", re.IGNORECASE)
_DEPTH = re.compile(r"depth|disparity", re.IGNORECASE)
_NOT_COLOUR = re.compile(
    r"seg(ment|$|[\W_])|mask|point_?cloud|normals?$|position$|xyz|intrinsic|extrinsic", re.IGNORECASE
)
_LONGEST_TEXT = 400


class Column(NamedTuple):
    """What one array holds, as far as its metadata says."""

    kind: Literal["number", "text", "time", "picture", "video", "depth", "other"]
    shape: tuple[int, ...] = ()
    """Of one row; -1 where only reading tells."""
    problem: str = ""
    """Why an `other` cannot be used."""

    @classmethod
    def of(cls, name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Column:
        """From the shape of one row, and the type of its values."""
        shape = tuple(shape)
        if dtype.kind in "SUOT":
            packed = dtype.kind != "U" and (_CAMERA.search(name) or dtype.itemsize > _LONGEST_TEXT)
            return cls.picture(name) if packed and not shape else cls("text", shape)
        if dtype.kind in "mM":
            return cls("time", shape)
        if dtype.kind not in "fiub":
            return cls("other", shape, f"its type is {dtype}")
        if len(shape) >= 2 and _DEPTH.search(name):
            return cls("depth", shape)
        if _is_picture(name, shape, dtype):
            return cls.picture(name, shape)
        return cls("number", shape)

    @classmethod
    def picture(cls, name: str, shape: tuple[int, ...] = ()) -> Column:
        """Colour, unless the name says otherwise."""
        if _DEPTH.search(name):
            return cls("depth", shape)
        return cls("other", shape, "it is not colour") if _NOT_COLOUR.search(name) else cls("picture", shape)

    @property
    def is_scalar(self) -> bool:
        return self.shape in ((), (1,))


class Table(ABC):
    """One file, or one group in a file."""

    file: str
    columns: Mapping[str, Column]
    """Every array in it."""
    size: int
    """About how many rows it has, known without reading them."""
    names: Mapping[str, Sequence[str]] = {}
    """The stored names of a vector column's entries."""
    whole = False
    """Its format makes it exactly one episode."""
    continues = False
    """It is a later piece of the same file as the table before it."""

    def pieces(self, size: int) -> Sequence[Table]:
        """The same rows as tables of about `size`, where the format can be read in parts."""
        return [self]

    def align(self, action: Sequence[str], others: Sequence[str]) -> None:  # noqa: B027
        """Learn which columns will be read. A format whose columns have clocks of their own makes its rows here."""

    def length(self, name: str) -> int:
        """The rows of one column. An observation may have one more an episode than the action."""
        return self.size

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[Array]:
        """Whole columns, each (rows, ...). Times are in seconds."""

    def frames(self, camera: str, rows: Array) -> Iterable[Array | bytes]:
        """One camera's pictures at `rows` as they are stored: pixels, or the bytes of an image file."""
        raise NotImplementedError

    def tasks(self, column: str | None) -> Array | str | None:
        """The task text: one for each row or each episode, or one for the whole table."""
        return None if column is None else self.read([column])[0]

    def missing_videos(self, camera: str, rows: Array) -> list[str]:
        """The files that `camera` needs for `rows`, and that are not there."""
        return []


@dataclass
class Recording:
    """Everything that a reader found."""

    tables: Sequence[Table]
    fps: float | None = None
    defaults: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The columns that the metadata names for the roles `action`, `state`, `episode` and `task`."""
    space: ActionSpace | None = None
    """What the column `actions` means, where the format says."""
    totals: Mapping[str, int] = field(default_factory=dict)
    """The `episodes` and `frames` that the metadata claims."""
    even_clock: bool = False
    """The format makes its timestamps from its frame numbers, so they cut no episodes."""
    absent_cameras: Sequence[str] = ()
    """Cameras that were recorded, but whose files are not here."""
    notes: list[str] = field(default_factory=list)
    release: Callable[[], None] = lambda: None
    """Closes any file that reading left open."""


def require_size(shape: Sequence[int], file: object, name: str) -> int:
    """The number of values in `shape`, unless it is past the limit."""
    if (size := math.prod(shape)) > MAX_VALUES:
        raise KinelexError(
            f"{file}: {name!r} has shape {tuple(shape)}, past the limit of {MAX_VALUES:,} values. Split it."
        )
    return size


def require_depth(depth: int, file: object) -> None:
    if depth > MAX_DEPTH:
        raise KinelexError(f"{file} nests past the limit of {MAX_DEPTH} levels. Flatten it.")


def stored_rate(attributes: Mapping[str, Any], file: object) -> float | None:
    """The control rate among a file's attributes, if it has a usual name."""
    for name, value in attributes.items():
        if name.lower() in RATE_NAMES and value is not None:
            try:
                return float(np.asarray(value).item())
            except (TypeError, ValueError):
                warn(f"{file}: {name} is {str(value)[:40]}, which is not one number. Give the rate with --fps.")
    return None


def one_rate(rates: Iterable[float | None]) -> float | None:
    """The rate that all files agree on."""
    if len(known := sorted({rate for rate in rates if rate is not None})) > 1:
        raise KinelexError(
            f"The files store different rates, {known} Hz, and cannot be pooled. Leave some out with --exclude."
        )
    return known[0] if known else None


def as_seconds(values: Array) -> Array:
    """Dates and durations as seconds. Other values stay as they are."""
    if values.dtype.kind not in "mM":
        return values
    return np.asarray((values - np.zeros((), values.dtype)) / np.timedelta64(1, "s"))


def _is_picture(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    named, is_bytes = _CAMERA.search(name) is not None, dtype == np.uint8
    if len(shape) != 3:  # an image file padded to a row, or a grey picture
        return named and is_bytes and bool(shape) and (len(shape) == 2 or not 0 <= shape[0] <= 64)
    if -1 in shape:
        return named or is_bytes
    has_channels = shape[2] in (3, 4) or shape[0] == 3 or (is_bytes and 1 in (shape[0], shape[2]))
    return has_channels and (named or is_bytes or sorted(shape)[1] >= 16)
