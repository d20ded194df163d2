"""Tables of text as people and spreadsheets save them: any separator, decimal commas, titles and empty rows."""

import csv
import io
import re
from collections import Counter
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4.dammit import UnicodeDammit

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.base.storage import read_bytes

SEPARATORS = "\t;|,"  # a comma comes last, since it may be a decimal mark
HEAD_ROWS = 200
MAX_COLUMNS = 10_000
NUMBER = r"^[-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))$"
MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


class Sheet:
    """The cells below a table's header, as trimmed text, by column name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            text = UnicodeDammit(read_bytes(path), user_encodings=["utf-8", "windows-1252"]).unicode_markup
            self.columns = self._parse(re.sub(r"\r\n?", "\n", text or ""))

    def _parse(self, text: str) -> dict[str, pa.ChunkedArray]:
        self.separator = max(SEPARATORS, key=lambda separator: _regularity(text, separator))
        lines = io.StringIO(text)
        rows = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        head = [([cell.strip() for cell in row], lines.tell()) for row in islice(rows, HEAD_ROWS)]
        header, end = max(head, key=lambda row: _header_score(row[0]), default=([], 0))
        if _header_score(header) <= 0:
            raise KinelexError(f"{self.path} has no header row. Put a name above each column.")
        if len(header) > MAX_COLUMNS:
            raise KinelexError(f"{self.path} has {len(header):,} columns, past the limit of {MAX_COLUMNS:,}.")
        if twice := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
            raise KinelexError(f"{self.path} has several columns named {listing(twice)}. Give each its own name.")
        body = re.sub(r"(?m)^(#.*|[ \t;,|]*)(\n|\Z)", "", text[end:])
        if not body:
            raise KinelexError(f"{self.path} is empty below its header. Expected at least one row.")
        # Rows may end in a separator where the header does not, or the reverse.
        width = len(next(csv.reader(io.StringIO(body), delimiter=self.separator)))
        if any(header[width:]):
            raise KinelexError(
                f"The header of {self.path} has {len(header)} cells but its first row {width}. Align them."
            )
        slots = [str(i) for i in range(width)]
        table = pyarrow.csv.read_csv(
            io.BytesIO(body.encode()),
            pyarrow.csv.ReadOptions(column_names=slots),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(slots, pa.string())),
        )
        cells = [pc.utf8_trim(column, " \t\xa0\"'") for column in table.columns]
        if any(pc.any(pc.not_equal(column, "")).as_py() for column in cells[len(header) :]):
            raise KinelexError(
                f"The rows of {self.path} have {width} cells but its header {len(header)}. If commas both separate "
                "cells and mark decimals, save it with semicolons."
            )
        return {name: column for name, column in zip(header, cells, strict=False) if name}

    def numbers(self, name: str) -> Array:
        """One column as float64, with NaN for its empty cells."""
        cells = pc.replace_substring(self.columns[name], "\N{MINUS SIGN}", "-")
        empty = pc.equal(cells, "")
        if (row := pc.index(pc.or_(empty, pc.match_substring_regex(cells, NUMBER)), False).as_py()) >= 0:
            raise KinelexError(
                f"{self.path}, column {name!r}, data row {row + 1}: {cells[row].as_py()!r} is not a plain number. "
                "Write it without units or thousands separators."
            )
        for mark in ",.":
            if mark != self._decimal_mark and (row := pc.index(pc.match_substring(cells, mark), True).as_py()) >= 0:
                raise KinelexError(
                    f"{self.path}, column {name!r}, data row {row + 1}: {mark!r} in {cells[row].as_py()!r} may mark "
                    "decimals or thousands. Use one decimal mark throughout, and no thousands separators."
                )
        plain = pc.if_else(empty, "nan", pc.replace_substring(cells, ",", "."))
        return np.asarray(pc.cast(plain, pa.float64()))

    @cached_property
    def _decimal_mark(self) -> str:
        """The mark that some cell proves; failing proof, the one in use, or the one that goes with the separator."""
        used, proven = Counter[str](), Counter[str]()
        for column in self.columns.values():
            cells = column.slice(0, 10_000)
            cells = cells.filter(pc.match_substring_regex(cells, NUMBER))
            for mark in ",.":
                marked = cells.filter(pc.match_substring(cells, mark))
                used[mark] += len(marked)
                proven[mark] += len(marked.filter(pc.invert(pc.match_substring_regex(marked, MAYBE_THOUSANDS))))
        if proven.total():
            return proven.most_common(1)[0][0]
        return "," if self.separator == ";" and used[","] >= used["."] else "."


def _regularity(text: str, separator: str) -> int:
    """The share of the first rows, in fifths, that `separator` cuts into the same number of cells, two or more."""
    rows = islice(csv.reader(io.StringIO(text[:2_000_000]), delimiter=separator), HEAD_ROWS)
    widths = Counter(len(row) for row in rows if any(cell.strip(SEPARATORS + " ") for cell in row))
    return round(5 * max((count for width, count in widths.items() if width > 1), default=0) / max(widths.total(), 1))


def _header_score(row: list[str]) -> int:
    """How many names a row holds. A row with a number in it is data."""
    return 0 if any(re.match(NUMBER, cell) for cell in row) else sum(map(bool, row))
