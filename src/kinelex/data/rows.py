"""The tables end to end, and the rows of them that make the dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kinelex.base.arrays import Array, as_floats, run_starts
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.data import names
from kinelex.data.columns import Roles, entry_names, require_width
from kinelex.data.marks import per_row, ticks_evenly
from kinelex.data.table import Table


class Block(NamedTuple):
    """Some columns of one table, side by side."""

    file: str
    values: Array
    entries: list[str]
    """The name of each number in a row."""


@dataclass
class Rows:
    """Reads what goes with each action, in the dataset's order.

    Attributes:
        counts: The actions in each table.
        stored_ends: Where episodes end among all rows, in the order that the files have them.
        order: The rows that make the dataset; `None` for all, as they are.
    """

    tables: Sequence[Table]
    roles: Sequence[Roles]
    counts: Sequence[int]
    stored_ends: Array
    order: Array | None = None

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0, *self.counts])

    def arrange(self, values: Array) -> Array:
        return values if self.order is None else values[self.order]

    def locate(self, rows: Array) -> Iterator[tuple[int, Array]]:
        """Dataset rows as runs of rows within tables, each with its table's position."""
        rows = rows if self.order is None else self.order[rows]
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(owners)) + 1) if len(rows) else ():
            yield int(owners[run[0]]), rows[run] - self.starts[owners[run[0]]]

    def observed(self, i: int, name: str, length: int, rows: Array) -> Array:
        """Where a column of `length` rows in table `i` holds what was seen at `rows`.

        Gym-style logs keep each episode's final observation, which no action follows.
        """
        count, ends = self.counts[i], self.ends_in(i)
        if length == count:
            return rows
        if length == count + len(ends):
            return np.asarray(rows + np.searchsorted(ends, rows, side="right"))
        raise KinelexError(
            f"{self.tables[i].file}: {name!r} has {length} rows, for {count} actions in {len(ends)} episodes. "
            "Expected as many, or one more an episode. Trim it, or leave it out with --state."
        )

    def states(self) -> list[Block]:
        blocks = []
        for i, (table, roles) in enumerate(zip(self.tables, self.roles, strict=True)):
            if not self.counts[i]:
                continue
            require_columns_fit(table, roles.state, "state")
            with reading(table.file):
                columns = table.read(roles.state)
            for k, (name, values) in enumerate(zip(roles.state, columns, strict=True)):
                if len(values) != self.counts[i]:
                    columns[k] = values[self.observed(i, name, len(values), np.arange(self.counts[i]))]
            blocks.append(side_by_side(table, roles.state, columns, "state"))
        return blocks

    def times(self) -> Array | None:
        """(N,), in seconds."""
        if not all(roles.time for roles in self.roles):
            return None
        blocks = []
        for table, roles, count in zip(self.tables, self.roles, self.counts, strict=True):
            with reading(table.file):
                times = seconds(table, roles.time[0], table.read(roles.time)[0], count)
            if times is not None:
                blocks.append(times)
            elif count:
                return None
        return self.arrange(np.concatenate(blocks))

    def tasks(self, ends: Array) -> Array:
        """(N,): each frame's task text or `None`. A text holds until the next, within its episode."""
        texts = self.arrange(np.concatenate([self._tasks_in(i) for i in range(len(self.tables))]))
        stated = texts != None  # noqa: E711
        if stated.all() or not stated.any():
            return texts
        stated[np.append(0, ends[:-1])] = True
        return np.asarray(texts[np.maximum.accumulate(np.where(stated, np.arange(len(texts)), 0))])

    def ends_in(self, i: int) -> Array:
        first, last = np.searchsorted(self.stored_ends, self.starts[i : i + 2], side="right")
        return np.asarray(self.stored_ends[first:last] - self.starts[i])

    def _tasks_in(self, i: int) -> Array:
        table, count, ends = self.tables[i], self.counts[i], self.ends_in(i)
        column = next(iter(self.roles[i].task), None)
        with reading(table.file):
            stored = np.asarray(table.tasks(column) if count else None)
        if stored.size == 1 or (stored.ndim == 2 and len(stored) == 1):
            return np.full(count, _text(stored.ravel(), table.file), object)
        stored = stored.reshape(len(stored), -1)
        if len(stored) == len(ends) != count:
            stored = stored.repeat(np.diff(ends, prepend=0), axis=0)
        stored = stored[self.observed(i, column or "task", len(stored), np.arange(count))]
        runs = run_starts(stored)
        return np.array([_text(row, table.file) for row in stored[runs]], object).repeat(np.diff(runs, append=count))


