"""From a reader's tables to one `Dataset`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array, as_floats
from kinelex.base.errors import KinelexError, listing, reading, require_count, require_positive, same_rate, warn
from kinelex.data import columns
from kinelex.data.dataset import Dataset, checked_ends
from kinelex.data.episodes import find_episodes, find_rate
from kinelex.data.table import Recording, Table


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The user's answers to what the files leave open."""

    fps: float | None = None
    space: ActionSpace | None = None
    action: str | Sequence[str] | None = None
    state: str | Sequence[str] | None = None
    episode_column: str | None = None
    episodes: Sequence[int] | None = None


class _Rows:
    """The tables end to end, and the rows of them that make the dataset."""

    def __init__(self, tables: Sequence[Table], counts: Sequence[int]) -> None:
        self.tables, self.counts = tables, counts
        self.starts = np.cumsum([0, *counts])
        self.order: Array | None = None

    def arrange(self, values: Array) -> Array:
        return values if self.order is None else values[self.order]

    def read(self, wanted: Sequence[Sequence[str]]) -> list[Array]:
        """Each table's `wanted` columns side by side."""
        return [
            _side_by_side(table, names, _read(table, names), count)
            for table, names, count in zip(self.tables, wanted, self.counts, strict=True)
        ]

    def locate(self, rows: Array) -> Iterator[tuple[Table, Array]]:
        """Dataset rows as runs of rows within tables."""
        rows = rows if self.order is None else self.order[rows]
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        for owner, run in groupby(zip(owners, rows, strict=True), key=lambda pair: pair[0]):
            yield self.tables[owner], np.array([row for _, row in run]) - self.starts[owner]

    def frames(self, camera: str, rows: Array) -> Iterator[Array]:
        for table, local in self.locate(rows):
            with reading(table.file):
                yield from table.frames(camera, local)

    def tasks(self, rows: Array) -> list[str | None]:
        texts: list[str | None] = []
        for table, local in self.locate(rows):
            with reading(table.file):
                texts += table.tasks(local)
        return texts


def assemble(recording: Recording, name: str, choices: Choices) -> tuple[Dataset, Array]:
    """The dataset, with only its actions and episode bounds read so far; and each table's first row."""
    tables, notes = recording.tables, list(recording.notes)
    if not tables:
        raise KinelexError(f"{name} is empty: it holds no episodes.")
    layouts: dict[tuple[tuple[str, int], ...], dict[str, list[str]]] = {}
    roles = []
    for table in tables:
        if (key := tuple(table.columns.items())) not in layouts:
            wanted = {
                "action": choices.action,
                "state": choices.state,
                "episode": choices.episode_column,
                "frame": None,
                "time": None,
            }
            layouts[key] = {role: columns.find(table, role, wanted[role]) for role in wanted}
        roles.append(layouts[key])
    shared = {role for role in roles[0] if all(layout[role] for layout in layouts.values())}
    actions, ids, frames, widths = _read_actions(tables, roles, notes)
    rows = _Rows(tables, [len(block) for block in actions])
    if not (count := int(rows.starts[-1])):
        raise KinelexError(f"{name} is empty: it has no rows.")

    @cache
    def clock() -> Array | None:
        if "time" not in shared:
            return None
        blocks = [_times(table, role["time"][0]) for table, role in zip(tables, roles, strict=True)]
        return times if len(times := np.concatenate(blocks)) == count else None

    owners = np.repeat(np.cumsum([not table.continues for table in tables], dtype=np.int32), rows.counts)
    rows.order, ends = find_episodes(owners, ids, frames, clock() if frames is None else None, notes)
    for what, found in ("episodes", len(ends)), ("frames", count):
        if (claimed := recording.totals.get(what, found)) != found:
            notes.append(f"The metadata claims {claimed} {what}, but the rows hold {found}. The rows were used.")
    if choices.episodes is not None:
        bounds = np.append(0, ends)
        kept = [require_count(episode, "Each of `episodes`", 0, len(ends) - 1) for episode in choices.episodes]
        picked = np.concatenate([np.zeros(0, np.int64), *(np.arange(bounds[i], bounds[i + 1]) for i in kept)])
        rows.order, ends = rows.arrange(np.arange(count))[picked], np.diff(bounds)[kept].cumsum()

    def timestamps() -> Array | None:
        return None if (times := clock()) is None else rows.arrange(times)

    def states() -> Array | None:
        blocks = rows.read([role["state"] for role in roles]) if "state" in shared else []
        recording.release()
        if len({block.shape[1] for block in blocks if len(block)}) > 1:
            dataset.notes.append("The states differ in width between files, so they are left out.")
            return None
        return rows.arrange(_join(blocks)) if blocks else None

    fps = recording.fps if choices.fps is None else choices.fps
    if fps is None and (times := timestamps()) is not None:
        fps = find_rate(times, ends, name)
    elif fps is not None and not same_rate(require_positive(fps, "The control rate (fps)"), recording.fps or fps):
        warn(f"{name} stores a rate of {recording.fps:g} Hz, but {fps:g} Hz was given. Nothing is resampled.")
    names = columns.entry_names(widths, recording.names, "action")
    stored = recording.space if list(widths) == ["actions"] and len(recording.space or ()) == len(names) else None
    state = roles[0]["state"]
    cameras = [camera for camera in tables[0].cameras if all(camera in table.cameras for table in tables)]
    dataset = Dataset(
        rows.arrange(_join(actions)),
        ends,
        fps,
        states,
        stored or ActionSpace.named(names) if choices.space is None else _aligned(choices.space, names),
        name=name,
        state_names=recording.names.get(state[0], state) if len(state) == 1 else state,
        tasks=lambda: rows.tasks(np.append(0, ends[:-1])),
        timestamps=timestamps,
        cameras={camera: partial(rows.frames, camera) for camera in cameras},
        absent_cameras=recording.absent_cameras,
        notes=notes,
        stored_fps=recording.fps,
    )
    recording.release()
    return dataset, rows.starts[:-1]


