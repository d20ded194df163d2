"""Where episodes begin and end, and how fast their clock ticks. This is the one place that cuts and orders rows."""

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError
from kinelex.data.marks import JITTER_TICKS, Marks, ticks_evenly

MAX_FPS = 5000
PAUSE_SECONDS, PAUSE_TICKS = 2.0, 20
"""A gap in the clock that is longer than both ends an episode."""
SORTED = "The rows were out of order, and were sorted by episode and frame."


def find_episodes(tables: Array, marks: Marks, where: str, notes: list[str]) -> tuple[Array | None, Array]:
    """The order that the rows belong in (`None` if they are in it), and the episodes' ends in that order.

    `tables` (rows,) numbers the file or group that each row came from.
    """
    clocks = [clock for clock in (marks.frames, marks.times) if clock is not None]
    if any(clock.dtype.kind == "f" and np.isinf(clock).any() for clock in clocks):
        raise KinelexError(f"The clock of {where} has an infinite value. Correct it, or leave that cell empty.")
    if marks.ids is not None and marks.ids.dtype.kind not in "iub":
        _, firsts, codes = np.unique(marks.ids, return_index=True, return_inverse=True)
        marks = marks._replace(ids=codes if marks.ids.dtype.kind == "f" else firsts[codes])
    order = _file_order(tables, marks, where)
    if order is not None:
        tables, marks = tables[order], marks.take(order)
    cuts = _cuts(tables, marks, notes)
    clock = _clock(marks)
    if clock is not None and (~cuts & (clock[1:] < clock[:-1])).any():  # neighbours that changed places
        within = np.lexsort((clock, np.append(0, cuts.cumsum())))
        order, marks = within if order is None else order[within], marks.take(within)
    if order is not None:
        notes.append(SORTED)
    if marks.frames is not None:
        _check_frames(marks.frames, cuts, where, notes)
    return order, np.append(np.flatnonzero(cuts) + 1, len(cuts) + 1)