def require_columns_fit(table: Table, chosen: Sequence[str], role: str) -> None:
    """Refuse, before reading, columns whose stated shapes are too wide."""
    require_width(sum(abs(int(np.prod(table.columns[name].shape))) for name in chosen), table.file, role)


def side_by_side(table: Table, chosen: Sequence[str], columns: Sequence[Array], role: str) -> Block:
    parts = {}
    for name, values in zip(chosen, columns, strict=True):
        if len(values) != len(columns[0]):
            raise KinelexError(
                f"{table.file}: {name!r} has {len(values)} rows, but {chosen[0]!r} has {len(columns[0])}. Trim one."
            )
        numbers = as_floats(values, f"The values of {name!r} in {table.file}")
        parts[name] = numbers if numbers.ndim == 2 else numbers.reshape(len(numbers), numbers[:1].size)
    entries = entry_names({name: part.shape[1] for name, part in parts.items()}, table.names, role)
    require_width(len(entries), table.file, role)
    return Block(table.file, parts[chosen[0]] if len(parts) == 1 else np.hstack(list(parts.values())), entries)


def pooled(blocks: Sequence[Block], what: str) -> Block:
    """The blocks end to end. Their numbers are matched by name, and take the first block's order."""
    first = blocks[0]
    if all(block.entries == first.entries for block in blocks):
        return first if len(blocks) == 1 else first._replace(values=np.concatenate([b.values for b in blocks]))
    kinds: dict[tuple[str, ...], dict[str, None]] = {}
    for block in blocks:
        kinds.setdefault(tuple(sorted(map(str.lower, block.entries))), {})[block.file] = None
    if len(kinds) > 1:
        common = set.intersection(*map(set, kinds))
        same_width = len({len(kind) for kind in kinds}) == 1
        described = "; ".join(
            f"{listing(sorted(set(kind) - common)) if same_width else f'{len(kind)} wide'} in {listing(files, 5)}"
            for kind, files in sorted(kinds.items(), key=lambda item: len(item[1]))
        )
        raise KinelexError(
            f"Episodes with different {what} dimensions cannot be pooled: {described}. Leave some out with --exclude "
            "PATTERN (exclude= in Python), or open one file."
        )
    places = ([list(map(str.lower, b.entries)).index(entry.lower()) for entry in first.entries] for b in blocks)
    return first._replace(values=np.concatenate([b.values[:, order] for b, order in zip(blocks, places, strict=True)]))


def seconds(table: Table, column: str, values: Array, count: int) -> Array | None:
    """A clock column (rows,) in seconds; `None` if it does not have one value a row.

    The time of something, such as `action_time`, may be a duration. It is a clock only if it ticks evenly.
    """
    if values.size not in (count, count + 1) or not count:
        return None
    ticks = per_row(values, count, table.file, column).astype(np.float64)
    if not names.TIME.fullmatch(names.plain(column)) and not ticks_evenly(ticks):
        return None
    if table.columns[column].kind == "time":
        return ticks
    since_1970 = [unit for unit in (1e-3, 1e-6, 1e-9) if 1e9 < ticks[0] * unit < 4e9]
    ticks *= since_1970[0] if since_1970 else names.seconds_per_tick(column)
    return ticks


def _text(row: Array, file: str) -> str | None:
    """One task: a string, or its UTF-8 bytes as a string or as zero-padded numbers."""
    value: Any = bytes(row.astype(np.uint8)) if row.dtype.kind in "iu" else row.tolist()[0]
    try:
        text = value.rstrip(b"\0").decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise KinelexError(f"{file}: the task text {value[:40]!r} is not UTF-8. Save it as that.") from error
    return text if isinstance(text, str) and text.strip() else None
