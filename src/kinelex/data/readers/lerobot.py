"""LeRobot datasets, v1.x to v3.0. The rows decide what the episodes are; the metadata adds names, tasks and videos."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading, require_positive
from kinelex.base.storage import read_bytes, read_json
from kinelex.data.pictures import decode_video
from kinelex.data.readers import Source
from kinelex.data.readers.parquet import ParquetTable
from kinelex.data.table import Recording

_VERSIONS = re.compile(r"v?(1\.\d|2\.[01]|3\.0)")
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")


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
            features = self.info.get("features", {})
            self.names = {key: _flat_names(feature.get("names")) for key, feature in features.items()}
            self.declared = [key for key, feature in features.items() if feature.get("dtype") == "video"]
        folders = {part for file in source.files if file.suffix == ".mp4" for part in file.parts}
        self.videos = [key for key in self.declared if source.fetch or key in folders]

    @cached_property
    def tasks(self) -> dict[int, str]:
        if (path := self.root / "meta" / "tasks.parquet").exists():
            rows = pq.read_table(path).to_pylist()
        elif (path := path.with_suffix(".jsonl")).exists():
            rows = [json.loads(line) for line in read_bytes(path).splitlines() if line.strip()]
        else:
            rows = []
        return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}

    @cached_property
    def episodes(self) -> dict[int, dict[str, Any]]:
        files = (self.root / "meta" / "episodes").glob("*/*.parquet")
        tables = (
            pq.read_table(f, columns=[n for n in pq.read_schema(f).names if not n.startswith("stats")]) for f in files
        )
        return {row["episode_index"]: row for table in tables for row in table.to_pylist()}

    def video(self, key: str, episode: int) -> tuple[Path, float]:
        """The file that holds an episode's video, and the time at which the episode starts in it."""
        stored = {
            n.rpartition("/")[2]: v for n, v in self.episodes.get(episode, {}).items() if n.startswith(f"videos/{key}/")
        }
        fields = stored | {
            "video_key": key,
            "episode_index": episode,
            "episode_chunk": episode // self.info.get("chunks_size", 1000),
        }
        name = _FIELD.sub(lambda match: str(fields[match[1]]).zfill(int(match[2] or 0)), self.info["video_path"])
        return self.locate(name, key, episode), stored.get("from_timestamp", 0.0)

    def locate(self, name: str, key: str, episode: int) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise KinelexError(f"The video path {name!r} points outside {self.root}. Make it relative to the dataset.")
        path = (self.root if self.source.fetch is None else self.source.fetch([name])) / name
        if path.exists():
            return path
        # Some datasets hold a template that disagrees with their folders.
        for file in self.source.files:
            if file.name == path.name == f"episode_{episode:06d}.mp4" and key in file.parts:
                return file
        raise KinelexError(
            f"The video {path} of episode {episode} is missing. Fetch it, or leave the camera {key!r} out."
        )


class _LeRobotTable(ParquetTable):
    def __init__(self, file: Path, meta: _Meta) -> None:
        super().__init__(file)
        self.meta = meta
        self.linked = [name.removesuffix("/path") for name in self.columns if name.endswith("/path")]  # v1.x
        self.cameras += meta.videos + [
            key for key in self.linked if meta.source.fetch or (meta.root / "videos").exists()
        ]

    def frames(self, camera: str, rows: Array) -> Iterable[Array]:
        if camera not in self.meta.videos + self.linked:
            return super().frames(camera, rows)
        episodes, fps = self.read(["episode_index"])[0].ravel(), self.meta.fps or 30
        episode = int(episodes[rows[0]])
        if camera in self.linked:
            paths, times = self.read([f"{camera}/path", f"{camera}/timestamp"])
            return decode_video(self.meta.locate(paths[rows[0]], camera, episode), times[rows], fps)
        # Videos hold one picture a row at an even rate, whatever the timestamps say.
        counted = "frame_index" in self.columns
        frames = self.read(["frame_index"])[0].ravel()[rows] if counted else rows - (episodes == episode).argmax()
        path, start = self.meta.video(camera, episode)
        return decode_video(path, start + frames / fps, fps)

    def tasks(self, rows: Array) -> Sequence[str | None]:
        if "task_index" not in self.columns:
            return super().tasks(rows)
        return [self.meta.tasks.get(index) for index in self.read(["task_index"])[0].ravel()[rows].tolist()]


def read(source: Source) -> Recording:
    meta = _Meta(source)
    files = {f.as_posix().removeprefix(f"{source.root.as_posix()}/"): f for f in source.files if f.suffix == ".parquet"}
    files = {name: file for name, file in files.items() if not name.startswith(("meta/", "meta_data/"))}
    template = re.compile(r"\d+".join(map(re.escape, _FIELD.split(meta.info.get("data_path") or "")[::3])))
    rows = [name for name in files if template.fullmatch(name)] or [name for name in files if name.startswith("data/")]
    notes = []
    if stray := sorted(set(files) - set(rows)):
        notes.append(f"Not read, since their names do not fit the dataset's data_path: {listing(stray, 5)}.")
    if absent := [key for key in meta.declared if key not in meta.videos]:
        notes.append(f"Videos are declared but absent: {listing(absent)}.")
    totals = {what: meta.info[f"total_{what}"] for what in ("episodes", "frames") if f"total_{what}" in meta.info}
    tables = [_LeRobotTable(files[name], meta) for name in rows]
    return Recording(tables, meta.fps, meta.names, totals=totals, absent_cameras=absent, notes=notes)


def _flat_names(names: Any) -> list[str]:
    """LeRobot writes names as a list, a list of lists, or a dictionary of lists or of positions."""
    if isinstance(names, Mapping):
        names = (
            sorted(names, key=names.__getitem__) if all(isinstance(v, int) for v in names.values()) else names.values()
        )
    return [str(name) for item in names or () for name in (item if isinstance(item, list) else [item])]
