"""Bare Parquet files, such as a LeRobot dataset without its `meta/`."""

import copy
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kinelex.base.arrays import Array
from kinelex.base.remote import Folder
from kinelex.data.names import natural
from kinelex.data.readers import Source
from kinelex.data.readers.arrow import ArrowTable
from kinelex.data.table import Recording, Table, require_size

THREADED_ROWS = 20_000


class ParquetTable(ArrowTable):
    def __init__(self, file: Path | str, folder: Folder | None = None) -> None:
        """With a `folder`, `file` is a name in it."""
        self._folder = folder
        super().__init__(file)

    def _open(self, metadata: pq.FileMetaData | None = None) -> pq.ParquetReader:
        """The file closes with the reader. `ParquetFile` would index every column first, which small files feel."""
        source = pa.OSFile(self.file) if self._folder is None else self._folder.open(self.file)
        reader = pq.ParquetReader()
        reader.open(source, metadata=metadata, pre_buffer=self._folder is not None)
        return reader

    def _schema(self) -> pa.Schema:
        reader = self._open()
        self._metadata = reader.metadata
        self.size, self._groups = self._metadata.num_rows, range(reader.num_row_groups)
        return reader.schema_arrow

    def _load(self, names: Sequence[str], rows: Array | None = None) -> pa.Table:
        reader, groups = self._open(self._metadata), list(self._groups)
        wanted = {part for name in names for part in (name, name.partition("/")[0])}
        leaves = {i: path for i, path in enumerate(reader.column_paths) if path[0] in wanted}
        if rows is None:
            self._require_sizes(names, leaves)
        else:  # only the row groups that hold them
            starts = np.cumsum([0, *(self._metadata.row_group(group).num_rows for group in groups)])
            first, last = np.searchsorted(starts, [rows.min(), rows.max()], side="right") - 1
            groups, rows = groups[first : last + 1], rows - starts[first]
        table = reader.read_row_groups(groups, list(leaves), use_threads=self.size > THREADED_ROWS)
        return table if rows is None else table.take(rows)

    def _require_sizes(self, names: Sequence[str], leaves: Mapping[int, Sequence[str]]) -> None:
        """A tiny file can spell a vast column. Only the footer's count of values tells, since lists have no shape."""
        require_size([self.size], self.file, names[0])
        for name in names:
            if self.columns[name].shape and self.size:
                leaf = next(i for i, path in leaves.items() if "/".join(path).startswith(f"{name}/"))
                values = sum(self._metadata.row_group(group).column(leaf).num_values for group in self._groups)
                require_size([self.size, -(-values // self.size)], self.file, name)

    def pieces(self, size: int) -> Sequence[Table]:
        step, pieces = max(1, size * len(self._groups) // max(self.size, 1)), []
        for first in self._groups[::step]:
            pieces.append(piece := copy.copy(self))
            piece._groups, piece.continues = self._groups[first : first + step], first > 0
            piece.size = sum(self._metadata.row_group(group).num_rows for group in piece._groups)
        return pieces


def read_remote(folder: Folder, exclude: Sequence[str]) -> Recording:
    """The Parquet files in object storage, read in place."""
    names = [n for n in folder.names() if n.endswith(".parquet") and not re.search(r"(^|/)(meta/|\.)", n)]
    names = [name for name in names if not any(fnmatchcase(name, f"*{pattern}*") for pattern in exclude)]
    return Recording([ParquetTable(name, folder) for name in sorted(names, key=natural)])


def read(source: Source) -> Recording:
    return Recording([ParquetTable(file) for file in source.files if "meta" not in file.relative_to(source.root).parts])
