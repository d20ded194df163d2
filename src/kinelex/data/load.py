"""`load_dataset`: recognise the format, and hand its reader's tables to the assembler."""

import os
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

from kinelex.actions import ActionSpace, load_space
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.base.remote import Folder, is_uri
from kinelex.base.storage import PathLike
from kinelex.data.columns import Choices
from kinelex.data.dataset import Dataset
from kinelex.data.hub import Repository
from kinelex.data.names import natural
from kinelex.data.readers import Source, arrays
from kinelex.data.stream import Stream
from kinelex.data.table import MAX_DEPTH, Recording

MAX_FILES = 1_000_000
SPACE_FILES = {f"action_space.{suffix}" for suffix in ("csv", "tsv", "json", "toml")}
_ZARR_MARKS = (".zgroup", "zarr.json")
_PICKLES = {".pkl", ".pickle", ".pt", ".pth", ".joblib"}
_READERS = {  # in the order of preference, for a folder that holds several kinds
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "hdf5": (".hdf5", ".h5", ".hdf"),
    "rlds": (".tfrecord",),
    "ros": (".mcap", ".db3", ".bag"),
    "zarr": (".zarr", ".zip"),
    "arrays": (".npz", ".npy"),
    "csv": (".csv", ".tsv"),
}


def load_dataset(
    path: PathLike | Mapping[str, Any] | Any,
    fps: float | None = None,
    *,
    space: ActionSpace | PathLike | None = None,
    action: str | Sequence[str] | None = None,
    state: str | Sequence[str] | None = None,
    episode_column: str | None = None,
    episodes: Sequence[int] | None = None,
    split: str | None = None,
    exclude: str | Sequence[str] = (),
    encoding: str | None = None,
    swap_colours: bool = False,
) -> Dataset:
    """Open demonstrations, without changing them and without decoding video.

    Args:
        path: A file, a folder, a Hub name ("owner/name"), Parquet files at a URI (s3://...),
            or arrays: (N, D), a list of episodes, or a dictionary.
        fps: The control rate in Hz, where the data does not store it.
        space: What the actions mean, or a file that declares it. By default, an `action_space.*` in or beside the data.
        action: The action column, or several, or a pattern, where the name is not a usual one.
        state: The same for the state; "" reads none.
        episode_column: The column that numbers, flags or bounds the episodes; "" if none does.
        episodes: Keep only these, by position.
        split: The RLDS split or robomimic mask to read.
        exclude: Leave out files whose path below `path` matches one of these patterns.
        encoding: That of text files, such as "cp1252", where it is not Unicode.
        swap_colours: Swap red and blue, for pictures that come back with them the wrong way round.
    """
    options = {"space": space, "action": action, "state": state, "episode_column": episode_column, "episodes": episodes}
    return open_dataset(
        path, fps=fps, split=split, exclude=exclude, encoding=encoding, swap_colours=swap_colours, **options
    ).load()


def open_dataset(
    path: Any,
    *,
    space: Any = None,
    split: str | None = None,
    exclude: str | Sequence[str] = (),
    encoding: str | None = None,
    **choices: Any,
) -> Stream:
    """`load_dataset`'s arguments, but nothing is read until it is used; `shards()` and `sample()` hold only a part."""
    exclude = [exclude] if isinstance(exclude, str) else exclude
    if is_uri(path):
        from kinelex.data.readers.parquet import read_remote

        folder = Folder(path)
        name, recording = folder.shown, read_remote(folder, exclude)
    elif isinstance(path, str | os.PathLike):
        repository = Repository.named(path) if isinstance(path, str) else None
        root = Path(path).expanduser() if repository is None else repository.root
        name = root.resolve().name if repository is None else str(path)
        files = _files(root, exclude) + ([] if repository is None else repository.videos())
        declared = _space_files(root, files)
        if space is None and len(declared) > 1:
            raise KinelexError(f"Several files declare the action space: {listing(declared)}. Choose with --space.")
        space = declared[0] if space is None and declared else space
        skipped = [*declared, *([Path(space)] if isinstance(space, str | os.PathLike) else [])]
        files = [
            file for file in files if not any(file.name == other.name and file.samefile(other) for other in skipped)
        ]
        recording = _read(Source(root, files, split, encoding, repository))
    else:
        name, recording = "arrays in memory", arrays.in_memory(path)
    if isinstance(space, str | os.PathLike):
        space = load_space(space, encoding)
    return Stream(recording, name, Choices(space=space, **choices))


