"""Bare Parquet files, such as a LeRobot dataset without its `meta/`."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from kinelex.data.readers import Source
from kinelex.data.readers.arrow import ArrowTable
from kinelex.data.table import Recording, require_size

THREADED_ROWS = 20_000


class ParquetTable(ArrowTable):
    def _schema(self) -> pa.Schema:
        with pq.ParquetFile(self.file, pre_buffer=False) as file:
            self._metadata = file.metadata
            return file.schema_arrow

    def _load(self, names: Sequence[str]) -> pa.Table:
        metadata = self._metadata
        require_size([metadata.num_rows], self.file, names[0])
        with pq.ParquetFile(self.file, metadata=metadata, pre_buffer=False) as file:
            wanted = {part for name in names for part in (name, name.partition("/")[0])}
            return file.read(list(wanted), use_threads=metadata.num_rows > THREADED_ROWS)


def read(source: Source) -> Recording:
    return Recording([ParquetTable(file) for file in source.files if "meta" not in file.relative_to(source.root).parts])
