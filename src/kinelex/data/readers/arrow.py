"""Arrow files, as Hugging Face's `save_to_disk` and Feather write them; and the columns that Parquet shares."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.base.storage import read_json
from kinelex.data.readers import Source
from kinelex.data.table import Column, Recording, Table, as_seconds, require_depth

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_NUMBER_KINDS = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
_LAST_SCHEMA: list[tuple[pa.Schema, dict[str, Column]]] = []
"""The files of a dataset share their schema, so it is described once."""


class ArrowTable(Table):
    def __init__(self, file: Path | str) -> None:
        self.file = str(file)
        with reading(file):
            schema = self._schema()
        known = next((columns for other, columns in _LAST_SCHEMA[:] if other.equals(schema)), None)
        self.columns = known or dict(_describe(schema, "", self.file))
        _LAST_SCHEMA[:] = [(schema, self.columns)]

    @abstractmethod
    def _schema(self) -> pa.Schema:
        """Open the file, and set `size`."""

    @abstractmethod
    def _load(self, names: Sequence[str], rows: Array | None = None) -> pa.Table:
        """A table with at least these columns, and only these rows."""

    def _arrays(self, names: Sequence[str], rows: Array | None = None) -> list[pa.ChunkedArray]:
        table = self._load(names, rows)
        arrays, tops = [], table.schema.names
        for name in names:
            top, *path = [name] if name in tops else name.split("/")
            array = table[top]
            for part in path:
                array = array.flatten()[array.type.get_field_index(part)]
            arrays.append(array)
        return arrays

    def read(self, names: Sequence[str]) -> list[Array]:
        return [self._to_numpy(name, array) for name, array in zip(names, self._arrays(names), strict=True)]

    def _to_numpy(self, name: str, column: pa.ChunkedArray) -> Array:
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        return self._values(name, array)

    def _values(self, name: str, array: pa.Array) -> Array:
        """(rows, ...), with NaN for a row of numbers that has no value."""
        kind = array.type
        if isinstance(kind, pa.FixedShapeTensorType):
            return np.asarray(array.to_numpy_ndarray())
        if isinstance(kind, pa.BaseExtensionType | pa.DictionaryType):
            return self._values(
                name, array.dictionary_decode() if isinstance(kind, pa.DictionaryType) else array.storage
            )
        if not isinstance(kind, _LISTS):
            if array.null_count and pa.types.is_boolean(kind):
                array = array.cast(pa.float32())
            elif pa.types.is_time(kind):
                array = array.cast(pa.time64("ns")).cast(pa.int64()).cast(pa.duration("ns"))
            elif pa.types.is_decimal(kind):
                array = array.cast(pa.float64())
            return as_seconds(np.asarray(array.to_numpy(zero_copy_only=False)))
        present = array.drop_null() if array.null_count else array
        entries = self._values(name, present.flatten())
        width = len(entries) // max(len(present), 1)
        if not isinstance(kind, pa.FixedSizeListType):
            offsets = present.offsets.to_numpy()
            if ((widths := offsets[1:] - offsets[:-1]) != width).any():
                raise KinelexError(
                    f"{self.file}: the rows of {name!r} differ in width ({listing(np.unique(widths))}). Pad them."
                )
        values = entries.reshape(len(present), width, *entries.shape[1:])
        if not array.null_count:
            return values
        filled = np.full((len(array), *values.shape[1:]), np.nan, np.result_type(values, np.float32))
        filled[array.is_valid().to_numpy(zero_copy_only=False)] = values
        return filled

    def frames(self, camera: str, rows: Array) -> Iterable[Array | bytes]:
        (column,) = self._arrays([camera], rows)
        if shape := self.columns[camera].shape:
            for row in range(len(column)):
                pixels = self._to_numpy(camera, column.slice(row, 1))[0]
                if len(shape) == 1:
                    yield pixels.tobytes()
                else:
                    yield pixels.reshape(shape) if pixels.ndim == 1 else pixels
            return
        for cell in column.to_pylist():
            content = cell["bytes"] if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise KinelexError(
                    f"{self.file}: a row of {camera!r} holds {cell!r:.80}, not a picture. Embed the pictures."
                )
            yield content


def _describe(fields: Iterable[pa.Field], prefix: str, file: str) -> Iterator[tuple[str, Column]]:
    require_depth(prefix.count("/"), file)
    for field in fields:
        name = prefix + field.name
        if not isinstance(field.type, pa.StructType):
            yield name, _column(name, field.type)
        elif field.type.get_field_index("bytes") >= 0:
            yield name, Column.picture(name)
        else:
            yield from _describe(field.type, f"{name}/", file)


def _column(name: str, kind: pa.DataType) -> Column:
    shape: list[int] = []
    while isinstance(kind, (*_LISTS, pa.BaseExtensionType, pa.DictionaryType)):
        if isinstance(kind, pa.FixedShapeTensorType):
            shape += kind.shape
        elif isinstance(kind, _LISTS):
            shape.append(getattr(kind, "list_size", -1))
        kind = kind.value_type if hasattr(kind, "value_type") else kind.storage_type
    if pa.types.is_temporal(kind):
        return Column("time", tuple(shape))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return Column.of(name, shape, np.dtype("S1"))
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return Column("text", tuple(shape))
    if any(is_kind(kind) for is_kind in _NUMBER_KINDS):
        return Column.of(name, shape, np.dtype(np.uint8 if pa.types.is_uint8(kind) else np.float32))
    return Column("other", tuple(shape), f"its type is {kind}")


class _IpcTable(ArrowTable):
    def __init__(self, file: Path, mapped: Callable[[str], pa.Table]) -> None:
        self._mapped = mapped
        super().__init__(file)

    def _schema(self) -> pa.Schema:
        self.size = len(table := self._mapped(self.file))
        return table.schema

    def _load(self, names: Sequence[str], rows: Array | None = None) -> pa.Table:
        table = self._mapped(self.file)
        wanted = {part for name in names for part in (name, name.partition("/")[0])}
        table = table.select([name for name in table.schema.names if name in wanted])
        table.validate(full=True)  # a mapped file is not checked as it is opened
        return table if rows is None else table.take(rows)


def _map(file: str) -> pa.Table:
    source = pa.memory_map(file)
    return (pa.ipc.open_file if source.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(source).read_all()


def read(source: Source) -> Recording:
    files = [file for file in source.files if not file.name.startswith("cache-")]
    for state in {file.with_name("state.json") for file in files}:
        listed = (
            [state.with_name(entry["filename"]) for entry in read_json(state)["_data_files"]] if state.exists() else []
        )
        if missing := [file for file in listed if not file.exists()]:
            raise KinelexError(f"{state} lists {listing(missing)}, which is missing. Copy the dataset again.")
    mapped = lru_cache(maxsize=1)(_map)  # one file at a time, so that the others take no memory
    return Recording([_IpcTable(file, mapped) for file in files], release=mapped.cache_clear)
