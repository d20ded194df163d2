"""What each column is for. Every column gets a role, or is listed as not used."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from kinelex.actions import ActionSpace
from kinelex.base.errors import KinelexError, listing
from kinelex.data import names
from kinelex.data.dataset import MAX_DIMS
from kinelex.data.layouts import Layout, recognize
from kinelex.data.names import leaf, natural, plain
from kinelex.data.table import Column, Table

Columns = Mapping[str, Column]
_OPTIONS = {"action": "--action", "state": "--state", "episode": "--episode-column"}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The user's answers to what the files leave open."""

    fps: float | None = None
    space: ActionSpace | None = None
    action: str | Sequence[str] | None = None
    state: str | Sequence[str] | None = None
    episode_column: str | None = None
    episodes: Sequence[int] | None = None
    swap_colours: bool = False


class Roles(NamedTuple):
    """A table's columns by what they are for."""

    layout: Layout
    action: list[str]
    state: list[str]
    marks: list[str]
    """Episode ids, flags, lengths or bounds."""
    frame: list[str]
    time: list[str]
    task: list[str]
    """At most one of each."""
    cameras: list[str]

    def uses(self, columns: Columns) -> dict[str, str]:
        """Every column, with its role or the reason that it has none."""
        roles = {
            "action": self.action,
            "state": self.state,
            "episode mark": self.marks,
            "clock": self.frame + self.time,
            "task text": self.task,
            "camera": self.cameras,
        }
        uses = {}
        for name, column in columns.items():
            reason = "depth" if column.kind == "depth" else column.problem
            unused = f"not used: {reason}" if reason else "not used"
            uses[name] = " and ".join(role for role in roles if name in roles[role]) or unused
        return uses

    def unused(self, columns: Columns) -> list[str]:
        used = {name for role in self[1:] for name in role}
        return [name for name in columns if name not in used]


def assign_roles(table: Table, choices: Choices, defaults: Mapping[str, Sequence[str]]) -> Roles:
    """The user's choices come first, then the metadata's `defaults`, then a known layout, then the usual names."""
    columns, layout = table.columns, recognize(table.columns)

    def given(role: str, wanted: str | Sequence[str] | None, known: Sequence[str] = ()) -> list[str] | None:
        if wanted is not None:
            return _wanted(table, role, wanted.split(",") if isinstance(wanted, str) else wanted)
        stated = [name for name in defaults.get(role, known) if name in columns]
        return stated or None

    action = given("action", choices.action, layout.action) or _usual_action(table)
    _require_numbers(table, action)
    state = given("state", choices.state, layout.state)
    if state is None:
        state = [name for name in _usual_state(columns) if name not in action]
    _require_numbers(table, state)
    marks = given("episode", choices.episode_column)
    free = {name: column for name, column in columns.items() if name not in {*action, *state, *(marks or ())}}
    scalars = [name for name, column in free.items() if column.is_scalar or column.shape == (-1,)]
    counters = [name for name in scalars if free[name].kind == "number"]
    clocks = [name for name in scalars if free[name].kind in ("number", "time")]
    roles = Roles(
        layout=layout,
        action=action,
        state=state,
        marks=_usual_marks(free, scalars, table.whole) if marks is None else marks,
        frame=_first(counters, names.FRAME),
        time=_first(clocks, names.TIME) or _first(clocks, names.LIKELY_TIME) or _first(clocks, names.OTHER_TIME),
        task=given("task", None) or _usual_task(free),
        cameras=[name for name, column in free.items() if column.kind in ("picture", "video")],
    )
    if choices.action is None:
        _require_no_other_command(table, roles)
    return roles


def entry_names(widths: Mapping[str, int], stored: Mapping[str, Sequence[str]], role: str) -> list[str]:
    """A name for every number in the columns that `widths` lists."""
    entries: list[str] = []
    for column, width in widths.items():
        if len(own := stored.get(column, ())) == len(set(own) - set(entries)) == width:
            entries += own
        elif len(widths) == 1 and width > 1:
            entries += [f"{role}_{i}" for i in range(width)]
        else:
            entries += [column] if width == 1 else [f"{column}_{i}" for i in range(width)]
    return entries


def _wanted(table: Table, role: str, patterns: Sequence[str]) -> list[str]:
    found = []
    for pattern in filter(None, map(str.strip, patterns)):
        matches = [name for name in table.columns if name.lower() == pattern.lower()]
        matches = matches or _in_order([name for name in table.columns if fnmatchcase(name.lower(), pattern.lower())])
        if not matches:
            raise KinelexError(
                f"{_OPTIONS[role]} {pattern!r} matches no column of {table.file}. It has: {listing(table.columns, 40)}."
            )
        found += matches
    return list(dict.fromkeys(found))


def _in_order(family: list[str]) -> list[str]:
    """Named columns keep the file's order. Those that differ only in a number take their places in rising order."""
    stems = [re.sub(r"\d+", "", plain(name)) for name in family]
    members: dict[str, list[str]] = {}
    for stem, name in sorted(zip(stems, family, strict=True), key=lambda pair: natural(pair[1]), reverse=True):
        members.setdefault(stem, []).append(name)
    return [members[stem].pop() for stem in stems]


