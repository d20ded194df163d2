"""Tables whose columns slice like arrays: NumPy's, HDF5's or zarr's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data import names
from kinelex.data.groups import by_episode
from kinelex.data.table import Column, Table, as_seconds, require_size

BLOCK_VALUES = 16_000_000


def describe(name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Column:
    """From the shape of a whole array. A lone value is no column, but for a task's text."""
    if shape:
        return Column.of(name, shape[1:], dtype)
    return Column("text") if dtype.kind in "SUOT" else Column("other", (), "it is a single value")


class ArrayTable(Table):
    """`arrays` have `shape` and `dtype`, and give their values when sliced."""

    def __init__(self, file: str, arrays: Mapping[str, Any], *, whole: bool = False) -> None:
        """In place of an array that cannot be used stands a text that says why."""
        self.file, self.whole = file, whole
        problems = {name: problem for name, problem in arrays.items() if isinstance(problem, str)}
        self._arrays = _end_to_end({name: array for name, array in arrays.items() if name not in problems}, file)
        self.columns = {name: describe(name, array.shape, array.dtype) for name, array in self._arrays.items()}
        self.columns |= {name: Column("other", (), problem) for name, problem in problems.items()}
        self.size = max((array.shape[0] for array in self._arrays.values() if array.shape), default=0)

    def array(self, name: str) -> Any:
        return self._arrays[name]

    def length(self, name: str) -> int:
        shape = self.array(name).shape
        return int(shape[0]) if shape else 0

    def read(self, names: Sequence[str]) -> list[Array]:
        arrays = [self.array(name) for name in names]
        for name, array in zip(names, arrays, strict=True):
            require_size(array.shape, self.file, name)
        return [as_seconds(np.asarray(array[()])) for array in arrays]

    def frames(self, camera: str, rows: Array) -> Iterable[Array | bytes]:
        array = self.array(camera)
        step = max(1, BLOCK_VALUES // max(require_size(array.shape[1:], self.file, camera), 50_000))
        for block in np.split(rows, np.flatnonzero(np.diff(rows // step)) + 1):
            for stored in array[block.min() : block.max() + 1][block - block.min()]:
                yield stored if np.ndim(stored) >= 2 else bytes(stored)


def array_tables(file: str, arrays: Mapping[str, Any], notes: list[str]) -> list[ArrayTable]:
    """One table for each episode that the names tell apart, or else one for all."""
    episodes = by_episode(file, arrays, notes)
    return [ArrayTable(file, own, whole=True) for own in episodes.values()] or [ArrayTable(file, arrays)]


class _Stacked:
    """An array (episodes, T, ...) as (rows, ...), with the first `lengths` steps of each episode."""

    def __init__(self, array: Any, lengths: Array) -> None:
        self._array, self._lengths, self._ends = array, lengths, lengths.cumsum()
        self.shape = (int(self._ends[-1]), *array.shape[2:])
        self.dtype = array.dtype

    def __getitem__(self, rows: Any) -> Array:
        start, stop, _ = (rows if isinstance(rows, slice) else slice(None)).indices(self.shape[0])
        first, last = np.searchsorted(self._ends, [start, stop - 1], side="right")
        block = np.asarray(self._array[first : last + 1])
        steps = block[np.arange(block.shape[1]) < self._lengths[first : last + 1, None]]
        offset = self._ends[first] - self._lengths[first]
        return np.asarray(steps[start - offset : stop - offset])


def _end_to_end(arrays: Mapping[str, Any], file: str) -> Mapping[str, Any]:
    """Where the action is (episodes, T, D), every array with those axes is laid out as rows."""
    shapes = [array.shape for name, array in arrays.items() if names.plain(name) in names.ACTION]
    if len(shapes) != 1 or len(shapes[0]) != 3 or 0 in shapes[0]:
        return arrays
    count, steps, _ = shapes[0]
    stacked = {n: a for n, a in arrays.items() if a.shape[:2] in ((count, steps), (count, steps + 1))}
    for name, array in arrays.items():
        if names.plain(name) in names.STATE and len(array.shape) == 2 and array.shape[0] == count:
            raise KinelexError(
                f"{file}: the action has shape {shapes[0]} but {name!r} has {array.shape}, so each row seems to hold a "
                "chunk of actions. Store one action a row, or the states as (episodes, steps, width)."
            )
    lengths = _true_lengths(arrays, count, steps)
    rest = {name: array for name, array in arrays.items() if not names.BOUNDS.fullmatch(names.leaf(name))}
    return (
        rest | {name: _Stacked(array, lengths) for name, array in stacked.items()} | {"episode_ends": lengths.cumsum()}
    )


def _true_lengths(arrays: Mapping[str, Any], count: int, steps: int) -> Array:
    """Episodes that are padded to one length say so with their lengths, or with a mask."""
    for name, array in arrays.items():
        word = names.leaf(name)
        if names.LENGTHS.fullmatch(word) and array.shape == (count,):
            return np.asarray(array[()], np.int64).clip(0, steps)
        if word in ("mask", "masks", "valid", "is_pad", "pad_mask") and array.shape == (count, steps):
            flags = np.asarray(array[()], bool)
            real = flags == flags[:, :1]  # whichever value the first step has
            if (real[:, 1:] <= real[:, :-1]).all():
                return np.asarray(real.sum(1))
    return np.full(count, steps)
