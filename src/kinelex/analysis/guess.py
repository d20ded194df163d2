"""What undeclared dimensions seem to mean. A guess is shown as one, and never changes what a number means."""

import re
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from kinelex.actions import ActionSpace, Dimension, Unwrap
from kinelex.actions.circles import wrap
from kinelex.actions.relative import state_columns
from kinelex.actions.space import Mode
from kinelex.base.arrays import correlations, spread_indices
from kinelex.data import Dataset

SAMPLE = 20_000
_NAMED_MODES: dict[Mode, str] = {
    "velocity": r"(^|[._ ])(vel|velocity|speed)($|[._ ])",
    "delta": r"(^|[._ ])(delta|d[xyz]|dr[xyz])($|[._ ])",
    "absolute": r"(^|[._ ])(pos|position)($|[._ ])",
}


@dataclass(frozen=True)
class Guess:
    """What is guessed about one dimension, beyond what is declared."""

    mode: Mode | None
    state: int | None
    gripper: bool


def named_mode(name: str) -> Mode | None:
    """What a dimension's name says it is, as in `wheel.vel`."""
    return next((mode for mode, words in _NAMED_MODES.items() if re.search(words, name.lower())), None)


def guess_meanings(data: Dataset) -> list[Guess]:
    """From names, and from how each dimension follows the state."""
    rows = spread_indices(len(data.actions), SAMPLE)
    unwrap = Unwrap.fit(data.space, data.actions[rows])
    actions = data.actions[rows].astype(np.float64)
    if unwrap.centre is not None:
        actions = unwrap.circles.wrap(actions, unwrap.centre)
    states = np.zeros((len(rows), 0)) if data.states is None else data.states[rows].astype(np.float64)
    follows = correlations(actions, states)
    moves = np.zeros_like(follows)
    if data.states is not None:
        inner = data.inner_rows(SAMPLE)
        moves = correlations(data.actions[inner], data.states[inner + 1] - data.states[inner])
    guesses = []
    for i, (dimension, column) in enumerate(
        zip(data.space.dimensions, state_columns(data.space, data.state_names), strict=True)
    ):
        nearest = states
        if i in unwrap.circles.periodic:
            nearest = wrap(states, unwrap.circles.periods[i], actions[:, i, None])
            follows[i] = correlations(actions[:, i, None], nearest)
        gaps = np.sqrt(np.mean((nearest - actions[:, i, None]) ** 2, axis=0))
        near = (gaps < 0.6 * actions[:, i].std()) & (follows[i] > 0.8)
        if column is None and near.any():
            column = i if i < len(near) and near[i] else int(np.where(near, gaps, np.inf).argmin())
        mode = named_mode(dimension.name)
        two_levels = len(np.unique(actions[:, i])) == 2
        if mode is None and (two_levels or (column is not None and near[column])):
            mode = "absolute"
        elif mode is None and moves[i].max(initial=0) > max(0.5, follows[i].max(initial=0)):
            mode = "delta"
        gripper = dimension.gripper is None and (two_levels or "grip" in dimension.name.lower())
        tracked = column if (dimension.mode or mode) == "absolute" else None
        guesses.append(Guess(None if dimension.mode else mode, tracked, gripper))
    return guesses


def guessed_space(space: ActionSpace, guesses: list[Guess]) -> ActionSpace:
    """`space` with the guesses where it declares nothing. What is not known stays undeclared."""

    def completed(dimension: Dimension, guess: Guess) -> Dimension:
        gripper = dimension.gripper or ("continuous" if guess.gripper else None)
        state = guess.state if dimension.state is None else dimension.state
        return replace(dimension, mode=dimension.mode or guess.mode, state=state, gripper=gripper)

    return ActionSpace([completed(*pair) for pair in zip(space.dimensions, guesses, strict=True)], space.scene)


def assumed_space(space: ActionSpace, guesses: list[Guess]) -> ActionSpace:
    """`space` completed for measuring what-ifs: with the guesses, and absolute where there is none."""
    guessed = zip(guessed_space(space, guesses).dimensions, guesses, strict=True)
    return ActionSpace([replace(d, mode=d.mode or "absolute", state=guess.state) for d, guess in guessed])
