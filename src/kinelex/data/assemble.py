"""From a reader's tables to one `Dataset`."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading, require_count, require_positive, same_rate, warn
from kinelex.data.cameras import Survey, survey
from kinelex.data.columns import Choices, Roles, assign_roles
from kinelex.data.dataset import Camera, Dataset
from kinelex.data.episodes import find_episodes, find_rate
from kinelex.data.marks import Marks, per_row, read_marks, require_no_other_mark
from kinelex.data.rows import Block, Rows, pooled, require_columns_fit, seconds, side_by_side
from kinelex.data.table import Recording, Table


def assemble(recording: Recording, name: str, choices: Choices) -> tuple[Dataset, Array]:
    """The dataset, with only its actions and episode bounds read so far; and each table's first row in it."""
    tables, notes = recording.tables, list(recording.notes)
    if not tables:
        raise KinelexError(f"{name} is empty: it holds no episodes.")
    roles = _assign(recording, choices)
    pairs = zip(tables, roles, strict=True)
    blocks, marks = zip(*(_read(table, own, choices, recording.even_clock) for table, own in pairs), strict=True)
    counts = [len(block.values) for block in blocks]
    notes += [f"{table.file} has no rows." for table, count in zip(tables, counts, strict=True) if not count]
    if not any(counts):
        raise KinelexError(f"{name} is empty: it has no rows.")
    actions = pooled([block for block in blocks if len(block.values)], "action")
    joined = _joined([own for own, count in zip(marks, counts, strict=True) if count], [c for c in counts if c])
    owners = np.cumsum([not table.continues for table in tables], dtype=np.int32).repeat(counts)
    order, ends = find_episodes(owners, joined, name, notes)
    rows = Rows(tables, roles, counts, ends, order)
    if choices.episode_column is None and "episode" not in recording.defaults and order is None:
        _require_no_other_marks(rows, marks)
    ends = _drop_final_observations(rows, actions.values, ends, notes)
    for what, found in ("episodes", len(ends)), ("frames", int(ends[-1])):
        if (claimed := recording.totals.get(what, found)) != found:
            notes.append(f"The metadata claims {claimed} {what}, but the rows hold {found}. The rows were used.")
    table_starts = rows.starts[:-1]
    if order is None and rows.order is not None:  # final observations were dropped
        table_starts = np.searchsorted(rows.order, table_starts)
    if choices.episodes is not None:
        ends = _select(rows, ends, choices.episodes)
    absent = list(recording.absent_cameras)

    @cache
    def timestamps() -> Array | None:
        return rows.times() if joined.times is None else rows.arrange(joined.times)

    @cache
    def state() -> Block | None:
        found = _states(rows, notes)
        recording.release()
        return found

    def states() -> Array | None:
        return None if (found := state()) is None else found.values

    def state_names() -> list[str]:
        return [] if (found := state()) is None else found.entries

    @cache
    def surveyed() -> Survey:
        result = survey(rows, int(ends[-1]), swap_colours=choices.swap_colours)
        absent.extend(result.absent)
        notes.extend(result.notes)
        return result

    def cameras() -> dict[str, Camera]:
        return surveyed().working

    def columns() -> dict[str, str]:
        uses: dict[str, str] = {}
        for table, own in {id(own): (table, own) for table, own in zip(tables, roles, strict=True)}.values():
            uses |= own.uses(table.columns)
        problems = surveyed().problems | dict.fromkeys(recording.absent_cameras, "its videos are absent")
        if state() is None:
            problems |= {column: "not all files have it alike" for column, use in uses.items() if use == "state"}
        return uses | {column: f"not used: {problem}" for column, problem in problems.items()}

    dataset = Dataset(
        rows.arrange(actions.values),
        ends,
        _rate(recording.fps, choices.fps, timestamps, ends, name),
        states,
        _space(recording, roles[0], actions.entries, choices),
        name=name,
        state_names=state_names,
        tasks=lambda: rows.tasks(ends),
        timestamps=timestamps,
        cameras=cameras,
        absent_cameras=absent,
        notes=notes,
        stored_fps=recording.fps,
        columns=columns,
    )
    recording.release()
    return dataset, table_starts


def _assign(recording: Recording, choices: Choices) -> list[Roles]:
    """Each table's roles. Tables with the same columns share them."""
    known: dict[object, Roles] = {}
    roles = []
    for table in recording.tables:
        if (key := (table.whole, *table.columns.items())) not in known:
            with reading(table.file):
                known[key] = assign_roles(table, choices, recording.defaults)
            require_columns_fit(table, known[key].action, "action")
        roles.append(known[key])
    return roles