def find_rate(times: Array, ends: Array, where: str) -> float | None:
    """The rate in Hz that the timestamps show, dropped frames aside."""
    steps = np.diff(times)
    steps[ends[:-1] - 1] = np.nan  # between episodes
    steps = steps[np.isfinite(steps)]
    few = np.sort(steps[spread_indices(len(steps), 999)])
    if not few.size or (usual := few[(len(few) - 1) // 2]) <= 0:
        return None
    rate = 1 / steps[abs(steps - usual) <= 0.5 * usual].mean()
    if not 1 < rate <= MAX_FPS:
        raise KinelexError(
            f"The timestamps of {where} step by {usual:g}: that is {rate:.4g} Hz if they are seconds, "
            f"{1e3 * rate:.4g} Hz if milliseconds, {1e9 * rate:.4g} Hz if nanoseconds. "
            "Give the rate with --fps (fps= in Python)."
        )
    return float(round(rate) if abs(rate - round(rate)) < 5e-4 * rate else round(rate, 3))


def _clock(marks: Marks) -> Array | None:
    return marks.times if marks.frames is None else marks.frames


def _tick(steps: Array) -> float:
    """The usual size of a step."""
    sample = abs(steps[spread_indices(len(steps), 999)])
    sizes = np.sort(sample[sample > 0])
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 1.0


def _cuts(tables: Array, marks: Marks, notes: list[str]) -> Array:
    """(rows - 1,), true after the last row of each episode."""
    new_table, clock = tables[1:] != tables[:-1], _clock(marks)
    if marks.ids is None:
        cuts = new_table.copy()
    else:
        cuts = marks.ids[1:] != marks.ids[:-1]
        if (shared := new_table & ~cuts).any():  # an episode goes on into the next file only if its clock does
            steps = np.zeros(len(cuts)) if clock is None else np.diff(clock)
            cuts |= shared & ~((steps > 0) & (steps <= JITTER_TICKS * _tick(steps)))
    if marks.first is not None:
        cuts |= marks.first[1:]
    if marks.last is not None:
        cuts |= marks.last[:-1]
    marked = np.count_nonzero(cuts)
    for values in marks.frames, marks.times:
        if values is not None:
            cuts |= _clock_breaks(values, cuts, pauses=values is marks.times)
    if added := np.count_nonzero(cuts) - marked:
        notes.append(f"Episodes were cut at {added} places where the clock restarts or pauses.")
    return np.asarray(cuts)


def _clock_breaks(clock: Array, cuts: Array, *, pauses: bool) -> Array:
    steps = np.diff(clock)
    steps[cuts] = 0
    if steps.min(initial=0) >= 0 and not (pauses and steps.max(initial=0) > PAUSE_SECONDS):
        return cuts
    tick = _tick(steps)
    at_start = clock[1:] < np.nanmin(clock) + tick / 2
    restarts = (steps < -JITTER_TICKS * tick) | ((steps < -tick / 2) & at_start)
    return np.asarray(restarts | (pauses & (steps > max(PAUSE_SECONDS, PAUSE_TICKS * tick))))


def _file_order(tables: Array, marks: Marks, where: str) -> Array | None:
    """The order of rows that were saved shuffled or newest first; `None` for those that were saved as recorded."""
    if (clock := _clock(marks)) is None or len(clock) < 2:
        return None
    ids = tables if marks.ids is None else marks.ids
    together = (ids[1:] == ids[:-1]) & (tables[1:] == tables[:-1])
    starts = np.append(0, np.flatnonzero(~together) + 1)
    scattered = len(set(zip(tables[starts].tolist(), ids[starts].tolist(), strict=True))) < len(starts)
    steps = np.diff(clock)
    falls = together & (steps < 0)
    if not scattered and not falls.any():
        return None
    if marks.frames is not None and (order := _by_frame_number(tables, ids, clock)) is not None:
        return order
    mostly_falls = falls.sum() > 1.5 * np.count_nonzero(together & (steps > 0))
    if mostly_falls and ticks_evenly(-steps[falls].cumsum()):
        return _reversed(tables, ids, starts)
    rising_runs = np.diff(np.flatnonzero(~together | falls), prepend=-1, append=len(steps))
    only_restarts = not scattered and (clock[1:][falls] == clock.min()).all()
    if np.median(rising_runs) > 2.5 or only_restarts:  # shuffled rows rise for two rows at a time, on average
        return None
    return _unshuffled(tables, ids, clock, where)


def _by_frame_number(tables: Array, ids: Array, frames: Array) -> Array | None:
    """The sorted order, if no frame is missing and none is there twice: it is then the only one."""
    for keys in (ids,), (ids, tables):  # each file may count its episodes from zero
        order = np.lexsort((frames, *keys))
        same = np.all([np.diff(key[order]) == 0 for key in keys], 0)
        if (np.diff(frames[order])[same] == 1).all():
            return order
    return None


def _reversed(tables: Array, ids: Array, starts: Array) -> Array:
    """Each run of rows backwards; and the runs too, unless their ids rise."""
    rows = np.arange(len(ids))
    runs = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(ids)))
    rising = (np.diff(ids[starts])[np.diff(tables[starts]) == 0] > 0).all()
    return np.lexsort((-rows, runs) if rising else (-rows, tables))


def _unshuffled(tables: Array, ids: Array, clock: Array, where: str) -> Array:
    order = np.lexsort((clock, ids, tables))
    same = (np.diff(ids[order]) == 0) & (np.diff(tables[order]) == 0)
    steps = np.diff(clock[order])[same]
    if (steps < 0.2 * np.mean(np.minimum(steps, 2 * np.quantile(steps, 0.9)))).any() or not steps.any():
        raise KinelexError(
            f"The rows of {where} are out of order, and sorting them by episode and clock would mix several "
            "demonstrations. Save them as they were recorded, or give each episode its own number."
        )
    return order


def _check_frames(frames: Array, cuts: Array, where: str, notes: list[str]) -> None:
    steps = np.diff(frames)
    if not (odd := ~cuts & (steps != 1)).any():
        return
    if (twice := odd & (steps == 0)).any():
        raise KinelexError(
            f"One episode of {where} has two rows for frame {frames[twice.argmax()]:g}. Remove the duplicate rows, or "
            "give each episode its own number."
        )
    if (gaps := int(odd.sum())) < len(steps) / 2:
        notes.append(f"Frame numbers skip in {gaps} places: rows are missing, and chunks span the gaps.")
