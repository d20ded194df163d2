"""What a reader hands over: tables of named columns, one row a frame, that are read on demand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data.pictures import as_picture

MAX_VALUES = 1 << 29
MAX_DEPTH = 16
TASK_COLUMNS = ("task", "language_instruction", "natural_language_instruction", "instruction", "prompt")


class Table(ABC):
    """One file, or one group in a file."""

    file: str
    columns: Mapping[str, int]
    """The columns that are not pictures, each with its number of axes a frame: 0 for a scalar, 1 for a vector."""
    cameras: Sequence[str] = ()
    size: int
    """About how many rows it has, known without reading them."""
    continues = False
    """It is a later piece of the same file as the table before it."""

    def pieces(self, size: int) -> Sequence["Table"]:
        """The same rows as tables of about `size`, where the format can be read in parts."""
        return [self]

    @abstractmethod
    def read(self, names: Sequence[str]) -> list[Array]:
        """Whole columns, each (rows,) or (rows, width)."""

    def labels(self, names: Sequence[str]) -> list[Array]:
        """Whole columns that may hold text."""
        return self.read(names)

    def times(self, name: str) -> Array:
        """A clock column as numbers; dates and durations as seconds."""
        return as_seconds(self.read([name])[0])

    def read_rows(
        self, action: Sequence[str], episode: Sequence[str], frame: Sequence[str]
    ) -> tuple[list[Array], Array | None, Array | None]:
        """The action columns with the episode ids and frame numbers, in one pass. Either may name no column."""
        values = self.read([*action, *episode[:1], *frame])
        return (
            values[: len(action)],
            values[len(action)].ravel() if episode else None,
            values[-1].ravel() if frame else None,
        )

    def frames(self, camera: str, rows: Array) -> Iterable[Array]:
        """One camera's pictures at `rows`, each (height, width, 3) uint8."""
        raise NotImplementedError

    def tasks(self, rows: Array) -> Sequence[str | None]:
        """The task text at `rows`."""
        for name in self.columns:
            if name.lower().rpartition("/")[2] in TASK_COLUMNS:
                texts = self.labels([name])[0].ravel()[rows]
                return [(text.decode() if isinstance(text, bytes) else str(text or "")) or None for text in texts]
        return [None] * len(rows)


class ArrayTable(Table):
    """Columns that slice like arrays: NumPy's, HDF5's or zarr's."""

    def __init__(self, file: str, arrays: Mapping[str, Any]) -> None:
        self.file, self.arrays = file, arrays
        self.cameras = [name for name, array in arrays.items() if array.ndim == 4 and array.shape[3] == 3]
        self.columns = {name: array.ndim - 1 for name, array in arrays.items() if 1 <= array.ndim <= 2}
        self.size = max((arrays[name].shape[0] for name in self.columns), default=0)

    def read(self, names: Sequence[str]) -> list[Array]:
        for name in names:
            require_size(self.arrays[name].shape, self.file, name)
        return [np.asarray(self.arrays[name][...]) for name in names]

    def frames(self, camera: str, rows: Array) -> Iterable[Array]:
        array = self.arrays[camera]
        step = max(1, 16_000_000 // require_size(array.shape[1:], self.file, camera))
        for block in np.split(rows, range(step, len(rows), step)):
            yield from as_picture(array[block.min() : block.max() + 1][block - block.min()])


@dataclass
class Recording:
    """Everything that a reader found."""

    tables: Sequence[Table]
    fps: float | None = None
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The stored names of a vector column's entries."""
    space: ActionSpace | None = None
    """What the column `actions` means, where the format says."""
    totals: Mapping[str, int] = field(default_factory=dict)
    """The `episodes` and `frames` that the metadata claims."""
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


def stored_rate(attributes: Mapping[str, Any]) -> float | None:
    """The control rate among a file's attributes, if it has a usual name."""
    rates = (value for name, value in attributes.items() if name.lower() in ("fps", "control_freq", "frequency", "hz"))
    return next(map(float, rates), None)


def one_rate(rates: Iterable[float | None]) -> float | None:
    """The rate that all files agree on."""
    if len(known := sorted({rate for rate in rates if rate is not None})) > 1:
        raise KinelexError(
            f"The files store different rates, {known} Hz, and cannot be pooled. Leave some out with --exclude."
        )
    return known[0] if known else None


def as_seconds(clock: Array) -> Array:
    if clock.dtype.kind in "mM":
        return np.asarray((clock - clock[:1]) / np.timedelta64(1, "s"))
    return clock if clock.dtype.kind in "fiu" else np.full(len(clock), np.nan)
