"""CSV and TSV logs: one row a frame; one file an episode, or a column that numbers them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing
from kinelex.base.sheets import Sheet
from kinelex.data.readers import Source
from kinelex.data.table import Recording, Table, as_seconds


class _Log(Table):
    def __init__(self, path: Path) -> None:
        self.file, self.sheet = str(path), Sheet(path)
        self.size = len(next(iter(self.sheet.columns.values())))
        self.columns = dict.fromkeys(self.sheet.columns, 0)

    def read(self, names: Sequence[str]) -> list[Array]:
        return [self.sheet.numbers(name) for name in names]

    def labels(self, names: Sequence[str]) -> list[Array]:
        return [self.sheet.columns[name].to_numpy() for name in names]

    def times(self, name: str) -> Array:
        column = self.sheet.columns[name]
        if ":" not in column[0].as_py():
            return self.sheet.numbers(name)
        zoned = column[0].as_py().endswith("Z") or "+" in column[0].as_py()
        return as_seconds(column.cast(pa.timestamp("ns", "UTC" if zoned else None)).to_numpy())

    def read_rows(
        self, action: Sequence[str], episode: Sequence[str], frame: Sequence[str]
    ) -> tuple[list[Array], Array | None, Array | None]:
        values, _, frames = super().read_rows(action, (), frame)
        if not episode:
            return values, None, frames
        coded = self.sheet.columns[episode[0]].combine_chunks().dictionary_encode()
        labels = np.array([label.lower() for label in coded.dictionary.to_pylist()])
        if "" in labels:
            raise KinelexError(
                f"{self.file}: the column {listing(episode)} has empty cells. Give every row its episode."
            )
        ids = labels.astype(np.int64) if all(label.isdecimal() for label in labels) else labels
        return values, ids[coded.indices.to_numpy()], frames


def read(source: Source) -> Recording:
    return Recording([_Log(path) for path in source.files])
