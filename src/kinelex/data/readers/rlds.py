"""RLDS datasets as TFDS writes them, without TensorFlow: one `tf.train.Example` an episode, in TFRecord shards."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, lookup, reading
from kinelex.base.storage import read_json
from kinelex.data.pictures import decode_image
from kinelex.data.readers import Source
from kinelex.data.table import Recording, Table, require_depth

_KEPT_WIDTH = 128  # narrower columns stay in memory, so that a record full of pictures is parsed only once


class _Episode(Table):
    def __init__(self, stream: BinaryIO, dtypes: dict[str, str]) -> None:
        self.file, self._offset, self._dtypes = stream.name, stream.tell(), dtypes
        steps = _read_steps(stream)
        if "is_first" not in steps:
            raise KinelexError(
                f"{self.file} is not RLDS: its records lack steps/is_first. They have: {listing(steps)}."
            )
        self.size = len(steps["is_first"])
        self.cameras = [name for name in steps if dtypes.get(name) == "image"]
        self.columns = {name: 1 for name in steps if name not in self.cameras}
        self._kept = {n: self._array(n, steps[n]) for n in self.columns if len(steps[n]) <= _KEPT_WIDTH * self.size}

    def _array(self, name: str, values: Sequence[Any]) -> Array:
        dtype = self._dtypes.get(name)
        if len(values) and isinstance(values[0], bytes):
            numeric = dtype not in (None, "string")
            array = np.frombuffer(b"".join(values), dtype) if numeric else np.array(list(values), dtype=object)
        else:
            array = np.array(values, dtype=np.float32 if len(values) and isinstance(values[0], float) else np.int64)
        return array.reshape(self.size, -1) if array.size and array.size % self.size == 0 else array

    def _steps(self) -> dict[str, Any]:
        with Path(self.file).open("rb") as stream:
            stream.seek(self._offset)
            return _read_steps(stream)

    def read(self, names: Sequence[str]) -> list[Array]:
        return [self._kept[name] if name in self._kept else self._array(name, self._steps()[name]) for name in names]

    def frames(self, camera: str, rows: Array) -> Iterable[Array]:
        pictures = self._steps()[camera]
        return (decode_image(pictures[int(row)]) for row in rows)


def read(source: Source) -> Recording:
    if len(folders := sorted({file.parent for file in source.files})) > 1:
        raise KinelexError(
            f"{source.root} holds several RLDS datasets or versions: {listing(folders)}. Open one of them."
        )
    splits: dict[str, list[Path]] = {}
    for file in source.files:
        splits.setdefault(file.name.partition(".tfrecord")[0].rpartition("-")[2], []).append(file)
    split = source.split or (next(iter(splits)) if len(splits) == 1 else "train")
    shards = lookup("split (--split)", split, splits)
    notes = [f"Read the split {split!r} of: {listing(splits)}. Choose another with --split."] if len(splits) > 1 else []
    features, info = folders[0] / "features.json", folders[0] / "dataset_info.json"
    dtypes = dict(_dtypes(read_json(features), "", features)) if features.exists() else {}
    tables = []
    for shard in shards:
        with reading(shard), shard.open("rb") as stream:
            while stream.peek(1):
                tables.append(_Episode(stream, dtypes))
    listed = [entry for entry in read_json(info).get("splits", []) if entry["name"] == split] if info.exists() else []
    totals = {"episodes": sum(map(int, listed[0].get("shardLengths", [])))} if listed else {}
    return Recording(tables, totals=totals, notes=notes)


def _dtypes(feature: dict[str, Any], name: str, file: Path) -> Iterator[tuple[str, str]]:
    """The declared type of each step feature; "image" for colour pictures."""
    require_depth(name.count("/"), file)
    if "featuresDict" in feature:
        for key, child in feature["featuresDict"]["features"].items():
            yield from _dtypes(child, f"{name}/{key}", file)
    elif "sequence" in feature:
        yield from _dtypes(feature["sequence"]["feature"], name, file)
    elif "image" in feature:
        yield name.removeprefix("/steps/"), "image"
    elif feature.get("tensor", {}).get("encoding") == "bytes":
        yield name.removeprefix("/steps/"), feature["tensor"]["dtype"]


def _read_steps(stream: BinaryIO) -> dict[str, Any]:
    """The next record's step features, each flattened over time, in alphabetical order."""
    start = stream.tell()
    (length,) = struct.unpack("<Q", _read_checked(stream, 8, start))
    entries = _example().FromString(_read_checked(stream, length, start)).features.feature
    features = {entry.key[6:]: entry.value for entry in entries if entry.key.startswith("steps/")}
    return {name: (f := features[name]).bytes.value or f.floats.value or f.integers.value for name in sorted(features)}


def _read_checked(stream: BinaryIO, length: int, start: int) -> bytes:
    if stream.tell() + length + 4 > os.fstat(stream.fileno()).st_size:
        raise KinelexError(f"{stream.name} is cut off in the record at byte {start}. Copy it again.")
    content = stream.read(length)
    crc = google_crc32c.value(content)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != int.from_bytes(stream.read(4), "little"):
        raise KinelexError(f"{stream.name} is corrupt: the record at byte {start} fails its checksum. Copy it again.")
    return content


@cache
def _example() -> Any:
    """The `tf.train.Example` message, with its map written as the list of entries that it is on the wire."""
    field = descriptor_pb2.FieldDescriptorProto
    messages = {
        "Example": {"features": "Features"},
        "Features": {"*feature": "Entry"},
        "Entry": {"key": field.TYPE_STRING, "value": "Feature"},
        "Feature": {"bytes": "Bytes", "floats": "Floats", "integers": "Integers"},
        "Bytes": {"*value": field.TYPE_BYTES},
        "Floats": {"*value": field.TYPE_FLOAT},
        "Integers": {"*value": field.TYPE_INT64},
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), 1):
            label = field.LABEL_REPEATED if key.startswith("*") else field.LABEL_OPTIONAL
            typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=key.lstrip("*"), number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
