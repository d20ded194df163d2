"""Fit a policy's guard to its demonstrations."""

from kinelex.actions import Unwrap
from kinelex.analysis.guess import guess_meanings
from kinelex.base.arrays import Array
from kinelex.data import Dataset
from kinelex.guard import Guard
from kinelex.guard.envelope import fit_envelopes
from kinelex.guard.state import StateCheck
from kinelex.training.inputs import ChosenInputs


def fit_guard(data: Dataset, inputs: ChosenInputs, parked_actions: Array, parked_states: Array) -> Guard:
    """`parked_actions` (D,) and `parked_states` (S,) mark the columns without signal."""
    unwrap = Unwrap.fit(data.space, data.actions)
    measured: list[int | None] = [None] * len(data.space)
    states = None
    if inputs.state_names and data.states is not None:
        measured = _measured_columns(data)
        states = StateCheck.fit(data.states, inputs.state_names, parked_states, unwrap, measured)
    return Guard(
        envelopes=fit_envelopes(data, unwrap, measured, parked_actions),
        spelling=unwrap.state(),
        states=states,
        cameras=inputs.cameras,
        freeze_seconds={name: check.freeze_seconds for name, check in inputs.cameras.items()},
    )


def _measured_columns(data: Dataset) -> list[int | None]:
    """The state column that follows each target. A rotation has one for all its numbers, or for none."""
    measured = [guess.state for guess in guess_meanings(data)]
    for group in data.space.rotations().values():
        if len({measured[i] for i in group.columns} - {None}) < len(group.columns):
            for i in group.columns:
                measured[i] = None
    return measured