def _without_strangers(family: list[str]) -> list[str]:
    """Among action_0, action_1, ..., a part with a name of its own surely belongs only if it is a gripper."""
    numbered = {name for name in family if names.NUMBERED_PART.fullmatch(plain(name))}
    return [name for name in family if not numbered or name in numbered or names.GRIPPER.search(plain(name))]


def _first(candidates: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    """Of several that match, the longest name is the most explicit: `timestamp` before `t`."""
    return sorted((name for name in candidates if pattern.fullmatch(plain(name))), key=len, reverse=True)[:1]


def _usual_action(table: Table) -> list[str]:
    columns = table.columns
    usual = [name for name in columns if plain(name) in names.ACTION]
    family = _without_strangers(
        [
            name
            for name in columns
            if names.ACTION_PART.fullmatch(word := plain(name))
            and not (names.ABOUT_VALUES.fullmatch(word) or names.DOUBTFUL_PART.fullmatch(word))
        ]
    )
    # Parts are single numbers, or the members of one group, unless a member calls itself a whole action.
    grouped = all("/" in name and not re.search(r"action|^\d+$", leaf(name)) for name in family)
    if len(usual) == 1:
        return usual
    if not usual and family and (len(family) == 1 or grouped or all(columns[name].is_scalar for name in family)):
        return _in_order(family)
    numbers = [name for name in columns if columns[name].kind == "number"]
    commands = [name for name in numbers if names.COMMAND.fullmatch(plain(name))]
    raise KinelexError(
        f"Cannot tell which column of {table.file} is the action. "
        f"Candidates: {listing(usual or family or commands or numbers or columns, 40)}. "
        "Name it with --action (action= in Python); several names, or a pattern such as 'joint_*', are joined."
    )


def _usual_state(columns: Columns) -> list[str]:
    vectors = {
        name: word
        for name, column in columns.items()
        if column.kind == "number" and len(column.shape) <= 1 and column.shape != (0,)
        if not names.ABOUT_VALUES.fullmatch(word := plain(name)) and not names.NOT_A_SENSOR.search(word)
    }
    if sensors := [name for name in vectors if name.startswith("obs/")]:  # robomimic's `states` is the simulator's own
        return sensors
    usual = [name for candidate in names.STATE for name in vectors if vectors[name] == candidate][:1]
    parts = [name for name in vectors if names.STATE_PART.fullmatch(vectors[name])]
    family = usual or _in_order(_without_strangers(parts))
    beside = [name for name in vectors if names.BESIDE_STATE.fullmatch(vectors[name]) and name not in family]
    return family + beside or [name for name in vectors if names.SENSOR.fullmatch(name)]


def _usual_marks(columns: Columns, scalars: Sequence[str], whole: bool) -> list[str]:
    """Flags are the last resort: many simulators keep `done` up for as long as the task stays solved."""
    usable = [name for name in scalars if columns[name].kind in ("number", "text")]
    ids = [name for name in usable if names.EPISODE_ID.fullmatch(plain(name))]
    bounds = [name for name in usable if names.BOUNDS.fullmatch(leaf(name))]
    flags = [
        name for name in usable if names.END_FLAG.fullmatch(plain(name)) or names.START_FLAG.fullmatch(plain(name))
    ]
    return [] if whole else ids or bounds + flags


def _usual_task(columns: Columns) -> list[str]:
    """Some datasets keep the text as a row of byte values."""
    texts = [
        name
        for name, column in columns.items()
        if column.kind == "text" or (column.kind == "number" and "instruction" in name and not column.is_scalar)
    ]
    return [name for candidate in names.TASK for name in texts if leaf(name) == candidate][:1]


def _require_numbers(table: Table, chosen: Sequence[str]) -> None:
    for name in chosen:
        column = table.columns[name]
        if column.kind not in ("number", "text"):
            problem = column.problem or f"it holds {column.kind}s"
            raise KinelexError(f"{table.file}: {name!r} cannot be read as an action or a state: {problem}.")
        if len(column.shape) > 1 and plain(name) in names.ACTION:
            raise KinelexError(
                f"{table.file}: each row of {name!r} holds a matrix, such as a chunk or a whole episode. "
                "Store one action a row."
            )


def require_width(width: int, file: str, role: str) -> None:
    if width > MAX_DIMS:
        raise KinelexError(
            f"The {role} of {file} has {width:,} dimensions, past the limit of {MAX_DIMS:,}. "
            f"Name the right columns with --{role}."
        )


def _require_no_other_command(table: Table, roles: Roles) -> None:
    others = [
        name
        for name in roles.unused(table.columns)
        if table.columns[name].kind in ("number", "text")
        and (names.COMMAND.fullmatch(word := plain(name)) or names.ACTION_PART.fullmatch(word))
        and not (names.ABOUT_VALUES.fullmatch(word) or names.NOT_A_COMMAND.fullmatch(word))
        and not re.fullmatch(roles.layout.alternatives, name)
        and table.length(name) >= table.length(roles.action[0]) - 1
    ]
    if others:
        own = ",".join(roles.action)
        raise KinelexError(
            f"{table.file} holds {listing(others, 20)} beside the action, and cannot say whether the robot needs "
            f"it. Name the action's columns: --action '{own},{','.join(others)}' reads it too, and --action '{own}' "
            "leaves it out (action= in Python)."
        )