def _files(root: Path, exclude: Sequence[str]) -> list[Path]:
    """The files and zarr stores at or below `root`, in natural order, without hidden ones."""
    if not root.exists():
        raise KinelexError(f"{root} does not exist. Give a dataset's file or folder, or a Hub name as hf://owner/name.")
    if root.is_file() or any((root / mark).exists() for mark in _ZARR_MARKS):
        return [root]
    found: list[str] = []
    visited = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if len(found) > MAX_FILES or folder.count(os.sep) - str(root).count(os.sep) > MAX_DEPTH:
            raise KinelexError(
                f"{root} is past the limit of {MAX_FILES:,} files or {MAX_DEPTH} levels. Name a subfolder."
            )
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        status = Path(folder).stat()
        if (place := (status.st_dev, status.st_ino)) in visited:  # a link back
            folders.clear()
        elif any(mark in names for mark in _ZARR_MARKS):
            folders.clear()
            found.append(folder)
        else:
            found += [f"{folder}/{name}" for name in names if not name.startswith((".", "~$"))]
        visited.add(place)
    for pattern in exclude:
        kept = [file for file in found if not fnmatchcase(file.removeprefix(str(root)), f"*{pattern}*")]
        if len(kept) == len(found):
            raise KinelexError(f"--exclude {pattern!r} matches no file below {root}. Check its spelling.")
        found = kept
    return [Path(file) for file in sorted(found, key=natural)]


def _space_files(root: Path, files: Sequence[Path]) -> list[Path]:
    """The files that declare the action space: in the folder; or in or beside a store or file that is named itself."""
    nearby = list(files)
    if files == [root] and root.is_dir():
        nearby += root.iterdir()
    if files == [root] and not any(file.name.lower() in SPACE_FILES for file in nearby):
        nearby += root.absolute().parent.iterdir()
    else:
        nearby += [
            inner
            for store in files
            if store != root and _suffix(store) == ".zarr" and store.is_dir()
            for inner in store.iterdir()
        ]
    return sorted(file for file in nearby if file.name.lower() in SPACE_FILES and file != root)


def _suffix(file: Path) -> str:
    return ".tfrecord" if ".tfrecord" in file.name else file.suffix.lower() or (".zarr" if file.is_dir() else "")


def _read(source: Source) -> Recording:
    root = source.root
    if (root / "meta" / "info.json").exists():
        return _reader("lerobot")(source)
    if inner := [file.parents[1] for file in source.files if file.name == "info.json" and file.parent.name == "meta"]:
        return _read_inner(source, inner)
    by_suffix: dict[str, list[Path]] = {}
    for file in source.files:
        by_suffix.setdefault(".zarr" if file == root and root.is_dir() else _suffix(file), []).append(file)
    if root.is_file() or not any(suffix in by_suffix for suffixes in _READERS.values() for suffix in suffixes):
        texts = [file for file in source.files if _suffix(file) in (".txt", ".log", ".dat")]
        by_suffix[".csv"] = by_suffix.get(".csv", []) + [
            f for f in texts if f == root or "readme" not in f.name.lower()
        ]
    by_suffix[".zip"] = [
        file for file in by_suffix.get(".zip", []) if file == root or file.name.lower().endswith(".zarr.zip")
    ]
    kinds = {kind: [f for s in suffixes for f in by_suffix.get(s, [])] for kind, suffixes in _READERS.items()}
    for kind, files in kinds.items():
        if files:
            if source.split is not None and kind not in ("rlds", "hdf5"):
                raise KinelexError(
                    f"--split {source.split!r} applies to RLDS and robomimic data. Open the split's own folder."
                )
            recording = _reader(kind)(source._replace(files=sorted(files, key=natural)))
            if others := [file.name for other in kinds if other != kind for file in kinds[other]]:
                recording.notes.append(f"Only the {kind} files were read, not: {listing(others, 5)}.")
            return recording
    if pickles := [file for file in source.files if file.suffix.lower() in _PICKLES]:
        raise KinelexError(f"{pickles[0]} is a pickle, and loading one can run code. Save its arrays with numpy.savez.")
    suffixes = listing((suffix for suffixes in _READERS.values() for suffix in suffixes), 20)
    raise KinelexError(
        f"Found no demonstrations in {root}: it is empty or of an unknown format. "
        f"Kinelex reads LeRobot folders and {suffixes}."
    )


def _read_inner(source: Source, folders: Sequence[Path]) -> Recording:
    """A folder that holds a LeRobot dataset further down, as a cloned repository does."""
    if source.root.is_file() or len(folders) > 1:
        raise KinelexError(f"{source.root} is not itself a LeRobot dataset. Open one of these: {listing(folders)}.")
    (inner,) = folders
    recording = _read(source._replace(root=inner, files=[file for file in source.files if file.is_relative_to(inner)]))
    recording.notes.append(f"Read the LeRobot dataset in {inner.relative_to(source.root)}, and nothing beside it.")
    return recording


def _reader(kind: str) -> Callable[[Source], Recording]:
    """Readers load on demand, since each brings its own library."""

    def read(source: Source) -> Recording:
        module = import_module(f"kinelex.data.readers.{kind}")
        with reading(source.root):
            recording: Recording = module.read(source)
        return recording

    return read
