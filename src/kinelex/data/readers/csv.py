"""CSV and TSV logs: one row a frame; one file an episode, or a column that numbers them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.sheets import Sheet
from kinelex.data import names
from kinelex.data.readers import Source
from kinelex.data.table import Column, Recording, Table

_KINDS = {"number": Column("number"), "list": Column("number", (-1,)), "time": Column("time"), "text": Column("text")}


class _Log(Table):
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.file = str(path)
        self.sheet = Sheet(path, encoding)
        self.size = len(next(iter(self.sheet.columns.values())))
        self.columns = {name: _KINDS[self.sheet.kind(name)] for name in self.sheet.columns}

    def read(self, names: Sequence[str]) -> list[Array]:
        return [self._read(name) for name in names]

    def _read(self, name: str) -> Array:
        kind, word = self.sheet.kind(name), names.plain(name)
        is_value = word in names.ACTION or names.ACTION_PART.fullmatch(word) or names.STATE_PART.fullmatch(word)
        if kind == "list":
            return self.sheet.lists(name)
        if kind == "time":
            return self.sheet.seconds(name)
        if (kind == "text" and not is_value) or (names.EPISODE_ID.fullmatch(word) and not self.sheet.is_numeric(name)):
            return np.asarray(self.sheet.columns[name])
        if names.TIME.fullmatch(word) and (unit := self.sheet.units.get(name)):
            return self.sheet.numbers(name) * names.seconds_per_tick(unit) / names.seconds_per_tick(name)
        return self.sheet.numbers(name)


def read(source: Source) -> Recording:
    return Recording([_Log(path, source.encoding) for path in source.files])
