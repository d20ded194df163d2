"""Tables of text as people and spreadsheets save them: any separator, decimal commas, titles, units and empty rows."""

import csv
import io
import re
from collections import Counter
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.base.storage import read_text

SEPARATORS = "\t;|,"  # a comma comes last, since it may be a decimal mark
HEAD_ROWS = 200
MAX_COLUMNS = 10_000
NUMBER = r"^[-+]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|(?i:nan|inf|infinity))$"
BOOLEAN = r"^(?i:true|false)$"
LIST = r"^(array\(|tensor\()?[\[(]"
CLOCK = r"^(\d{4}-\d\d-\d\d[T ])?\d+:\d\d"
UNIT = (
    r"(?i)^[\[(]?(|-|1|%|°|s|sec|seconds?|[mµun]s|[mc]?m|rad(ians?)?|deg(rees?)?|px|n|nm|hz|ticks?|bool)(/s\S?)?[\])]?$"
)
MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_COMMENT = r"[ \t\"]*#(?!\d)"  # "#1" is a label


class _Line(NamedTuple):
    cells: list[str]
    end: int
    is_comment: bool

    @property
    def width(self) -> int:
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)

    @property
    def is_data(self) -> bool:
        return any(re.match(NUMBER, cell) or (re.match(LIST, cell) and re.search(r"\d", cell)) for cell in self.cells)


