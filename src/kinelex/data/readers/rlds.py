"""RLDS datasets as TFDS writes them, without TensorFlow: one `tf.train.Example` an episode, in TFRecord shards."""

import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, lookup, reading
from kinelex.base.storage import read_json
from kinelex.data.readers import Source
from kinelex.data.table import MAX_VALUES, Column, Recording, Table, require_depth

_KEPT_WIDTH = 128  # narrower columns stay in memory, so that a record full of pictures is parsed only once


class _Feature(NamedTuple):
    """What `features.json` says of one step feature."""

    shape: tuple[int, ...]
    dtype: str
    encoding: str
    """none, bytes or zlib; or image."""


class _Episode(Table):
    whole = True

    def __init__(
        self, stream: BinaryIO, features: dict[str, _Feature], described: dict[Any, dict[str, Column]]
    ) -> None:
        """`described` holds the columns of the episodes before, by their names."""
        self.file, self._offset, self._features = stream.name, stream.tell(), features
        steps = _read_steps(stream)
        if "is_first" not in steps:
            raise KinelexError(
                f"{self.file} is not RLDS: its records lack steps/is_first. They have: {listing(steps)}."
            )
        self.size = len(steps["is_first"])
        if (key := tuple(steps)) not in described:
            described[key] = {name: self._describe(name, values) for name, values in steps.items()}
        self.columns = described[key]
        self._kept = {
            name: self._array(name, steps[name])
            for name, column in self.columns.items()
            if column.kind in ("number", "text") and math.prod(column.shape) <= _KEPT_WIDTH
        }

    def _describe(self, name: str, values: Sequence[Any]) -> Column:
        feature = self._features.get(name)
        if feature is None:  # only the values tell
            is_bytes = bool(len(values)) and isinstance(values[0], bytes)
            width = len(values) // max(self.size, 1)
            return Column.of(name, () if width == 1 else (width,), np.dtype("S1" if is_bytes else np.float32))
        if feature.encoding == "image":
            return Column.picture(name) if feature.dtype == "uint8" else Column("depth")
        if feature.dtype == "string":
            return Column("text", feature.shape)
        return Column.of(name, feature.shape, np.dtype(feature.dtype))

    def _array(self, name: str, values: Sequence[Any]) -> Array:
        feature = self._features.get(name)
        if not len(values) or not isinstance(values[0], bytes):
            array = np.array(values[:], np.float32 if len(values) and isinstance(values[0], float) else np.int64)
        elif feature is None or feature.dtype == "string":
            array = np.array(list(values), dtype=object)
        else:
            array = np.frombuffer(b"".join(self._inflated(name, value) for value in values), feature.dtype)
        return array.reshape(self.size, -1) if array.size and array.size % self.size == 0 else array

    def _inflated(self, name: str, content: bytes) -> bytes:
        if self._features[name].encoding != "zlib":
            return content
        inflater = zlib.decompressobj()
        values = inflater.decompress(content, MAX_VALUES // max(self.size, 1) * 8)
        if inflater.unconsumed_tail:
            raise KinelexError(f"{self.file}: {name!r} is past the limit of {MAX_VALUES:,} values. Leave it out.")
        return values

    def _steps(self) -> dict[str, Any]:
        with Path(self.file).open("rb") as stream:
            stream.seek(self._offset)
            return _read_steps(stream)

    def read(self, names: Sequence[str]) -> list[Array]:
        return [self._kept[name] if name in self._kept else self._array(name, self._steps()[name]) for name in names]

    def frames(self, camera: str, rows: Array) -> Iterable[Array | bytes]:
        stored, shape = self._steps()[camera], self.columns[camera].shape
        if not shape:
            return [stored[int(row)] for row in rows]
        return list(self._array(camera, stored).astype(self._features[camera].dtype).reshape(-1, *shape)[rows])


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
    declared = dict(_features(read_json(features), "", features)) if features.exists() else {}
    described: dict[Any, dict[str, Column]] = {}
    tables = []
    for shard in shards:
        with reading(shard), shard.open("rb") as stream:
            while stream.peek(1):
                tables.append(_Episode(stream, declared, described))
    listed = [entry for entry in read_json(info).get("splits", []) if entry["name"] == split] if info.exists() else []
    totals = {"episodes": sum(map(int, listed[0].get("shardLengths", [])))} if listed else {}
    return Recording(tables, totals=totals, notes=notes)


def _features(feature: dict[str, Any], name: str, file: Path) -> Iterator[tuple[str, _Feature]]:
    require_depth(name.count("/"), file)
    if "featuresDict" in feature:
        for key, child in feature["featuresDict"]["features"].items():
            yield from _features(child, f"{name}/{key}", file)
    elif "sequence" in feature:
        yield from _features(feature["sequence"]["feature"], name, file)
    elif "text" in feature:
        yield name.removeprefix("/steps/"), _Feature((), "string", "none")
    elif (details := feature.get("image", feature.get("tensor"))) is not None:
        shape = tuple(map(int, details.get("shape", {}).get("dimensions", ())))
        encoding = "image" if "image" in feature else details.get("encoding", "none")
        yield name.removeprefix("/steps/"), _Feature(shape, details.get("dtype", "uint8"), encoding)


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
