"""HDF5 as ALOHA/ACT (one episode a file) and robomimic, LIBERO and robosuite (one group an episode) write it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kinelex.actions import ActionSpace, Dimension
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, lookup, reading
from kinelex.data.columns import natural
from kinelex.data.pictures import decode_image
from kinelex.data.readers import Source
from kinelex.data.table import ArrayTable, Recording, Table, one_rate, require_depth, require_size, stored_rate


class _Episode(Table):
    """One group. It holds no file open, and learns its layout from the first group of its file."""

    def __init__(
        self, path: Path, group: str, layout: dict[str, tuple[int, ...]], task: str | None, opener: Any
    ) -> None:
        self.file, self.group, self.task, self._open = str(path), group, task, opener
        self.size = max((shape[0] for shape in layout.values() if shape), default=0)
        packed = [name for name, shape in layout.items() if "images/" in name and len(shape) <= 2]
        self.cameras = packed + [name for name, shape in layout.items() if len(shape) == 4 and shape[3] == 3]
        self.columns = {
            name: len(shape) - 1 for name, shape in layout.items() if 1 <= len(shape) <= 2 and name not in packed
        }

    def _array(self, name: str) -> h5py.Dataset:
        file = self._open(self.file)
        array = file[f"{self.group}/{name}"]
        if array.id.fileno != file.id.fileno or (
            array.id.get_offset() is None and (array.is_virtual or array.external)
        ):
            raise KinelexError(
                f"{self.file}: {name!r} is stored in another file. Copy it in (h5repack), or open that file."
            )
        return array

    def read(self, names: Sequence[str]) -> list[Array]:
        arrays = {name: self._array(name) for name in names}
        for name, array in arrays.items():
            require_size(array.shape, self.file, name)
        return [arrays[name][()] for name in names]

    def frames(self, camera: str, rows: Array) -> Iterable[Array]:
        array = self._array(camera)
        if array.ndim == 4:
            return ArrayTable(self.file, {camera: array}).frames(camera, rows)
        # ALOHA compresses its RGB frames with OpenCV, which takes them for BGR.
        return (decode_image(np.asarray(array[row]).tobytes())[..., ::-1] for row in rows)

    def tasks(self, rows: Array) -> Sequence[str | None]:
        return [self.task] * len(rows) if self.task else super().tasks(rows)


def read(source: Source) -> Recording:
    opener = lru_cache(maxsize=1)(lambda path: h5py.File(path, "r", locking=False))
    tables, rates, spaces = [], [], set()
    for path in source.files:
        with reading(path):
            file = opener(str(path))
            data = file.get("data")
            demos = sorted(data, key=natural) if isinstance(data, h5py.Group) else []
            nested = bool(demos) and isinstance(data[demos[0]], h5py.Group)
            if source.split is not None:
                chosen = set(lookup("robomimic mask", source.split, file.get("mask", {})).asstr()[()])
                demos = [demo for demo in demos if demo in chosen]
            settings = _settings(file.attrs) | (_settings(data.attrs) if nested else {})
            groups = [f"data/{demo}" for demo in demos] if nested else ["."]
            layout = dict(_layout(file[groups[0]], "", path))
            task = settings.get("language_instruction") or settings.get("task") or settings.get("env_name")
            tables += [
                _Episode(path, group, layout, task if isinstance(task, str) else None, opener) for group in groups
            ]
            rates.append(stored_rate(settings))
            spaces.add(_robosuite_space(settings))
    return Recording(
        tables, one_rate(rates), space=spaces.pop() if len(spaces) == 1 else None, release=opener.cache_clear
    )


def _layout(group: h5py.Group, prefix: str, path: Path) -> Iterator[tuple[str, tuple[int, ...]]]:
    require_depth(prefix.count("/"), path)
    for name in group:
        if name == "next_obs" or (prefix and not isinstance(group.get(name, getlink=True), h5py.HardLink)):
            continue
        if isinstance(item := group[name], h5py.Group):
            yield from _layout(item, f"{prefix}{name}/", path)
        else:
            yield prefix + name, item.shape or ()


def _settings(attributes: h5py.AttributeManager) -> dict[str, Any]:
    """Attributes, with those that hold robosuite's and LIBERO's JSON spread out."""
    settings = {name: attributes[name] for name in attributes}
    for name in ("env_info", "env_args", "problem_info"):
        settings |= json.loads(settings.get(name, "{}"))
    return settings | dict(settings.get("env_kwargs", {}))


def _robosuite_space(settings: dict[str, Any]) -> ActionSpace | None:
    """The meaning of one arm's operational-space deltas, where the file states that controller."""
    controller = settings.get("controller_configs")
    if not isinstance(controller, dict) or controller.get("type") != "OSC_POSE" or not controller.get("control_delta"):
        return None
    motion = [Dimension(name, mode="delta") for name in ("dx", "dy", "dz", "drx", "dry", "drz")]
    return ActionSpace([*motion, Dimension("gripper", mode="absolute", gripper="continuous", open=-1, closed=1)])
