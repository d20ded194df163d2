"""Whatever marks episodes in one table, as one value a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kinelex.base.arrays import Array, run_starts
from kinelex.base.errors import KinelexError
from kinelex.data import names
from kinelex.data.columns import Roles
from kinelex.data.dataset import checked_ends
from kinelex.data.names import leaf, plain
from kinelex.data.table import Table

JITTER_TICKS = 3
"""A clock that falls back by more than this, or to its very start, has restarted."""


class Marks(NamedTuple):
    """Each is (rows,), or `None` where the table has no such column."""

    ids: Array | None = None
    """The same within an episode. Lengths and bounds give each row its episode's position."""
    first: Array | None = None
    last: Array | None = None
    """True on the rows that begin, and that end, an episode."""
    frames: Array | None = None
    times: Array | None = None
    """In seconds."""

    def take(self, rows: Array) -> Marks:
        return Marks(*(None if values is None else values[rows] for values in self))


def read_marks(table: Table, columns: Mapping[str, Array], count: int, *, chosen: bool) -> Marks:
    """Tell ids, flags and bounds apart. `chosen` columns were named by the user, so their values decide."""
    ids, bounds, first, last = [], [], [], []
    for name, stored in columns.items():
        values, word = per_row(_starts_of_ranges(stored), count, table.file, name, whole=False), leaf(name)
        is_id = names.EPISODE_ID.fullmatch(word) is not None
        is_flag = (chosen or not is_id) and len(values) == count and _is_binary(values)
        if len(values) != count:
            if chosen or names.BOUNDS.fullmatch(word):
                bounds.append(_positions(values, count, table.file, name))
            elif is_id and len(values) > max(1, count // 2):
                raise KinelexError(f"{table.file} has {count} actions but {len(values)} values of {name!r}. Trim one.")
        elif is_flag and (names.START_FLAG.fullmatch(word) or "start" in word):
            first.append(values != 0)
        elif is_flag and (names.END_FLAG.fullmatch(plain(name)) or "end" in word.split("_")[-1][:3]):
            last.append(values != 0)
        elif is_flag and chosen and _isolated(values):
            (first if values[0] and not values[-1] else last).append(values != 0)
        elif names.LENGTHS.fullmatch(word) and (found := _repeated_lengths(values)) is not None:
            bounds.append(found)
        elif chosen and _restarting(values):
            first.append(values == values[0])
        elif chosen or is_id:
            ids.append(_labels(values, table.file, name))
        elif (
            names.BOUNDS.fullmatch(word) and word != "indices" and (found := _try_positions(values, count)) is not None
        ):
            bounds.append(found)
    labels = _combined(ids + bounds) if ids or bounds else None
    if labels is not None and not chosen:
        return Marks(labels)
    ends = np.any(last, 0) if last else None
    if ends is not None and not chosen and (ends[:-2] & ends[1:-1] & ~ends[2:]).any():
        raise KinelexError(
            f"{table.file}: the end flag ({', '.join(columns)}) stays up for several rows, which could be one ending "
            f"or several short episodes. Give --episode-column {next(iter(columns))} to end an episode where it drops."
        )
    if ends is not None:
        ends[:-1] &= ~ends[1:]
    return Marks(labels, np.any(first, 0) if first else None, ends)


def per_row(values: Array, count: int, file: str, name: str, *, whole: bool = True) -> Array:
    """A column of single values as (rows,), without the row of a final observation."""
    if values.ndim > 1 and values.size != len(values):
        raise KinelexError(f"{file}: {name!r} has shape {values.shape}, but should hold one value a row. Rename it.")
    values = values.ravel()
    if whole and len(values) not in (count, count + 1):
        raise KinelexError(f"{file} has {count} actions but {len(values)} values of {name!r}. Trim one.")
    return values[:count] if len(values) == count + 1 else values


def ticks_evenly(values: Array) -> bool:
    """Whether four steps in five are about the same, and forwards."""
    steps = np.diff(values.astype(np.float64))
    return not len(steps) or bool(np.mean(abs(steps - (tick := np.median(steps))) < tick / 2) >= 0.8)


def require_no_other_mark(table: Table, roles: Roles, starts: Array, count: int, *, alone: bool) -> None:
    """Refuse an unused column that would cut the table elsewhere than at `starts`.

    Any column may do so in a table that is `alone` and uncut. Otherwise its name must hint at it, and more plainly if
    the table has marks.
    """
    for name in roles.unused(table.columns):
        column, word = table.columns[name], plain(name)
        is_flag = names.END_FLAG.fullmatch(word) or names.START_FLAG.fullmatch(word)
        hinted = bool(is_flag or (names.LIKELY_MARK if roles.marks else names.MAY_MARK).search(word))
        suspect = hinted or (alone and len(starts) == 1 and not roles.marks and not names.OUTCOME.search(word))
        shaped = column.is_scalar or (hinted and column.shape == (2,))
        if suspect and shaped and column.kind in ("number", "text") and table.length(name):
            try:
                values = _starts_of_ranges(table.read([name])[0])
            except KinelexError:  # a column that is not needed need not be tidy
                continue
            if values.size != len(values) or (is_flag and not _isolated(values.ravel())):
                continue
            if not np.isin(_implied_starts(values.ravel(), count, hinted), starts).all():
                raise KinelexError(
                    f"{table.file}: the column {name!r} looks as if it marks episodes. Give --episode-column "
                    f"'{','.join([*roles.marks, name])}' if it does, or --episode-column '{','.join(roles.marks)}' if "
                    "not (episode_column= in Python)."
                )


def _starts_of_ranges(values: Array) -> Array:
    """Pairs of a first and a last row give the first. Other values stay as they are."""
    if values.shape[1:] == (2,) and values.dtype.kind in "iu" and np.isin(values[1:, 0] - values[:-1, 1], (0, 1)).all():
        return values[:, 0]
    return values


def _repeated_lengths(values: Array) -> Array | None:
    """Each row's episode, if each row holds the length of its episode."""
    starts = run_starts(values)
    runs, lengths = np.diff(starts, append=len(values)), values[starts]
    if values.dtype.kind not in "fiu" or not (lengths >= 1).all() or (runs % lengths).any():
        return None
    return _try_positions(lengths.repeat((runs // lengths).astype(np.int64)), len(values), "lengths")


def _implied_starts(values: Array, count: int, hinted: bool) -> Array:
    """Where episodes would start if `values` marked them."""
    none = np.zeros(0, np.int64)
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        steps = np.diff(values)
        is_clock = len(values) == count > 1 and ticks_evenly(values)
        return np.flatnonzero(steps < -JITTER_TICKS * np.median(steps)) + 1 if is_clock else none
    if len(values) != count:
        positions = _try_positions(values, count)
        return none if positions is None else np.flatnonzero(np.diff(positions)) + 1
    if _is_binary(values) and _isolated(values) and (hinted or values[0] or values[-1]):
        raised = np.flatnonzero(values)
        return raised if values[0] and not values[-1] else raised[raised < count - 1] + 1
    if _restarting(values):
        return np.flatnonzero(values == values[0])
    starts = run_starts(values)
    long_runs = np.median(np.diff(starts, append=count)) >= 2
    return starts if long_runs and (hinted or len(set(values[starts].tolist())) == len(starts)) else none


def _is_binary(values: Array) -> bool:
    return values.dtype.kind in "fiub" and bool(((values == 0) | (values == 1)).all())


def _isolated(flags: Array) -> bool:
    return bool(flags.any() and not ((flags[1:] != 0) & (flags[:-1] != 0)).any())


def _restarting(values: Array) -> bool:
    """Whether `values` count up, and fall back to their start."""
    if values.dtype.kind not in "fiu":
        return False
    counts_up, restarts = np.diff(values.astype(np.float64)) == 1, values[1:] == values[0]
    return bool((counts_up | restarts).all() and restarts.any() and counts_up.sum() > restarts.sum())


def _labels(values: Array, file: str, name: str) -> Array:
    """Whole numbers as they are; text in one letter case."""
    if values.dtype.kind in "iub":
        return values.astype(np.int64, copy=False)
    if values.dtype.kind == "f":
        if np.isnan(values).any():
            raise KinelexError(f"{file}: the column {name} has empty cells. Give every row its episode.")
        return values
    starts = run_starts(values)
    texts = [str(value or "").lower() for value in values[starts]]
    if "" in texts:
        raise KinelexError(f"{file}: the column {name} has empty cells. Give every row its episode.")
    return np.repeat(texts, np.diff(starts, append=len(values)))


def _combined(labels: list[Array]) -> Array:
    if len(labels) == 1:
        return labels[0]
    codes = np.column_stack([np.unique(values, return_inverse=True)[1] for values in labels])
    return np.asarray(np.unique(codes, axis=0, return_inverse=True)[1].ravel())


def _positions(values: Array, count: int, file: str, name: str) -> Array:
    if (positions := _try_positions(values, count, leaf(name))) is None:
        if "end" in leaf(name):
            checked_ends(values, count, file)
        raise KinelexError(
            f"{file}: {name!r} is {np.array2string(values, threshold=12)}, which does not cut its {count} rows into "
            "episodes. Correct it, or give --episode-column '' if it is something else."
        )
    return positions


def _try_positions(values: Array, count: int, word: str = "") -> Array | None:
    """Each row's episode, if `values` are the episodes' lengths, ends or starts. `word` is the column's name."""
    if values.dtype.kind not in "fiu" or (values % 1 != 0).any():
        return None
    numbers = values.astype(np.int64)
    readings = []
    if "end" not in word and "start" not in word and word != "indices":
        readings.append(numbers.cumsum())
    if "len" not in word and "start" not in word:
        readings += [numbers, numbers + 1] if word != "indices" else [numbers]
    if word == "indices" or ("len" not in word and "end" not in word and numbers[:1].tolist() == [0]):
        readings.append(np.append(numbers, count))
    for ends in readings:
        lengths = np.diff(np.trim_zeros(ends, "f"), prepend=0)
        if len(lengths) and ends[-1] == count and (lengths > 0).all():
            return np.repeat(np.arange(len(lengths)), lengths)
    return None
