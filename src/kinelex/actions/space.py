"""The action space: what each number of an action means."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal, Self, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, force_setattr

from kinelex.actions import rotations, units
from kinelex.actions.circles import Circles
from kinelex.actions.rotations import RotationGroup
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, require_positive

Mode = Literal["absolute", "delta", "velocity"]
Gripper = Literal["binary", "continuous"]
SIZED_FIELDS = ("period", "open", "closed", "low", "high", "max_speed")
"""The fields of a dimension that are in its unit."""
_NO_TURN = {
    "quat_xyzw": (0, 0, 0, 1),
    "quat_wxyz": (1, 0, 0, 0),
    "6d_rows": (1, 0, 0, 0, 1, 0),
    "6d_columns": (1, 0, 0, 0, 1, 0),
}


class Dimension(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One number of an action. `None` means that nobody has declared it. Values are in `unit`."""

    name: str
    unit: str | None = None
    mode: Mode | None = None
    """A target, a change per step, or a rate."""
    period: float | None = None
    """The value wraps around after this much: 2 pi, 360, 4096."""
    gripper: Gripper | None = None
    open: float | None = None
    closed: float | None = None
    rotation: str | None = None
    """The name shared by the dimensions that spell one rotation."""
    convention: str | None = None
    low: float | None = None
    high: float | None = None
    max_speed: float | None = None
    """The fastest that it may be moved, in `unit` a second."""
    state: int | str | None = None
    """The state column, by index or name, that measures what this dimension commands."""

    def __post_init__(self) -> None:
        if self.unit is not None:
            force_setattr(self, "unit", units.symbol(self.unit))
        for field in ("period", "max_speed"):
            if getattr(self, field) is not None:
                require_positive(getattr(self, field), f"The {field} of {self.name!r}")
        for field in SIZED_FIELDS:
            if (value := getattr(self, field)) is not None:
                self._require(math.isfinite(value), f"{field} is {value}; give a finite number or leave it out")
                force_setattr(self, field, float(value))
        for field, kind in ("mode", Mode), ("gripper", Gripper):
            if (value := getattr(self, field)) is not None:
                choices = get_args(kind)
                self._require(value in choices, f"{field} is {value!r}; use one of {listing(choices)}")
        if self.gripper == "binary" or (self.open, self.closed) != (None, None):
            self._require(self.gripper is not None, "it has open or closed values; set gripper to binary or continuous")
            self._require(len({self.open, self.closed} - {None}) == 2, "give different values for open and closed")
        if self.low is not None and self.high is not None:
            self._require(self.low <= self.high, f"low {self.low} is above high {self.high}; swap them")
        self._require((self.rotation is None) == (self.convention is None), "give both rotation and convention")

    def merged(self, other: Dimension) -> Dimension:
        """All that either declares. Of two limits the tighter holds; otherwise this one's fields come first."""
        fields = asdict(other) | {name: value for name, value in asdict(self).items() if value is not None}
        for name, tighter in ("low", max), ("high", min), ("max_speed", min):
            if None not in (limits := [getattr(self, name), getattr(other, name)]):
                fields[name] = tighter(limits)
        return Dimension(**fields)

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise KinelexError(f"Dimension {self.name!r}: {problem}.")


