"""Stored policies and exports, from each released version to the next."""

import msgspec
import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.storage import Tree
from kinelex.guard import Guard
from kinelex.guard.envelope import RANGE_MARGIN, Envelope
from kinelex.guard.state import Column, StateCheck

DEVIATIONS = 10
"""Version 1 kept only each state column's mean and deviation. A rare switch lies about this many from its mean."""


def add_guard(tree: Tree) -> Tree:
    """Version 1 to 2: as much of a guard as the stored statistics give. They hold no speeds and no pictures."""
    pipeline, facts = tree["pipeline"], tree["facts"]
    space = msgspec.convert(pipeline["space"], ActionSpace)
    guard = Guard(
        envelopes=[_envelope(pipeline, space, i) for i in range(len(space))],
        spelling={"middle": _middles(pipeline, space, facts["example_state"])},
        states=_states(pipeline),
    )
    writes_tokens = tree["blueprint"]["recipe"] not in ("cascade", "hybrid", "insulated") and tree["tokenizer"]
    facts["representation"] = tree["tokenizer"]["name"] if writes_tokens else "continuous"
    facts["example_action"] = tree["check"]["actions"][0, 0].tolist()
    del facts["spells"]
    pipeline |= {"guard": guard.state(), "parked": None}
    return tree


def _envelope(pipeline: Tree, space: ActionSpace, i: int) -> Envelope:
    """The targets' extremes bound a dimension that was learnt as it is recorded."""
    dimension, anchor = space.dimensions[i], pipeline["anchors"][i]
    if anchor is not None or dimension.period or dimension.rotation:
        return Envelope(state=anchor)
    offset, scale = pipeline["targets"]["offset"][i], pipeline["targets"]["scale"][i]
    low, high = (float(offset + scale * pipeline[edge][i]) for edge in ("low", "high"))
    if i in space.rates():
        low, high = min(low, 0), max(high, 0)
    return Envelope(low - RANGE_MARGIN * (high - low), high + RANGE_MARGIN * (high - low))


def _middles(pipeline: Tree, space: ActionSpace, example_state: list[float]) -> Array:
    """Angles were answered around zero. A usual value past half a period proves that the data starts at zero."""
    periods, usual = space.values("period"), pipeline["targets"]["offset"].copy()
    for i, anchor in enumerate(pipeline["anchors"]):
        if anchor is not None:
            usual[i] = max(
                example_state[anchor], 0 if pipeline["goal"] is not None else pipeline["features"]["offset"][anchor]
            )
    return np.where(usual > periods / 2, periods / 2, 0 * periods)


def _states(pipeline: Tree) -> StateCheck | None:
    if not pipeline["state_names"] or pipeline["goal"] is not None:  # a scene's statistics are in its object's frame
        return None
    means, reaches = pipeline["features"]["offset"], DEVIATIONS * pipeline["features"]["scale"]
    rows = zip(pipeline["state_names"], means.tolist(), reaches.tolist(), strict=True)
    return StateCheck([Column(name, mean - reach, mean + reach, reach) for name, mean, reach in rows])
