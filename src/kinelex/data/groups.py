"""Episodes that one file keeps apart in its arrays' names: `ep3/actions`, `ep3_actions` or `actions/ep3`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from kinelex.base.errors import listing
from kinelex.data import names

_ACTION = "|".join(names.ACTION)
_BEFORE = re.compile(rf"(?P<group>.+)[/_.]({_ACTION})", re.IGNORECASE)
_AFTER = re.compile(rf"({_ACTION})[/_.](?P<group>[^/]+)", re.IGNORECASE)


def by_episode(file: str, arrays: Mapping[str, Any], notes: list[str]) -> dict[str, dict[str, Any]]:
    """Each episode's arrays under their own names, in natural order. Empty if the names tell no episodes apart.

    Arrays that belong to no episode are named in `notes`.
    """
    for pattern in _BEFORE, _AFTER:
        actions = {match["group"]: arrays[name] for name in arrays if (match := pattern.fullmatch(name))}
        if len(actions) > 1 and _are_episodes(actions):
            episodes: dict[str, dict[str, Any]] = {group: {} for group in sorted(actions, key=names.natural)}
            others = dict.fromkeys(arrays)
            for name, array in arrays.items():
                for separator in re.finditer(r"[/_.]", name):
                    head, tail = name[: separator.start()], name[separator.end() :]
                    group, column = (head, tail) if pattern is _BEFORE else (tail, head)
                    if group in episodes:
                        episodes[group][column] = array
                        others.pop(name, None)
            if others:
                notes.append(unused_beside_episodes(file, others))
            return episodes
    return {}


def unused_beside_episodes(file: str, members: Iterable[str]) -> str:
    return f"Beside its episodes, {file} holds what is not used: {listing(members, 8)}."


def _are_episodes(actions: Mapping[str, Any]) -> bool:
    """Groups could also be two arms, or the action's numbers. Those are equally long, and not named as episodes."""
    shapes: list[tuple[int, ...]] = [getattr(array, "shape", ()) for array in actions.values()]
    if not all(shapes):
        return False
    named = all(names.EPISODE_GROUP.fullmatch(word := names.leaf(group)) and not word.isdecimal() for group in actions)
    return named or (all(len(shape) == 2 for shape in shapes) and len({shape[0] for shape in shapes}) > 1)
