"""Bare Parquet files, such as a LeRobot dataset without its `meta/`."""

import copy
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kinelex.base.remote import Folder
from kinelex.data.columns import natural
from kinelex.data.readers import Source
from kinelex.data.readers.arrow import ArrowTable
from kinelex.data.table import Recording, Table, require_size

THREADED_ROWS = 20_000


class ParquetTable(ArrowTable):
    def __init__(self, file: Path | str, folder: Folder | None = None) -> None:
        """With a `folder`, `file` is a name in it."""
        self._folder = folder
        super().__init__(file)

    def _open(self, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
        source = self.file if self._folder is None else self._folder.open(self.file)
        return pq.ParquetFile(source, metadata=metadata, pre_buffer=self._folder is not None)

    def _schema(self) -> pa.Schema:
        with self._open() as file:
            self._metadata, self.size, self._groups = file.metadata, file.metadata.num_rows, range(file.num_row_groups)
            return file.schema_arrow

    def _load(self, names: Sequence[str]) -> pa.Table:
        require_size([self.size], self.file, names[0])
        with self._open(self._metadata) as file:
            wanted = {part for name in names for part in (name, name.partition("/")[0])}
            return file.read_row_groups(self._groups, list(wanted), use_threads=self.size > THREADED_ROWS)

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
