"""NumPy's .npz and .npy files, and arrays in memory."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kinelex.base.arrays import Array, as_floats
from kinelex.base.errors import KinelexError, reading
from kinelex.data.readers import Source
from kinelex.data.table import ArrayTable, Recording, one_rate, require_size, stored_rate


class _Member:
    """One array of an .npz file, read on demand."""

    def __init__(self, file: Path, name: str, shape: tuple[int, ...]) -> None:
        self.file, self.name, self.shape, self.ndim = file, name, shape, len(shape)

    def __getitem__(self, index: Any) -> Array:
        require_size(self.shape, self.file, self.name)
        with np.load(self.file, allow_pickle=False) as archive:
            return np.asarray(archive[self.name][index])


def read(source: Source) -> Recording:
    loose = {file.stem.lower(): file for file in source.files if file.suffix.lower() == ".npy"}
    if len(loose) == len(source.files) and {"action", "actions"} & set(loose):  # one file a column
        return _recording([(str(source.root), {name: _open(file)["action"] for name, file in loose.items()})])
    return _recording([(str(file), _open(file)) for file in source.files])


def in_memory(data: Any) -> Recording:
    """An array (N, D) or (episodes, T, D), a dictionary of columns, or a list of either with one item an episode."""
    episodic = isinstance(data, list | tuple) and bool(data) and (isinstance(data[0], Mapping) or np.ndim(data[0]) == 2)
    parts = []
    for i, part in enumerate(data if episodic else [data]):
        columns = part if isinstance(part, Mapping) else {"action": as_floats(part, "Actions")}
        parts.append((f"episode {i}" if episodic else "the arrays", {k: np.asarray(v) for k, v in columns.items()}))
    return _recording(parts)


def _open(file: Path) -> dict[str, Any]:
    with reading(file):
        if file.suffix.lower() == ".npy":
            with file.open("rb") as stream:
                _shape(stream, file)
            return {"action": np.load(file, mmap_mode="r", allow_pickle=False)}
        with zipfile.ZipFile(file) as archive:
            shapes = {name.removesuffix(".npy"): _shape(archive.open(name), file) for name in archive.namelist()}
        return {name: _Member(file, name, shape) for name, shape in shapes.items()}


def _shape(stream: Any, file: Path) -> tuple[int, ...]:
    first = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise KinelexError(f"{file} holds pickled objects, and loading them can run code. Save plain numeric arrays.")
    return shape


def _recording(parts: list[tuple[str, dict[str, Any]]]) -> Recording:
    tables, rates = [], []
    for file, arrays in parts:
        rates.append(
            stored_rate({name: array[...].item() for name, array in arrays.items() if array.shape in ((), (1,))})
        )
        stacked = [a.shape[:2] for name, a in arrays.items() if name.lower() in ("action", "actions") and a.ndim == 3]
        if stacked:  # (episodes, T, D)
            count, length = stacked[0]
            arrays = {
                n: a[...].reshape(count * length, *a.shape[2:]) for n, a in arrays.items() if a.shape[:2] == stacked[0]
            }
            arrays["episode_ends"] = np.arange(1, count + 1) * length
        tables.append(ArrayTable(file, arrays))
    return Recording(tables, one_rate(rates))
