"""Fit a policy's guard to its demonstrations."""

from kinelex.actions import Unwrap
from kinelex.base.arrays import Array
from kinelex.data import Dataset
from kinelex.guard import Guard
from kinelex.guard.envelope import fit_envelopes
from kinelex.guard.state import StateCheck
from kinelex.training.anchors import measured_columns
from kinelex.training.inputs import ChosenInputs


def fit_guard(data: Dataset, inputs: ChosenInputs, parked_actions: Array, parked_states: Array) -> Guard:
    """`parked_actions` (D,) and `parked_states` (S,) mark the columns without signal."""
    unwrap = Unwrap.fit(data.space, data.actions)
    measured: list[int | None] = [None] * len(data.space)
    states = None
    if inputs.state_names and data.states is not None:
        measured = measured_columns(data)
        states = StateCheck.fit(data.states, inputs.state_names, parked_states, unwrap, measured)
    return Guard(
        envelopes=fit_envelopes(data, unwrap, measured, parked_actions),
        spelling=unwrap.state(),
        states=states,
        cameras=inputs.cameras,
        freeze_seconds={name: check.freeze_seconds for name, check in inputs.cameras.items()},
    )
