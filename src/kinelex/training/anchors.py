"""Which dimensions to learn as offsets from the state."""

import numpy as np

from kinelex.actions.relative import state_columns
from kinelex.analysis.guess import guess_meanings
from kinelex.base.arrays import Array
from kinelex.data import Dataset
from kinelex.policy.transforms import Relative, Window

NARROWER = 0.8
"""An undeclared dimension is learnt relative to the state if that narrows its spread to this share."""


def measured_columns(data: Dataset) -> list[int | None]:
    """The state column that follows each target. A rotation has one for all its numbers, or for none."""
    measured = [guess.state for guess in guess_meanings(data)]
    for group in data.space.rotations().values():
        if len({measured[i] for i in group.columns} - {None}) < len(group.columns):
            for i in group.columns:
                measured[i] = None
    return measured


def choose_anchors(data: Dataset, sample: Window, parked: Array) -> list[int | None]:
    """The state column to learn each dimension relative to, judged on a `sample`; none for the `parked` (D,).

    A declared target takes its own. An undeclared one takes the column that follows it, if the offsets spread less.
    """
    space = data.space
    declared = state_columns(space, data.state_names)
    anchors = [declared[i] if i in space.columns("absolute") else None for i in range(len(space))]
    grippers = [guess.gripper for guess in guess_meanings(data)]
    measured = measured_columns(data)
    trial = [measured[i] if i in space.columns("absolute", None) else None for i in range(len(space))]
    offsets = Relative(space, trial).apply(sample).actions
    helps = offsets.std((0, 1)) < NARROWER * sample.actions.std((0, 1))
    helps &= ~np.array(grippers)  # a gripper that holds something stops short of its target
    for group in space.rotations().values():
        helps[group.columns] = helps[group.columns].all() and all(anchors[i] is None for i in group.columns)
    chosen = [trial[i] if anchor is None and helps[i] else anchor for i, anchor in enumerate(anchors)]
    return [None if still else column for column, still in zip(chosen, parked, strict=True)]
