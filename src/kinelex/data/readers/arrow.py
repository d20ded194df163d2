"""Arrow files, as Hugging Face's `save_to_disk` and Feather write them; and the columns that Parquet shares."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.base.storage import read_json
from kinelex.data.pictures import decode_image
from kinelex.data.readers import Source
from kinelex.data.table import Recording, Table, require_depth

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


class ArrowTable(Table):
    def __init__(self, file: Path | str) -> None:
        self.file = str(file)
        self.columns: dict[str, int] = {}
        self.cameras: list[str] = []
        with reading(file):
            self._list_columns(self._schema(), "")

    @abstractmethod
    def _schema(self) -> pa.Schema:
        """Open the file, and set `size`."""

    @abstractmethod
    def _load(self, names: Sequence[str]) -> pa.Table:
        """A table with at least these columns."""

    def _list_columns(self, fields: Iterable[pa.Field], prefix: str) -> None:
        require_depth(prefix.count("/"), self.file)
        for field in fields:
            name, kind = prefix + field.name, field.type
            if not isinstance(kind, pa.StructType):
                self.columns[name] = int(isinstance(kind, _LISTS))
            elif kind.get_field_index("bytes") >= 0:
                self.cameras.append(name)
            else:
                self._list_columns(kind, f"{name}/")

    def _arrays(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        table = self._load(names)
        arrays = []
        for name in names:
            top, *path = [name] if name in table.schema.names else name.split("/")
            array = table[top]
            for part in path:
                array = array.flatten()[array.type.get_field_index(part)]
            arrays.append(array)
        return arrays

    def read(self, names: Sequence[str]) -> list[Array]:
        return [self._to_numpy(name, array) for name, array in zip(names, self._arrays(names), strict=True)]

    def _to_numpy(self, name: str, column: pa.ChunkedArray) -> Array:
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if array.null_count and not pa.types.is_string(array.type):
            row = array.is_null().index(True)
            raise KinelexError(f"{self.file}: {name!r} has no value in row {row}. Fill it in, or remove the episode.")
        if not isinstance(array.type, _LISTS):
            return np.asarray(array.to_numpy(zero_copy_only=False))
        if isinstance(array.type, pa.FixedSizeListType):
            widths = np.array([array.type.list_size])
        else:
            widths = np.diff(array.offsets.to_numpy())
        if (widths != widths[:1]).any():
            raise KinelexError(
                f"{self.file}: the rows of {name!r} differ in width ({listing(np.unique(widths))}). Pad or split them."
            )
        return np.asarray(array.flatten().to_numpy(zero_copy_only=False)).reshape(len(array), widths.max(initial=0))

    def frames(self, camera: str, rows: Array) -> Iterable[Array]:
        return (decode_image(cell["bytes"].as_py()) for cell in self._arrays([camera])[0].take(rows))


class _IpcTable(ArrowTable):
    def __init__(self, file: Path, mapped: Callable[[str], pa.Table]) -> None:
        self._mapped = mapped
        super().__init__(file)

    def _schema(self) -> pa.Schema:
        self.size = len(table := self._mapped(self.file))
        return table.schema

    def _load(self, names: Sequence[str]) -> pa.Table:
        table = self._mapped(self.file)
        table.select([name for name in table.schema.names if name in names]).validate(full=True)
        return table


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
