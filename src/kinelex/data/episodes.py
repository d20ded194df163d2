"""Where episodes begin and end, and how fast their clock ticks."""

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError

MAX_FPS = 5000
SORTED = "The rows were out of order, and were sorted by episode and frame."


def find_episodes(
    tables: Array, ids: Array | None, frames: Array | None, times: Array | None, notes: list[str]
) -> tuple[Array | None, Array]:
    """The order that the rows belong in (`None` if they are in it), and the episodes' ends in that order.

    Each argument has one value a row; `tables` numbers the file or group that the row came from.
    """
    new_table = tables[1:] != tables[:-1]
    clock = times if frames is None else frames
    if ids is None:
        restarts = np.zeros_like(new_table) if clock is None else _restarts(clock) & ~new_table
        if restarts.any():
            notes.append(f"There is no episode column, so episodes were cut at the {restarts.sum()} clock restarts.")
        return None, _ends(new_table | restarts)
    if ids.dtype.kind not in "iub":
        _, first, ids = np.unique(ids.astype(str), return_index=True, return_inverse=True)
        ids = first[ids]
    # An episode goes on into the next file only if its clock does.
    cuts = (ids[1:] != ids[:-1]) | (new_table if clock is None else new_table & (clock[1:] <= clock[:-1]))
    starts = np.append(0, np.flatnonzero(cuts) + 1)
    scattered = len(set(zip(tables[starts].tolist(), ids[starts].tolist(), strict=True))) < len(starts)
    order = None
    if scattered or (frames is not None and (~cuts & (frames[1:] <= frames[:-1])).any()):
        clock = np.arange(len(ids)) if clock is None else clock
        order = np.lexsort((clock, ids))
        cuts = np.diff(ids[order]) != 0
        if (~cuts & (np.diff(clock[order]) == 0) & (np.diff(tables[order]) != 0)).any():  # each file counts from zero
            order = np.lexsort((clock, ids, tables))
            cuts = (np.diff(ids[order]) != 0) | (np.diff(tables[order]) != 0)
        notes.append(SORTED)
    if frames is not None:
        ordered = frames if order is None else frames[order]
        steps = np.diff(ordered)
        if (twice := ~cuts & (steps == 0)).any():
            raise KinelexError(
                f"One episode has two rows for frame {ordered[twice.argmax()]:g}. Remove the duplicate rows, or give "
                "each episode its own number."
            )
        if (gaps := int((~cuts & (steps != 1)).sum())) and gaps < len(steps) / 2:
            notes.append(f"Frame numbers skip in {gaps} places: rows are missing, and chunks span the gaps.")
    return order, _ends(cuts)


def find_rate(times: Array, ends: Array, where: str) -> float | None:
    """The rate in Hz that the timestamps show, dropped frames aside."""
    steps = np.delete(np.diff(times.astype(np.float64)), ends[:-1] - 1)
    steps = steps[np.isfinite(steps)]
    few = np.sort(steps[spread_indices(len(steps), 999)])
    if not few.size or (usual := few[(len(few) - 1) // 2]) <= 0:
        return None
    rate = 1 / steps[abs(steps - usual) <= 0.5 * usual].mean()
    if not 1 < rate <= MAX_FPS:
        raise KinelexError(
            f"The timestamps of {where} step by {usual:g}: that is {rate:.4g} Hz if they are seconds, "
            f"{1e3 * rate:.4g} Hz "
            f"if milliseconds, {1e9 * rate:.4g} Hz if nanoseconds. Give the rate with --fps (fps= in Python)."
        )
    return float(round(rate) if abs(rate - round(rate)) < 5e-4 * rate else round(rate, 3))


def _restarts(clock: Array) -> Array:
    """Where the clock falls back by more than jitter would."""
    steps = np.diff(clock.astype(np.float64))
    return np.asarray(steps < -0.99 * np.median(abs(steps))) if steps.size else steps < 0


def _ends(cuts: Array) -> Array:
    return np.append(np.flatnonzero(cuts) + 1, len(cuts) + 1)