def _read(table: Table, roles: Roles, choices: Choices, even_clock: bool) -> tuple[Block, Marks]:
    """The actions and all that marks their episodes, in one pass."""
    clock = [] if even_clock and roles.frame else roles.time
    wanted = list(dict.fromkeys([*roles.action, *roles.marks, *roles.frame, *clock]))
    with reading(table.file):
        table.align(roles.action, [*roles.state, *roles.marks, *roles.cameras])
        values = dict(zip(wanted, table.read(wanted), strict=True))
    block = side_by_side(table, roles.action, [values[name] for name in roles.action], "action")
    count, chosen = len(block.values), choices.episode_column is not None
    marks = read_marks(table, {name: values[name] for name in roles.marks}, count, chosen=chosen) if count else Marks()
    frames = next((values[name] for name in roles.frame if values[name].size in (count, count + 1)), None)
    if frames is not None:
        frames = per_row(frames, count, table.file, roles.frame[0])
        frames = frames if frames.dtype.kind in "if" else frames.astype(np.int64)
    times = seconds(table, clock[0], values[clock[0]], count) if clock else None
    return block, marks._replace(frames=frames, times=times)


def _joined(marks: Sequence[Marks], counts: Sequence[int]) -> Marks:
    """All tables' marks end to end. A clock counts only if every table has it."""
    if len(marks) == 1:
        return marks[0]
    fills = Marks(ids=np.array(-1), first=np.array(False), last=np.array(False))
    fields: list[Array | None] = []
    for parts, fill in zip(zip(*marks, strict=True), fills, strict=True):
        lacking = sum(part is None for part in parts)
        if lacking == len(parts) or (lacking and fill is None):
            fields.append(None)
        else:
            filled = [np.full(n, fill) if part is None else part for part, n in zip(parts, counts, strict=True)]
            fields.append(np.concatenate(filled))
    return Marks(*fields)


def _require_no_other_marks(rows: Rows, marks: Sequence[Marks]) -> None:
    alone = len({table.file for table in rows.tables}) == 1
    for i, (table, own) in enumerate(zip(rows.tables, marks, strict=True)):
        numbered = own.ids is not None and own.frames is not None
        if rows.counts[i] and not table.whole and not numbered:
            starts = np.append(0, rows.ends_in(i)[:-1])
            with reading(table.file):
                require_no_other_mark(table, rows.roles[i], starts, rows.counts[i], alone=alone)


def _drop_final_observations(rows: Rows, actions: Array, ends: Array, notes: list[str]) -> Array:
    """A table keeps a Gym-style final observation as a row without an action. Returns the ends without those rows."""
    last_rows = ends - 1 if rows.order is None else rows.order[ends - 1]
    empty = np.isnan(actions[last_rows]).all(1)
    if not empty.any() or not empty[:-1].all() or (np.diff(ends, prepend=0)[empty] < 2).any():
        return ends
    rows.order = np.delete(rows.arrange(np.arange(len(actions))), ends[empty] - 1)
    notes.append("The last row of each episode has no action: it holds a final observation, and is left out.")
    return np.asarray(ends - empty.cumsum())


def _select(rows: Rows, ends: Array, episodes: Sequence[int]) -> Array:
    """Keep only `episodes` among `rows`, and return their ends."""
    bounds = np.append(0, ends)
    kept = [require_count(episode, "Each of `episodes`", 0, len(ends) - 1) for episode in episodes]
    picked = np.concatenate([np.zeros(0, np.int64), *(np.arange(bounds[i], bounds[i + 1]) for i in kept)])
    rows.order = picked if rows.order is None else rows.order[picked]
    return np.asarray(np.diff(bounds)[kept].cumsum())


def _states(rows: Rows, notes: list[str]) -> Block | None:
    used = [(table, roles) for table, roles, count in zip(rows.tables, rows.roles, rows.counts, strict=True) if count]
    if lacking := [table.file for table, roles in used if not roles.state]:
        if len(lacking) < len(used):
            notes.append(f"The states are left out, since {listing(dict.fromkeys(lacking), 3)} has none.")
        return None
    blocks = rows.states()
    try:
        states = pooled(blocks, "state")
    except KinelexError as error:
        notes.append(f"The states differ between files, so they are left out. {error}")
        return None
    return states._replace(values=rows.arrange(states.values))


def _rate(
    stored: float | None, given: float | None, timestamps: Callable[[], Array | None], ends: Array, name: str
) -> float | None:
    if given is None:
        return stored if stored is not None or (times := timestamps()) is None else find_rate(times, ends, name)
    if not same_rate(require_positive(given, "The control rate (fps)"), stored or given):
        warn(f"{name} stores a rate of {stored:g} Hz, but {given:g} Hz was given. Nothing is resampled.")
    return given


def _space(recording: Recording, roles: Roles, names: Sequence[str], choices: Choices) -> ActionSpace:
    if choices.space is not None:
        return _aligned(choices.space, names)
    if roles.layout.space is not None and tuple(roles.action) == roles.layout.action:
        return roles.layout.space
    if recording.space is not None and roles.action == ["actions"] and len(recording.space) == len(names):
        return recording.space
    return ActionSpace.named(names)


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
