"""Training acts on what `inspect` knows: each fault is repaired aloud, or refused with its remedy."""

import copy

import numpy as np
from msgspec.structs import replace

from kinelex.actions import ActionSpace
from kinelex.analysis import faults
from kinelex.analysis.health import FAULT_KINDS, inspect
from kinelex.base.errors import KinelexError, listing, lookup, warn
from kinelex.data import Dataset

MOSTLY_OUTSIDE = 0.95
"""Declared limits that exclude this share of a dimension's frames are a mistake, not a tightening."""


def repaired(data: Dataset, ignore: str | None, *, may_change_actions: bool = True) -> Dataset:
    """`data` without its faults. `ignore` names, with commas, the kinds to train in spite of."""
    kinds = {kind: kind for kind in FAULT_KINDS}
    ignored = {lookup("fault", kind.strip(), kinds) for kind in ignore.split(",")} if ignore else set()
    data = copy.copy(data)
    if "wrap" not in ignored:
        data.space = _with_periods(data)
    if "flips" not in ignored:
        data.space = _with_quaternions(data)
    if "copied" not in ignored and may_change_actions:
        _shift_copies(data)
    left = [finding for finding in inspect(data).findings if finding.severity == "fault"]
    for finding in left:
        if finding.kind == "limits" and not _mostly_outside(data):
            warn(f"{finding.message} Commands will be held to those limits.")
        elif finding.kind not in ignored:
            raise KinelexError(
                f"{data.name} would give a wrong policy. {finding.message} {finding.remedy} "
                f"If the data is right as it is, add --ignore {finding.kind} (ignore= in Python)."
            )
    return data


def _with_periods(data: Dataset) -> ActionSpace:
    dimensions = list(data.space.dimensions)
    for i, period in faults.undeclared_periods(data).items():
        warn(f"{dimensions[i].name} wraps around, so it is learnt as an angle with period {faults.PERIODS[period]}.")
        dimensions[i] = replace(dimensions[i], period=period)
    return replace(data.space, dimensions=dimensions)


def _with_quaternions(data: Dataset) -> ActionSpace:
    """An absolute quaternion is learnt alike in any order of its numbers. A delta's order matters."""
    dimensions = list(data.space.dimensions)
    for columns in faults.undeclared_quaternions(data):
        names = [dimensions[i].name for i in columns]
        if {(dimensions[i].mode, dimensions[i].unit) for i in columns} in ({(None, None)}, {("absolute", None)}):
            warn(f"{listing(names)} are a quaternion whose sign flips, so they are learnt as one rotation.")
            for i in columns:
                dimensions[i] = replace(dimensions[i], rotation=names[0], convention="quat_xyzw")
    return replace(data.space, dimensions=dimensions)


def _shift_copies(data: Dataset) -> None:
    if data.states is None or not (copies := faults.copied_from_state(data)):
        return
    rows, data.actions = data.inner_rows(), data.actions.copy()
    for i, column in copies.items():
        data.actions[rows, i] = data.states[rows + 1, column]
    names = listing(data.space.names[i] for i in copies)
    warn(f"The action is a copy of the state for {names}, so the next frame's state is learnt in its place.")


def _mostly_outside(data: Dataset) -> bool:
    outside = (data.actions < data.space.values("low")) | (data.actions > data.space.values("high"))
    return bool(np.any(outside.mean(0) > MOSTLY_OUTSIDE))
