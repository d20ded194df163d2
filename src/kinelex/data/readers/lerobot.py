"""LeRobot datasets, v1.x to v3.0. The rows decide what the episodes are; the metadata adds names, tasks and videos."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading, require_positive
from kinelex.base.storage import read_bytes, read_json
from kinelex.data.pictures import CONTAINERS, decode_video
from kinelex.data.readers import Source
from kinelex.data.readers.parquet import ParquetTable
from kinelex.data.table import Column, Recording

_VERSIONS = re.compile(r"v?(1\.\d|2\.[01]|3\.0)")
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")


class _Clip(NamedTuple):
    """An episode's part of a video file, in seconds."""

    path: Path
    start: float
    stop: float


class _Meta:
    """What `meta/` says."""

    def __init__(self, source: Source) -> None:
        self.source, self.root = source, source.root
        path = self.root / "meta" / "info.json"
        self.info = read_json(path)
        with reading(path):
            if not _VERSIONS.fullmatch(version := str(self.info.get("codebase_version"))):
                raise KinelexError(
                    f"{path} has the unknown LeRobot version {version!r}. Kinelex reads v1.x, v2.0, v2.1 and v3.0."
                )
            self.fps = (
                None if self.info.get("fps") is None else require_positive(self.info["fps"], f"The fps in {path}")
            )
            self.features: dict[str, Any] = self.info.get("features", {})
            self.names = {key: _flat_names(feature.get("names")) for key, feature in self.features.items()}
            declared = [key for key, feature in self.features.items() if feature.get("dtype") == "video"]
        self.files = {file.as_posix(): file for file in source.files if file.suffix in CONTAINERS}
        folders = {part for file in self.files.values() for part in file.parts}
        self.videos = {key: Column("depth" if _is_depth(key, self.features[key]) else "video") for key in declared}
        self.absent = [key for key in declared if key not in folders and self.videos[key].kind == "video"]
        self.modality = read_json(modality) if (modality := path.with_name("modality.json")).exists() else {}
        self._described: dict[int, tuple[object, dict[str, Column]]] = {}

    def columns(self, stored: Mapping[str, Column]) -> dict[str, Column]:
        """A file's columns, with the videos, and with what the declared shapes say of its lists."""
        if id(stored) not in self._described:
            columns = {name: self._refined(name, column) for name, column in stored.items()}
            linked = [name.removesuffix("/path") for name in stored if name.endswith("/path")]  # v1.x
            columns |= {key: Column("video") for key in linked if self.files}
            columns |= {key: column for key, column in self.videos.items() if key not in self.absent}
            self._described[id(stored)] = stored, columns
        return self._described[id(stored)][1]

    def _refined(self, name: str, column: Column) -> Column:
        feature = self.features.get(name, {})
        shape = tuple(feature.get("shape") or ())
        if column.kind == "picture" and _is_depth(name, feature):
            return Column("depth")
        if column.kind == "number" and column.shape == (-1,) and len(shape) == 3:
            return Column.of(name, shape, np.dtype(np.uint8 if feature.get("dtype") == "uint8" else np.float32))
        return column

    def defaults(self, columns: Mapping[str, Column]) -> dict[str, list[str]]:
        """The columns that GR00T's `modality.json` names, and LeRobot's own for episodes and tasks."""
        annotations = self.modality.get("annotation", {})
        texts = [part.get("original_key") or f"annotation.{name}" for name, part in annotations.items()]
        texts = [name for name in texts if re.search("task|instruction|language", name)]
        task = [name for name in ["task_index", *texts] if name in columns]
        roles = {"episode": ["episode_index"], "task": task[:1] if self.tasks_file else []}
        for role, usual in ("action", "action"), ("state", "observation.state"):
            parts = self.modality.get(role, {})
            keys = [part.get("original_key") or usual for part in parts.values()]
            for (name, part), key in zip(parts.items(), keys, strict=True):
                self._check_part(f"{role}.{name}", key, part.get("end", 1), columns)
            if keys and set(keys) != {usual}:
                roles[role] = list(dict.fromkeys(keys))
        return roles

    def _check_part(self, part: str, key: str, end: int, columns: Mapping[str, Column]) -> None:
        width = (self.features.get(key, {}).get("shape") or [end])[0]
        if key not in columns or end > width:
            found = f"it has only {width} numbers" if key in columns else f"the rows have only {listing(columns, 30)}"
            raise KinelexError(f"meta/modality.json takes {part} from {key!r}, up to {end}, but {found}. Correct it.")

    @cached_property
    def tasks_file(self) -> Path | None:
        return next(
            (path for name in ("tasks.parquet", "tasks.jsonl") if (path := self.root / "meta" / name).exists()), None
        )

    def listed(self, file: str) -> bool:
        """Whether the list of episodes names the data file `file`."""
        numbers = [int(number) for number in re.findall(r"\d+", file)]
        if self.episodes:
            places = {(row.get("data/chunk_index"), row.get("data/file_index")) for row in self.episodes.values()}
            return tuple(numbers[-2:]) in places
        return bool(numbers) and numbers[-1] in self._numbered

    @cached_property
    def _numbered(self) -> set[int]:
        path = self.root / "meta" / "episodes.jsonl"
        return (
            {row["episode_index"] for row in _lines(path)}
            if path.exists()
            else set(range(self.info.get("total_episodes", 0)))
        )

    @cached_property
    def tasks(self) -> dict[int, str]:
        path = self.tasks_file or Path()
        rows = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else _lines(path)
        return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}

    @cached_property
    def episodes(self) -> dict[int, dict[str, Any]]:
        files = (self.root / "meta" / "episodes").glob("*/*.parquet")
        tables = (
            pq.read_table(f, columns=[n for n in pq.read_schema(f).names if not n.startswith("stats")]) for f in files
        )
        return {row["episode_index"]: row for table in tables for row in table.to_pylist()}

    def video(self, key: str, episode: int) -> _Clip:
        """Where the metadata puts an episode's video."""
        prefix = f"videos/{key}/"
        stored = {n.removeprefix(prefix): v for n, v in self.episodes.get(episode, {}).items() if n.startswith(prefix)}
        fields = stored | {
            "video_key": key,
            "episode_index": episode,
            "episode_chunk": episode // self.info.get("chunks_size", 1000),
        }
        template = self.info.get("video_path") or "videos/{video_key}/episode_{episode_index:06d}.mp4"
        shared = "episode_index" not in template
        if shared and any(stored.get(field) is None for field in ("file_index", "from_timestamp")):
            raise KinelexError(
                f"meta/episodes of {self.root} does not say where {key!r} is for episode {episode}. Restore it."
            )
        name = _FIELD.sub(lambda match: str(fields[match[1]]).zfill(int(match[2] or 0)), template)
        return _Clip(self.locate(name, key), stored.get("from_timestamp", 0.0), stored.get("to_timestamp") or np.inf)

    def locate(self, name: str, key: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise KinelexError(f"The video path {name!r} points outside {self.root}. Make it relative to the dataset.")
        path = self.root / name
        if path.as_posix() in self.files or not path.name.startswith("episode_"):
            return path
        # Some datasets hold a template that disagrees with their folders.
        return next((file for file in self._by_name.get(path.name, ()) if key in file.parts), path)

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files: dict[str, list[Path]] = {}
        for file in self.files.values():
            files.setdefault(file.name, []).append(file)
        return files

    def fetched(self, path: Path, key: str, episode: int) -> Path:
        if path.as_posix() not in self.files:
            raise KinelexError(
                f"The video {path} of episode {episode} is missing. Fetch it, or leave the camera {key!r} out."
            )
        return path if self.source.repository is None else self.source.repository.fetch(path)


class _LeRobotTable(ParquetTable):
    def __init__(self, file: Path, meta: _Meta) -> None:
        super().__init__(file)
        self.meta, self.names, self.columns = meta, meta.names, meta.columns(self.columns)

    @cached_property
    def _episodes(self) -> Array:
        return self.read(["episode_index"])[0].ravel()

    def frames(self, camera: str, rows: Array) -> Iterable[Array | bytes]:
        if self.columns[camera].kind != "video":
            yield from super().frames(camera, rows)
            return
        fps = self.meta.fps or 30
        for run in np.split(rows, np.flatnonzero(np.diff(self._episodes[rows])) + 1):
            episode = int(self._episodes[run[0]])
            path, times = (
                self._linked(camera, run) if f"{camera}/path" in self.columns else self._timed(camera, run, fps)
            )
            yield from decode_video(self.meta.fetched(path, camera, episode), times, fps)

    def _linked(self, camera: str, rows: Array) -> tuple[Path, Array]:
        paths, times = self.read([f"{camera}/path", f"{camera}/timestamp"])
        return self.meta.locate(paths[rows[0]], camera), times[rows]

    def _timed(self, camera: str, rows: Array, fps: float) -> tuple[Path, Array]:
        """Videos hold one picture a row at an even rate, whatever the timestamps say."""
        episode = int(self._episodes[rows[0]])
        counted = "frame_index" in self.columns
        frames = self.read(["frame_index"])[0].ravel()[rows] if counted else rows - (self._episodes == episode).argmax()
        clip = self.meta.video(camera, episode)
        times = clip.start + frames / fps
        if times.max() > clip.stop - 0.5 / fps:
            raise KinelexError(
                f"Episode {episode} has a frame {frames.max()}, but its video of {camera!r} runs only from "
                f"{clip.start:.3f} to {clip.stop:.3f} s of {clip.path}. Trim the rows, or correct its bounds."
            )
        return clip.path, times

    def missing_videos(self, camera: str, rows: Array) -> list[str]:
        if f"{camera}/path" in self.columns:
            paths = [self.meta.locate(name, camera) for name in set(self.read([f"{camera}/path"])[0][rows])]
        else:
            try:
                paths = [self.meta.video(camera, episode).path for episode in np.unique(self._episodes[rows]).tolist()]
            except KinelexError:
                return ["meta/episodes"]
        return [path.relative_to(self.meta.root).as_posix() for path in paths if path.as_posix() not in self.meta.files]

    def tasks(self, column: str | None) -> Array | str | None:
        if column is None or self.columns[column].kind == "text" or self.meta.tasks_file is None:
            return super().tasks(column)
        indices, places = np.unique(self.read([column])[0].ravel(), return_inverse=True)
        return np.array([self.meta.tasks.get(index) for index in indices.tolist()], object)[places]


def read(source: Source) -> Recording:
    meta = _Meta(source)
    files = {f.as_posix().removeprefix(f"{source.root.as_posix()}/"): f for f in source.files if f.suffix == ".parquet"}
    files = {name: file for name, file in files.items() if not name.startswith(("meta/", "meta_data/"))}
    template = re.compile(r"\d+".join(map(re.escape, _FIELD.split(meta.info.get("data_path") or "")[::3])))
    rows = [name for name in files if template.fullmatch(name)] or [name for name in files if name.startswith("data/")]
    tables = _own({name: _LeRobotTable(files[name], meta) for name in rows}, meta)
    notes = []
    if stray := sorted(set(files) - set(tables)):
        notes.append(f"Not read, since the dataset's metadata does not list them: {listing(stray, 5)}.")
    if meta.absent:
        notes.append(f"Videos are declared but absent: {listing(meta.absent)}.")
    totals = {what: meta.info[f"total_{what}"] for what in ("episodes", "frames") if f"total_{what}" in meta.info}
    defaults = meta.defaults(next(iter(tables.values())).columns) if tables else {}
    return Recording(
        list(tables.values()),
        meta.fps,
        defaults,
        totals=totals,
        even_clock=True,
        absent_cameras=meta.absent,
        notes=notes,
    )


def _own(tables: dict[str, _LeRobotTable], meta: _Meta) -> dict[str, _LeRobotTable]:
    """Without foreign files: those of other columns, and unlisted ones if the rest make the claimed total."""
    declared = {key for key in meta.features if key.startswith("action")} or {"episode_index"}
    tables = {name: table for name, table in tables.items() if declared & set(table.columns)} or tables
    claimed = meta.info.get("total_frames")
    if claimed is None or sum(table.size for table in tables.values()) <= claimed:
        return tables
    listed = {name: table for name, table in tables.items() if meta.listed(name)}
    return listed if sum(table.size for table in listed.values()) == claimed else tables


def _is_depth(key: str, feature: Mapping[str, Any]) -> bool:
    details = (feature.get("info") or {}) | (feature.get("video_info") or {})
    return "depth" in key.lower() or bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in read_bytes(path).splitlines() if line.strip()]


def _flat_names(names: Any) -> list[str]:
    """LeRobot writes names as a list, a list of lists, or a dictionary of lists or of positions."""
    if isinstance(names, Mapping):
        names = (
            sorted(names, key=names.__getitem__) if all(isinstance(v, int) for v in names.values()) else names.values()
        )
    return [str(name) for item in names or () for name in (item if isinstance(item, list) else [item])]
