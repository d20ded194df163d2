"""NumPy's .npz and .npy files, and arrays in memory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from kinelex.base.arrays import Array, as_floats
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.data import names
from kinelex.data.arrays import array_tables
from kinelex.data.readers import Source
from kinelex.data.table import RATE_NAMES, Recording, one_rate, require_size, stored_rate

PICKLED = "it holds pickled objects, and loading them can run code; save plain numeric arrays"
_ROLE = re.compile(r"actions?|states?|obs|observations?|qpos|rewards?|dones?|images?|timestamps?", re.I)
_ROLE_AT_END = re.compile(rf"(.+?)[-_. ]({_ROLE.pattern})", re.I)
_NUMBER = re.compile(
    r"(?:(?:episode|ep|demo|traj|trajectory|trial|rollout|run)[-_. ]?)?(?<![a-z])(\d+)|(?<=[a-z])(\d+)$", re.I
)


class _Archives:
    """Keeps the latest .npz file open, and its latest array: an archive gives a whole array or nothing."""

    def __init__(self) -> None:
        self.open = lru_cache(maxsize=1)(ZipFile)
        self.array = lru_cache(maxsize=1)(lambda file, member: np.lib.format.read_array(self.open(file).open(member)))

    def release(self) -> None:
        self.open.cache_clear()
        self.array.cache_clear()


class _Stored:
    """The array of an .npy file, read on demand."""

    def __init__(self, file: Path, stream: IO[bytes]) -> None:
        self._file = file
        first = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        self.shape, _, self.dtype = header(stream)

    def __getitem__(self, index: Any) -> Array:
        with reading(self._file):
            return np.array(np.load(self._file, mmap_mode="r" if all(self.shape) else None)[index])


class _Member(_Stored):
    """One array of an .npz file."""

    def __init__(self, file: Path, name: str, archives: _Archives) -> None:
        super().__init__(file, archives.open(file).open(name))
        self._name, self._archives = name, archives

    def __getitem__(self, index: Any) -> Array:
        require_size(self.shape, self._file, self._name)
        with reading(self._file):
            return np.asarray(self._archives.array(self._file, self._name)[index])


def read(source: Source) -> Recording:
    loose = [file for file in source.files if file.suffix.lower() == ".npy"]
    if len(loose) < len(source.files):
        return _read_archives([file for file in source.files if file.suffix.lower() != ".npy"], loose)
    groups: dict[str, dict[str, Any]] = {}
    for file, (episode, column) in zip(loose, _episodes_and_columns(loose), strict=True):
        with reading(file), file.open("rb") as stream:
            groups.setdefault(episode, {})[column] = _Stored(file, stream)
    return _recording(list(groups.items()))


def _read_archives(files: Sequence[Path], beside: Sequence[Path]) -> Recording:
    archives, parts = _Archives(), []
    for file in files:
        with reading(file):
            members = [name for name in archives.open(file).namelist() if name.endswith(".npy")]
            parts.append((str(file), {name.removesuffix(".npy"): _Member(file, name, archives) for name in members}))
    recording = replace(_recording(parts), release=archives.release)
    if beside:  # statistics and the like
        recording.notes.append(f"Only the .npz files were read, not: {listing((file.name for file in beside), 5)}.")
    return recording


def in_memory(data: Any) -> Recording:
    """An array (N, D) or (episodes, T, D), a dictionary of columns, or a list of either with one item an episode."""
    episodic = isinstance(data, list | tuple) and bool(data) and (isinstance(data[0], Mapping) or np.ndim(data[0]) == 2)
    parts = []
    for i, part in enumerate(data if episodic else [data]):
        columns = _flattened(part) if isinstance(part, Mapping) else {"action": as_floats(part, "Actions")}
        parts.append((f"episode {i}" if episodic else "the arrays", columns))
    return _recording(parts)


def _flattened(columns: Mapping[str, Any], prefix: str = "") -> dict[str, Array]:
    flat: dict[str, Array] = {}
    for name, values in columns.items():
        if isinstance(values, Mapping):
            flat |= _flattened(values, f"{prefix}{name}/")
        else:
            flat[f"{prefix}{name}"] = np.asarray(values)
    return flat


def _episodes_and_columns(files: Sequence[Path]) -> list[tuple[str, str]]:
    """What each .npy file is: one column, as ep3/states.npy, ep3_states.npy or states/3.npy, or an episode."""
    places = [_place(file) for file in files]
    words = {names.plain(column) for _, column in places}
    named = any(
        word in (*names.ACTION, *names.STATE) or names.COMMAND.fullmatch(word) or "state" in word for word in words
    )
    if not named or (len(words) == 1 and not words & set(names.STATE)):
        return [(str(file), "action") for file in files]
    if len(set(places)) < len(places):
        raise KinelexError(
            f"Cannot tell which of the .npy files in {files[0].parent} belong together. Use one folder an episode."
        )
    with_action = {episode for episode, column in places if names.plain(column) in names.ACTION}
    if len(with_action) != 1 or len({file.parent for file in files}) > 1:
        return places
    # In a lone episode, numbers tell columns apart: cam0, cam1.
    return [
        (str(file.parent), column if episode in with_action else file.stem)
        for file, (episode, column) in zip(files, places, strict=True)
    ]


def _place(file: Path) -> tuple[str, str]:
    """The episode and the column that a file's folder and name spell."""
    numbers = "_".join(match[0] for match in _NUMBER.finditer(file.stem))
    if numbers and _ROLE.fullmatch(file.parent.name):
        return str(file.parent.parent / numbers), file.parent.name
    if re.search(r"\d|ep|demo", file.stem) and (match := _ROLE_AT_END.fullmatch(file.stem)):
        return str(file.parent / match[1]), match[2]
    return str(file.parent / numbers), _NUMBER.sub("", file.stem).strip("-_. ")


def _recording(parts: Sequence[tuple[str, Mapping[str, Any]]]) -> Recording:
    tables, rates, notes = [], [], list[str]()
    for file, arrays in parts:
        usable = {
            name: array for name, array in arrays.items() if not (isinstance(array, _Stored) and array.dtype.hasobject)
        }
        rates.append(stored_rate({name: usable[name][()] for name in usable if name.lower() in RATE_NAMES}, file))
        tables += array_tables(file, dict.fromkeys(arrays, PICKLED) | usable, notes)
    return Recording(tables, one_rate(rates), notes=notes)