class Sheet:
    """The cells below a table's header, as trimmed text, by column name.

    Attributes:
        units: What a row of units below the header says of each column.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.units: dict[str, str] = {}
        with reading(path):
            self.columns = self._parse(re.sub(r"\r\n?", "\n", read_text(path, encoding)))

    def kind(self, name: str) -> Literal["number", "list", "time", "text"]:
        """What the column's first cells hold."""
        cells = [cell for cell in self.columns[name].slice(0, HEAD_ROWS).to_pylist() if cell]
        if not cells or any(
            re.match(NUMBER, cell.replace("\N{MINUS SIGN}", "-")) or re.match(BOOLEAN, cell) for cell in cells
        ):
            return "number"
        if re.match(LIST + r"\s*(np\.|[-+.\d])", cells[0]):
            return "list"
        return "time" if re.match(CLOCK, cells[0]) else "text"

    def is_numeric(self, name: str) -> bool:
        return bool(pc.all(pc.match_substring_regex(self.columns[name], NUMBER)).as_py())

    def numbers(self, name: str) -> Array:
        """One column as float64, with NaN for its empty cells, and 1 and 0 for true and false."""
        cells = pc.replace_substring(self.columns[name], "\N{MINUS SIGN}", "-")
        empty = pc.equal(cells, "")
        valid = pc.or_(empty, pc.match_substring_regex(cells, NUMBER))
        if not pc.all(valid).as_py():
            boolean = pc.match_substring_regex(cells, BOOLEAN)
            if (row := pc.index(pc.or_(valid, boolean), False).as_py()) >= 0:
                self._refuse(name, row, "is not a plain number. Write it without units or thousands separators.")
            cells = pc.if_else(boolean, pc.if_else(pc.equal(pc.utf8_lower(cells), "true"), "1", "0"), cells)
        for mark in ",.":
            if mark != self._decimal_mark and (row := pc.index(pc.match_substring(cells, mark), True).as_py()) >= 0:
                self._refuse(
                    name,
                    row,
                    f"holds {mark!r}, which may mark decimals or thousands. Use one decimal mark throughout, and no "
                    "thousands separators.",
                )
        plain = pc.if_else(empty, "nan", pc.replace_substring(cells, ",", "."))
        return np.asarray(pc.cast(plain, pa.float64()))

    def lists(self, name: str) -> Array:
        """A column of lists as pandas writes them, (rows, width), with NaN for its empty cells."""
        wrappers = r"dtype=[\w.]+|np\.\w+|array|tensor|[\[\](),]"
        texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(self.columns[name], wrappers, " "))
        rows = pc.utf8_split_whitespace(texts.combine_chunks())
        filled, widths = np.asarray(pc.not_equal(texts, "")), np.asarray(pc.list_value_length(rows))
        if (odd := filled & (widths != widths[filled][0])).any():
            self._refuse(name, int(odd.argmax()), f"is not {widths[filled][0]} numbers, as the first is. Pad it.")
        entries = rows.filter(filled).flatten()
        if (place := pc.index(pc.match_substring_regex(entries, NUMBER), False).as_py()) >= 0:
            row = int(np.flatnonzero(filled)[place // widths[filled][0]])
            self._refuse(name, row, "is not a whole list of numbers. NumPy shortens long arrays: save them as Parquet.")
        values = np.full((len(rows), widths[filled][0]), np.nan)
        values[filled] = np.asarray(entries.cast(pa.float64())).reshape(-1, values.shape[1])
        return values

    def seconds(self, name: str) -> Array:
        """A column of ISO dates with times, or of times of day, in seconds."""
        cells = pc.replace_substring(self.columns[name], ",", ".")
        first = cells[0].as_py()
        if "-" in first[:5]:
            zoned = re.search(r"(Z|[-+]\d\d(:?\d\d)?)$", first[11:]) is not None
            try:
                nanoseconds = cells.cast(pa.timestamp("ns", "UTC" if zoned else None)).cast(pa.int64())
            except pa.ArrowInvalid as error:
                raise KinelexError(
                    f"{self.path}, column {name!r}: {error}. Write all times in one ISO form."
                ) from error
            return np.asarray(np.asarray(nanoseconds) / 1e9)
        parts = pc.extract_regex(cells, r"^(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d\d(?:\.\d+)?)$")
        if (row := pc.index(pc.is_valid(parts), False).as_py()) >= 0:
            self._refuse(name, row, "is not a time. Write it as HH:MM:SS.mmm, in ISO form, or in seconds.")
        hours, minutes, seconds = (
            np.asarray(pc.utf8_lpad(part, 1, "0").cast(pa.float64())) for part in parts.flatten()
        )
        times = 3600 * hours + 60 * minutes + seconds
        midnights = np.append(0, (np.diff(times) < -86_000).cumsum())
        return np.asarray(times + 86_400 * midnights, np.float64)

    def _refuse(self, name: str, row: int, problem: str) -> NoReturn:
        cell = self.columns[name][row].as_py()
        raise KinelexError(f"{self.path}, column {name!r}, data row {row + 1}: {cell[:80]!r} {problem}")

    def _parse(self, text: str) -> dict[str, pa.ChunkedArray]:
        self.separator = max(SEPARATORS, key=lambda separator: _regularity(text, separator))
        if not _regularity(text, self.separator) and _regularity(spaced := _spaces_as_tabs(text[:2_000_000]), "\t") > 3:
            self.separator, text = "\t", spaced if len(text) <= 2_000_000 else _spaces_as_tabs(text)
        header, end = self._find_header(text)
        if len(header) > MAX_COLUMNS:
            raise KinelexError(f"{self.path} has {len(header):,} columns, past the limit of {MAX_COLUMNS:,}.")
        if twice := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
            raise KinelexError(f"{self.path} has several columns named {listing(twice)}. Give each its own name.")
        body = re.sub(rf"(?m)^({_COMMENT}.*|[ \t;,|]*)(\n|\Z)", "", text[end:])
        if not body:
            raise KinelexError(f"{self.path} is empty below its header. Expected at least one row.")
        # Rows may end in a separator where the header does not, or the reverse.
        width = len(next(csv.reader(io.StringIO(body), delimiter=self.separator)))
        if any(header[width:]):
            raise KinelexError(
                f"The header of {self.path} has {len(header)} cells but its first row {width}. Align them."
            )
        cells = [pc.utf8_trim(column, " \t\xa0\"'") for column in self._read_body(body, width).columns]
        if any(pc.any(pc.not_equal(column, "")).as_py() for column in cells[len(header) :]):
            raise KinelexError(
                f"The rows of {self.path} have {width} cells but its header {len(header)}. If commas both separate "
                "cells and mark decimals, save it with semicolons."
            )
        named = {name: column for name, column in zip(header, cells, strict=False) if name}
        repeats = np.logical_and.reduce(
            [np.asarray(pc.equal(column, name)) for name, column in list(named.items())[:3]]
        )
        if repeats.any():
            raise KinelexError(
                f"{self.path} repeats its header at data row {repeats.argmax() + 1}, as logs that were joined do. "
                "Keep them as separate files, or number their episodes and remove the repeats."
            )
        return named

    def _read_body(self, body: str, width: int) -> pa.Table:
        slots, uneven = [str(i) for i in range(width)], []

        def note(row: pyarrow.csv.InvalidRow) -> str:
            uneven.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            io.BytesIO(body.encode()),
            pyarrow.csv.ReadOptions(column_names=slots, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True, invalid_row_handler=note),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(slots, pa.string())),
        )
        if uneven:
            row = uneven[0]
            remedy = "The file seems cut off." if body.rstrip().endswith(row.text) else "Complete or remove that row."
            raise KinelexError(
                f"{self.path} has rows of {width} cells, but {row.text[:60]!r} has {row.actual_columns}. {remedy}"
            )
        return table

    def _find_header(self, text: str) -> tuple[list[str], int]:
        """The names, and where the rows begin. It is the fullest row of names that is no wider than the rows."""
        stream, lines = io.StringIO(text), list[_Line]()
        for row in islice(csv.reader(stream, delimiter=self.separator, skipinitialspace=True), HEAD_ROWS):
            cells = [cell.strip() for cell in row]
            if any(cells):
                is_comment = re.match(_COMMENT, cells[0]) is not None and cells[0] != "#"
                lines.append(
                    _Line([cells[0].lstrip("# ") if is_comment else cells[0], *cells[1:]], stream.tell(), is_comment)
                )
        data = [line for line in lines if line.is_data and not line.is_comment]
        usual = Counter(len(line.cells) for line in data).most_common(1)[0][0] if data else MAX_COLUMNS + 1
        first_row = next((line.end for line in data if len(line.cells) == usual), len(text))
        above = [line for line in lines if line.end <= first_row and not line.is_data]
        if not above:
            raise KinelexError(f"{self.path} has no header row. Put a name above each column.")

        def fitness(line: _Line) -> tuple[bool, int, bool, int]:
            """Of equals, a plain row beats a comment; then the first plain row, or the last comment, wins."""
            fits = line.width == usual if line.is_comment else line.width <= usual and not _are_units(line)
            return fits, sum(map(bool, line.cells)), not line.is_comment, line.end if line.is_comment else -line.end

        header = (
            max(above, key=fitness) if data else max(above, key=lambda line: (not line.is_comment, fitness(line)[1]))
        )
        following = next((line for line in lines if line.end > header.end and not line.is_comment), None)
        if following is None or not data or not _are_units(following):
            return header.cells, header.end
        self.units = dict(zip(header.cells, following.cells, strict=False))
        return header.cells, following.end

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


def _are_units(line: _Line) -> bool:
    filled = [cell for cell in line.cells if cell]
    known = sum(re.match(UNIT, cell) is not None or cell[0] in "[(" for cell in filled)
    return not line.is_data and known > len(filled) / 2


def _spaces_as_tabs(text: str) -> str:
    """`numpy.savetxt` separates by spaces, and writes its header after "# "."""
    return re.sub(r" +", "\t", re.sub(r"(?m)^ +| +$|(?<=^#) +", "", text))


def _regularity(text: str, separator: str) -> int:
    """The share of the first rows, in fifths, that `separator` cuts into the same number of cells, two or more."""
    lines = (line for line in io.StringIO(text[:2_000_000]) if not re.match(_COMMENT, line))
    rows = islice(csv.reader(lines, delimiter=separator), HEAD_ROWS)
    widths = Counter(len(row) for row in rows if any(cell.strip(SEPARATORS + " ") for cell in row))
    return round(5 * max((count for width, count in widths.items() if width > 1), default=0) / max(widths.total(), 1))
