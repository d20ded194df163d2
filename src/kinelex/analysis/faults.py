"""Faults that training can repair, found exactly enough to do so."""

import math

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.data import Dataset

PERIODS = {math.tau: "2 pi", 360.0: "360", 4096.0: "4096"}
SAMPLE = 20_000


def copied_from_state(data: Dataset) -> dict[int, int]:
    """The dimensions that equal a state column of the same frame even while they move, each with that column."""
    if data.states is None:
        return {}
    rows = data.inner_rows(SAMPLE)
    actions, following, states = data.actions[rows], data.actions[rows + 1], data.states[rows]
    later_states = data.states[rows + 1]
    copies = {}
    for i, column in enumerate(actions.T):
        moves = column != following[:, i]
        if moves.any() and len(np.unique(column)) > 2:
            same = (states[moves] == column[moves, None]) & (later_states[moves] == following[moves, i, None])
            if same.mean(0).max(initial=0) > 0.98:
                copies[i] = int(same.mean(0).argmax())
    return copies


def undeclared_periods(data: Dataset) -> dict[int, float]:
    """The dimensions that span a usual period and jump by it, each with that period."""
    spans = np.ptp(data.actions, axis=0)
    periods = {}
    for i, d in enumerate(data.space.dimensions):
        if d.period or d.gripper or d.rotation or d.mode == "velocity":
            continue
        column = data.actions[:, i]
        for period in PERIODS:
            if 0.9 < spans[i] / period < 1.01 and not np.isin(column, (column.min(), column.max())).all():
                turns = abs(np.diff(column))[data.inner_rows()] / period
                whole_jumps = np.count_nonzero(turns > 0.9)
                half_jumps = np.count_nonzero(abs(turns - 0.5) < 0.25)
                if whole_jumps and whole_jumps >= half_jumps:
                    periods[i] = period
    return periods


def undeclared_quaternions(data: Dataset) -> list[range]:
    """The runs of four columns that have length 1, and somewhere turn into their own negative."""
    sample = data.actions[spread_indices(len(data.actions), SAMPLE)].astype(np.float64)
    free = [not (d.rotation or d.gripper or d.period) for d in data.space.dimensions]
    found: list[range] = []
    for first in range(len(free) - 3):
        columns = range(first, first + 4)
        taken = bool(found) and first in found[-1]
        unit_length = np.allclose(np.linalg.norm(sample[:, columns], axis=1), 1, atol=2e-3)
        if all(free[first : first + 4]) and not taken and unit_length and _flips(data, columns):
            found.append(columns)
    return found


def _flips(data: Dataset, columns: range) -> bool:
    values: Array = data.actions[:, columns]
    alike = (values[1:] * values[:-1]).sum(1)[data.inner_rows()]
    one_hot = np.isin(values, (-1, 0, 1)).all()
    return bool((alike < -0.9).any() and not one_hot)
