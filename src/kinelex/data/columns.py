"""Which column is the action, the state, the episode or the clock. Letter case never matters."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from kinelex.base.errors import KinelexError, listing
from kinelex.data.table import Table

_NAMES = {
    "action": ("action", "actions"),
    "state": (
        "observation_state",
        "observations_qpos",
        "state",
        "states",
        "qpos",
        "observation_proprio",
        "proprio",
        "obs",
        "observation",
        "observations",
    ),
    "episode": (
        "episode_index",
        "episode",
        "episode_id",
        "episode_idx",
        "ep",
        "demo",
        "demo_id",
        "trajectory",
        "traj_id",
    ),
    "frame": ("frame_index", "frame", "frame_idx", "step", "step_index"),
    "time": (
        "timestamp",
        "timestamps",
        "time",
        "t",
        "time_s",
        "timestamp_s",
        "time_ms",
        "timestamp_ms",
        "time_ns",
        "timestamp_ns",
    ),
}
_FAMILIES = {
    "action": re.compile(r"actions?(_(?!is_pad$).+|\d+)|(a|act)_?\d+"),
    "state": re.compile(r"(observations?_)?(states?|qpos)(_.+|\d+)|(s|obs)_?\d+"),
}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def find(table: Table, role: str, wanted: str | Sequence[str] | None = None) -> list[str]:
    """The columns of `table` that play `role`: those `wanted` (names or patterns), else those of a usual name."""
    if wanted is not None:
        return _wanted(table, role, wanted.split(",") if isinstance(wanted, str) else wanted)
    plain = {name: _plain(name) for name in table.columns}
    usual = [name for candidate in _NAMES[role] for name in plain if plain[name] == candidate]
    if role not in _FAMILIES:
        return usual[:1]
    family = [name for name in plain if _FAMILIES[role].fullmatch(plain[name])]
    if all(re.fullmatch(r"\D+\d+", plain[name]) for name in family):
        family.sort(key=natural)
    parts = all(table.columns[name] == 0 or "/" in name for name in family)
    if role == "state":
        sensors = [name for name in plain if name.startswith("obs/")]  # robomimic's `states` is the simulator's own
        nested = [name for name in plain if re.match(r"observations?/(?!.*(language|instruction|embedding))", name)]
        return sensors or usual[:1] or (family if parts or len(family) == 1 else []) or nested
    if len(usual) == 1 or (not usual and family and (parts or len(family) == 1)):
        return usual or family
    raise KinelexError(
        f"Cannot tell which column of {table.file} is the action. Candidates: {listing(usual or family or plain, 40)}. "
        "Name it with --action (action= in Python); several names, or a pattern such as 'joint_*', are joined."
    )


def _wanted(table: Table, role: str, patterns: Sequence[str]) -> list[str]:
    found = []
    for pattern in filter(None, map(str.strip, patterns)):
        names = [name for name in table.columns if name.lower() == pattern.lower()]
        names = names or [name for name in table.columns if fnmatchcase(name.lower(), pattern.lower())]
        if not names:
            raise KinelexError(
                f"--{role} {pattern!r} matches no column of {table.file}. It has: {listing(table.columns, 40)}."
            )
        found += names
    return found


def entry_names(widths: Mapping[str, int], stored: Mapping[str, Sequence[str]], role: str) -> list[str]:
    """A name for every number in the columns that `widths` lists."""
    names: list[str] = []
    for column, width in widths.items():
        if len(own := stored.get(column, ())) == len(set(own) - set(names)) == width:
            names += own
        elif len(widths) == 1 and width > 1:
            names += [f"{role}_{i}" for i in range(width)]
        else:
            names += [column] if width == 1 else [f"{column}_{i}" for i in range(width)]
    return names


def seconds_per_tick(column: str) -> float:
    """The unit that a time column's name states; seconds unless it says otherwise."""
    return {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}.get(_plain(column).rpartition("_")[2], 1.0)


def natural(name: object) -> list[str | int]:
    """A sort key that puts demo_2 before demo_10."""
    return [int(part) if part.isdecimal() else part.lower() for part in re.split(r"(\d+)", str(name))]
