"""HDF5: one episode a file (ALOHA, RoboTwin), one a group (robomimic, ManiSkill, Minari), or all end to end (D4RL)."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, lookup, reading
from kinelex.base.storage import read_json
from kinelex.data import names
from kinelex.data.arrays import ArrayTable
from kinelex.data.groups import by_episode, unused_beside_episodes
from kinelex.data.names import natural
from kinelex.data.readers import Source
from kinelex.data.readers.robosuite import CHECKED_EPISODES, controller_space
from kinelex.data.table import RATE_NAMES, Recording, one_rate, require_depth, stored_rate

Opener = Callable[[str], h5py.File]
_TASK_SETTINGS = ("lang", "language_instruction", "instruction", "task", "prompt", "env_name", "env_id")
_JSON_SETTINGS = ("env_info", "env_args", "problem_info", "ep_meta")
_SETTINGS = {*_TASK_SETTINGS, *_JSON_SETTINGS, *RATE_NAMES, "total", "compress", "macros_image_convention"}


class _Dataset:
    """One array, opened when it is read, so that no file stays open."""

    def __init__(self, opener: Opener, file: str, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._place = opener, file, name
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, index: Any) -> Any:
        return _open(*self._place)[index]


class _Table(ArrayTable):
    """A whole file, or one group of it."""

    def __init__(
        self, path: Path, group: str, arrays: Mapping[str, Any], settings: dict[str, Any], opener: Opener
    ) -> None:
        super().__init__(str(path), arrays)
        self._group, self._settings, self._opener = group, settings, opener

    def tasks(self, column: str | None) -> Array | str | None:
        if column is not None:
            return super().tasks(column)
        own = _settings(self._opener(self.file)[self._group].attrs)
        sidecar = Path(self.file).parent.with_name("instructions") / Path(self.file).with_suffix(".json").name
        if sidecar.exists():  # RoboTwin's wordings of one task
            own["lang"] = next(iter(read_json(sidecar).get("seen", ())), None)
        texts = (settings.get(name) for settings in (own, self._settings) for name in _TASK_SETTINGS)
        return next((text for text in texts if isinstance(text, str) and text), None)

    def frames(self, camera: str, rows: Array) -> Iterable[Array | bytes]:
        upside_down = _is_upside_down(self._settings)
        for stored in super().frames(camera, rows):
            yield stored[::-1, ::-1] if upside_down and isinstance(stored, np.ndarray) else stored


class _Episode(_Table):
    """One of many like groups. It takes its columns from the first, and looks at an array only to read it."""

    whole = True

    def __init__(self, first: _Table, group: str) -> None:
        vars(self).update(vars(first), _group=group, whole=True)
        self._kept: dict[str, Array] = {}

    def array(self, name: str) -> Any:
        return self._kept[name] if name in self._kept else _open(self._opener, self.file, f"{self._group}/{name}")

    def keep(self, name: str) -> None:
        """Read an array that will be asked for twice."""
        (self._kept[name],) = self.read([name])


def read(source: Source) -> Recording:
    # A driver of its own and no lock, so that a file may also be open elsewhere, such as in the user's notebook.
    opener = lru_cache(maxsize=1)(lambda path: h5py.File(path, "r", driver="stdio", locking=False))
    files = []
    for path in source.files:
        with reading(path):
            if (file := _read_file(path, source.split, opener)).tables:
                files.append(file)
    spaces = {file.space for file in files}
    claimed = [file.totals["frames"] for file in files if file.totals]
    return Recording(
        [table for file in files for table in file.tables],
        one_rate(file.fps for file in files),
        space=spaces.pop() if len(spaces) == 1 else None,
        totals={"frames": sum(claimed)} if len(claimed) == len(files) else {},
        notes=list(dict.fromkeys(note for file in files for note in file.notes)),
        release=opener.cache_clear,
    )


def _read_file(path: Path, split: str | None, opener: Opener) -> Recording:
    file = opener(str(path))
    notes: list[str] = []
    members = list(file)
    parent, groups = _episode_groups(file, members)
    holder = file[parent]
    settings = _sidecar(path) | _settings(file.attrs) | _settings(holder.attrs)
    if groups and (others := sorted(set(holder) - {*groups, "mask"})):
        notes.append(unused_beside_episodes(path.name, others))
    if _is_upside_down(settings):
        notes.append("LIBERO stores its pictures upside down. They are turned by 180°, as openpi's client sends them.")
    if split is not None:
        chosen = set(lookup("robomimic mask", split, file.get("mask", {})).asstr()[()])
        if not (groups := [group for group in groups if group in chosen]):
            return Recording([])
    tables = _episodes(path, parent, groups, settings, opener) if groups else _ungrouped(path, settings, opener, notes)
    rate_arrays = {name: file[name][()] for name in members if name.lower() in RATE_NAMES}
    total = settings.get("total") if split is None and groups else None
    return Recording(
        tables,
        stored_rate(settings | rate_arrays, path),
        space=controller_space(settings, tables, notes),
        totals={"frames": int(total)} if isinstance(total, int | np.integer) else {},
        notes=notes,
    )


def _episode_groups(file: h5py.File, top: list[str]) -> tuple[str, list[str]]:
    """The group that holds one group an episode, and their names. None means that the file is one table."""
    for parent in "/", *(name for name in top if names.plain(name) in ("data", "episodes", "demos", "trajectories")):
        holder = file if parent == "/" else file[parent]
        if not isinstance(holder, h5py.Group):
            continue
        members = sorted(top if parent == "/" else holder, key=natural)
        groups = [name for name in members if names.EPISODE_GROUP.fullmatch(names.plain(name))]
        if parent != "/":  # here, any group with an action is an episode
            others = [name for name in members if name not in set(groups) and isinstance(holder[name], h5py.Group)]
            groups += [name for name in others if any(names.plain(inner) in names.ACTION for inner in holder[name])]
        if groups and isinstance(holder[groups[0]], h5py.Group):
            return parent, groups
    return "/", []


def _episodes(path: Path, parent: str, groups: list[str], settings: dict[str, Any], opener: Opener) -> list[_Table]:
    """A group with other members than the one before it is looked at anew."""
    holder, episodes = opener(str(path))[parent], list[_Table]()
    first, members = None, -1
    for name in groups:
        group = f"{parent.rstrip('/')}/{name}"
        count = h5py.h5g.open(holder.id, name.encode()).get_num_objs()
        if first is None or count != members:
            first, members = _Table(path, group, _arrays(path, group, settings, opener), settings, opener), count
        episodes.append(episode := _Episode(first, group))
        if len(episodes) <= CHECKED_EPISODES and "controller_configs" in settings and "actions" in episode.columns:
            episode.keep("actions")
    return episodes


def _ungrouped(path: Path, settings: dict[str, Any], opener: Opener, notes: list[str]) -> list[_Table]:
    """The file as one table, unless its arrays' names tell episodes apart."""
    arrays = _arrays(path, ".", settings, opener)
    tables = [_Table(path, ".", own, settings, opener) for own in by_episode(path.name, arrays, notes).values()]
    for table in tables:
        table.whole = True
    return tables or [_Table(path, ".", arrays, settings, opener)]