def _read_actions(
    tables: Sequence[Table], roles: Sequence[dict[str, list[str]]], notes: list[str]
) -> tuple[list[Array], Array | None, Array | None, dict[str, int]]:
    """Each table's actions; all episode ids and frame numbers, if known; and the width of each action column."""
    actions, ids, frames = [], [], []
    files: dict[tuple[object, ...], dict[str, None]] = {}
    widths: dict[str, int] = {}
    for table, role in zip(tables, roles, strict=True):
        names = role["action"]
        if sorted(names) == sorted(roles[0]["action"]):  # the same columns in another order
            names = roles[0]["action"]
        with reading(table.file):
            values, episode, frame = table.read_rows(names, role["episode"], role["frame"])
            block = _side_by_side(table, names, values, len(values[0]))
            if episode is None and (stored := next((n for n in table.columns if n.endswith("episode_ends")), None)):
                lengths = np.diff(checked_ends(table.read([stored])[0], len(block), table.file), prepend=0)
                episode = np.repeat(np.arange(len(lengths)), lengths)
        for label in episode, frame:
            if label is not None and len(label) != len(block):
                raise KinelexError(f"{table.file} has {len(block)} actions but {len(label)} episode or frame numbers.")
        if len(block):
            widths = {name: value.size // len(block) for name, value in zip(names, values, strict=True)}
            joined = [name.lower() for name in names] if len(names) > 1 else []
            files.setdefault((f"{block.shape[1]} wide", *joined), {})[table.file] = None
        else:
            notes.append(f"{table.file} has no rows.")
        actions.append(block)
        ids.append(episode)
        frames.append(frame)
    if len(files) > 1:
        kinds = "; ".join(
            f"{listing(kind)} in {listing(files[kind], 5)}" for kind in sorted(files, key=lambda k: len(files[k]))
        )
        raise KinelexError(
            f"Episodes with different action dimensions cannot be pooled: {kinds}. Leave some out with --exclude "
            "PATTERN (exclude= in Python), or open one file."
        )
    known = any(label is not None for label in ids)
    filled = [np.full(len(block), -1) if label is None else label for block, label in zip(actions, ids, strict=True)]
    counted = [label for label in frames if label is not None]
    return actions, _join(filled) if known else None, _join(counted) if len(counted) == len(frames) else None, widths


def _read(table: Table, names: Sequence[str]) -> list[Array]:
    with reading(table.file):
        return table.read(names)


def _times(table: Table, column: str) -> Array:
    with reading(table.file):
        return table.times(column).ravel() * columns.seconds_per_tick(column)


def _side_by_side(table: Table, names: Sequence[str], values: Sequence[Array], count: int) -> Array:
    blocks = []
    for name, value in zip(names, values, strict=True):
        if len(value) != count:
            raise KinelexError(f"{table.file}: {name!r} has {len(value)} rows, but the action has {count}. Trim one.")
        block = as_floats(value, f"The values of {name!r} in {table.file}")
        blocks.append(block[:, None] if block.ndim == 1 else block)
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)


def _join(blocks: Sequence[Array]) -> Array:
    filled = [block for block in blocks if len(block)] or blocks[:1]
    return filled[0] if len(filled) == 1 else np.concatenate(filled)


def _aligned(space: ActionSpace, names: Sequence[str]) -> ActionSpace:
    """`space` in the data's order, if it uses the data's names."""
    declared = {dimension.name.lower(): dimension for dimension in space.dimensions}
    if sorted(declared) == sorted(name.lower() for name in names):
        return ActionSpace([declared[name.lower()] for name in names], space.scene)
    for dimension, name in zip(space.dimensions, names, strict=False):
        if len(space) == len(names) and name.lower() in declared and name.lower() != dimension.name.lower():
            raise KinelexError(
                f"The action space lists {dimension.name!r} where the data has {name!r}. Use the data's names: "
                f"{listing(names, 50)}."
            )
    return space