class PlanarScene(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Declares that actions are (x, y) targets which move an object in a plane. Numbers are state columns."""

    pose: tuple[int, int, int]
    """The object's x, y and angle in radians."""
    points: tuple[tuple[int, int], ...] = ()
    """Other (x, y) positions in the same plane."""
    one_goal: bool = False
    """Every demonstration tries to leave the object in the same pose."""
    symmetric: bool = False
    """The object is its own mirror image about its own y axis."""


class ActionSpace(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    """The meaning of every dimension of an action, in order."""

    dimensions: Sequence[Dimension]
    scene: PlanarScene | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "dimensions", tuple(self.dimensions))
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise KinelexError(f"Several dimensions are named {listing(twice)}. Give each its own name.")
        self.rotations()

    @classmethod
    def named(cls, names: Iterable[str] | int) -> Self:
        """A space that knows its names, or only its width."""
        names = [f"action_{i}" for i in range(names)] if isinstance(names, int) else names
        return cls([Dimension(name) for name in names])

    def __len__(self) -> int:
        return len(self.dimensions)

    @property
    def names(self) -> list[str]:
        return [dimension.name for dimension in self.dimensions]

    def values(self, field: str) -> Array:
        """One numeric field of every dimension, (D,), with NaN where it is undeclared."""
        return np.array([getattr(dimension, field) for dimension in self.dimensions], dtype=np.float64)

    def columns(self, *modes: Mode | None) -> list[int]:
        """The dimensions, grippers aside, that have one of `modes`."""
        return [i for i, d in enumerate(self.dimensions) if d.mode in modes and d.gripper is None]

    def require_like(self, other: ActionSpace, mine: str, theirs: str) -> None:
        """Refuse a space of another width, with the same names in another order, or with another declared meaning."""
        if len(self) != len(other):
            raise KinelexError(
                f"{mine} has {len(self)} action dimensions, but {theirs} has {len(other)}. "
                "Check that they belong together."
            )
        if self.names != other.names and sorted(self.names) == sorted(other.names):
            raise KinelexError(
                f"{mine} has its dimensions in the order {listing(self.names)}, "
                f"but {theirs} has {listing(other.names)}. Reorder them."
            )
        for own, wanted in zip(self.dimensions, other.dimensions, strict=True):
            for field in ("unit", "mode", "convention", "open", "closed"):
                if None not in (pair := (getattr(own, field), getattr(wanted, field))) and pair[0] != pair[1]:
                    raise KinelexError(
                        f"{mine} has {field} {pair[0]!r} for {own.name!r}, but {theirs} has {pair[1]!r}. "
                        "Convert the data."
                    )

    def merged(self, other: ActionSpace, mine: str, theirs: str) -> ActionSpace:
        """All that either declares, so that no limit is dropped. `mine` and `theirs` name them if they conflict."""
        self.require_like(other, mine, theirs)
        dimensions = [own.merged(added) for own, added in zip(self.dimensions, other.dimensions, strict=True)]
        return ActionSpace(dimensions, self.scene or other.scene)

    def unit_groups(self) -> dict[str | None, list[int]]:
        """The columns of each unit: the only ones whose errors may be pooled."""
        groups: dict[str | None, list[int]] = {}
        for i, dimension in enumerate(self.dimensions):
            groups.setdefault(dimension.unit, []).append(i)
        return groups

    def rotations(self) -> dict[str, RotationGroup]:
        """The declared rotations by name."""
        groups = {}
        for name in dict.fromkeys(d.rotation for d in self.dimensions if d.rotation is not None):
            columns = [i for i, d in enumerate(self.dimensions) if d.rotation == name]
            meanings = {(d.convention or "", d.unit, d.mode) for d in self.dimensions if d.rotation == name}
            convention, unit, _ = meanings.pop()
            width = rotations.width(convention)
            if meanings or len(columns) != width or (width == 3 and unit is None):
                raise KinelexError(
                    f"Rotation {name!r} has {len(columns)} dimensions. As {convention} it needs {width}, "
                    "all with one convention and mode and, for angles, one declared unit."
                )
            radians = units.factor((unit or "").partition("/")[0], "rad") if width == 3 else 1.0
            groups[name] = RotationGroup(columns, convention, radians)
        return groups

    @cached_property
    def circles(self) -> Circles:
        """The dimensions in which different numbers mean the same pose. A velocity has none."""
        periods, twinned = self.values("period"), []
        periods[self.columns("velocity")] = np.nan
        for group in self.rotations().values():
            if len(group.columns) < 6 and self.dimensions[group.columns[0]].mode != "velocity":
                twinned.append(group)
                if group.is_euler:
                    periods[group.columns] = group.turn
        return Circles(periods, twinned)

    def difference(self, actions: Array, others: Array) -> Array:
        """`actions - others`, (..., D), the short way round for periods and rotations.

        A rotation in three numbers gives the rotation vector between the two, in its own unit.
        """
        nearest = self.circles.nearest(actions, others) if self.circles else actions
        result = np.asarray(np.subtract(nearest, others, dtype=np.float64))
        for group in self.circles.rotations:
            if len(group.columns) == 3:
                new, old = (group.read(side) for side in np.broadcast_arrays(actions, others))
                RotationGroup(group.columns, "rotvec", group.radians).write(new * old.inv(), result)
        return result

    def mean(self, actions: Array, weights: Array | None = None) -> Array:
        """The mean of `actions` (N, D), taken around the circle for periods and among rotations for rotations."""
        result: Array = actions[0] + np.average(self.difference(actions, actions[0]), 0, weights)
        for group in self.rotations().values():
            group.write(group.read(actions).mean(weights), result)
        return result

    def rates(self) -> list[int]:
        """The dimensions that go on moving while their command is repeated, continuous grippers included."""
        return [i for i, d in enumerate(self.dimensions) if d.mode in ("delta", "velocity") and d.gripper != "binary"]

    def identity(self) -> Array:
        """(D,): no change. Zero, but for the rotations that spell "no turn" otherwise."""
        result = np.zeros(len(self))
        for group in self.rotations().values():
            if self.dimensions[group.columns[0]].mode != "velocity":
                result[group.columns] = _NO_TURN.get(group.convention, 0)
        return result

    def at_rest(self, actions: Array, *, hold_grippers: bool = False) -> Array:
        """What keeps the robot where `actions` (..., D) left it: the same targets, and no delta or velocity."""
        result = actions.copy()
        columns = self.columns("delta", "velocity") if hold_grippers else self.rates()
        result[..., columns] = self.identity()[columns]
        return result

    def project(self, actions: Array) -> Array:
        """The nearest valid actions, (..., D): binary grippers open or closed, quaternions of length 1."""
        result = actions.copy()
        for i, d in enumerate(self.dimensions):
            if d.gripper == "binary" and d.open is not None and d.closed is not None:
                result[..., i] = np.where(
                    abs(result[..., i] - d.open) <= abs(result[..., i] - d.closed), d.open, d.closed
                )
        for columns in self.quaternions():
            result[..., columns] = rotations.unit_vectors(result[..., columns])
        return result

    def quaternions(self) -> list[list[int]]:
        """The columns of each quaternion."""
        return [group.columns for group in self.rotations().values() if len(group.columns) == 4]