def _arrays(path: Path, group: str, settings: dict[str, Any], opener: Opener) -> dict[str, Any]:
    arrays: dict[str, Any] = dict(_walk(opener(str(path))[group], "", path))
    for name, item in arrays.items():
        if not isinstance(item, str):
            arrays[name] = _Dataset(opener, str(path), f"{group}/{name}", item.shape or (), item.dtype)
    if settings.get("compress") and "compress_len" not in arrays:  # ALOHA's other mark of OpenCV's JPEGs
        arrays["compress_len"] = "it is an attribute"
    return arrays


def _walk(group: h5py.Group, prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    require_depth(prefix.count("/"), path)
    for name in group:
        if name == "next_obs":
            yield prefix + name, "it repeats the observations"
        elif group.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_EXTERNAL:
            yield prefix + name, "it is stored in another file; copy it in with h5repack"
        elif name.encode() not in group.id:
            yield prefix + name, "it leads to no array"
        elif isinstance(item := h5py.h5o.open(group.id, name.encode()), h5py.h5g.GroupID):
            yield from _walk(h5py.Group(item), f"{prefix}{name}/", path)
        else:
            yield prefix + name, item if isinstance(item, h5py.h5d.DatasetID) else "it is no array"


def _open(opener: Opener, path: str, name: str) -> h5py.Dataset:
    file = opener(path)
    try:
        array = h5py.Dataset(h5py.h5d.open(file.id, name.encode()), readonly=True)
    except KeyError as error:
        if name in file:
            raise OSError(str(error)) from error
        raise KinelexError(
            f"{path} has no {name!r}, which the episodes before it have. Complete it, or remove it."
        ) from error
    if array.id.fileno != file.id.fileno or (array.id.get_offset() is None and (array.is_virtual or array.external)):
        raise KinelexError(f"{path}: {name!r} is stored in another file. Copy it in (h5repack), or open that file.")
    return array


def _settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that matter, with those that hold robosuite's, RoboCasa's and LIBERO's JSON spread out."""
    settings: dict[str, Any] = {
        name: value.decode(errors="replace") if isinstance(value := attributes[name], bytes) else value
        for name in attributes
        if name.lower() in _SETTINGS
    }
    for name in _JSON_SETTINGS:
        with suppress(KeyError, TypeError, ValueError):  # absent, or some other text
            settings |= settings[name] if isinstance(settings[name], dict) else json.loads(settings[name])
    options = settings.get("env_kwargs")
    return settings | options if isinstance(options, dict) else settings


def _sidecar(path: Path) -> dict[str, Any]:
    """ManiSkill keeps its settings in a JSON file of the same name."""
    document = read_json(sidecar) if (sidecar := path.with_suffix(".json")).exists() else None
    if not isinstance(document, dict) or "env_info" not in document:
        return {}
    settings = _settings(document)
    simulation = settings.get("sim_config") or settings.get("sim_cfg") or {}
    steps = [episode.get("elapsed_steps") for episode in document.get("episodes", ())]
    return settings | dict(simulation) | ({"total": sum(steps)} if steps and None not in steps else {})


def _is_upside_down(settings: Mapping[str, Any]) -> bool:
    return settings.get("macros_image_convention") == "opengl"
