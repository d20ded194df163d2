"""Cascade for one chunk, written to be read. The tests hold the compiled code to it."""

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.binding import Binding


def encode(binding: Binding, points: Array, chunk: Array) -> list[int]:
    """The ids of `chunk` (H, D), among `points` (ids, 4)."""
    left = (chunk.clip(binding.low, binding.high) - binding.centre) / binding.unit
    ids = []
    for position in range(len(binding)):
        motions = _motions(binding, position)
        amounts = np.sum(motions * left * binding.weights[:, None] ** 2, axis=(1, 2))
        distances = np.linalg.norm(points - amounts / binding.spreads[position], axis=1)
        ids.append(int(distances.argmin()))
        left = left - _correction(binding, position, points[ids[-1]])
    return ids


def decode(binding: Binding, points: Array, ids: list[int]) -> Array:
    """The chunk (H, D) that `ids`, or any first few of them, spell."""
    total = sum(_correction(binding, position, points[token]) for position, token in enumerate(ids))
    chunk = np.clip(binding.centre + binding.unit * total, binding.low, binding.high)
    level = np.where(chunk > (binding.low + binding.high) / 2, binding.high, binding.low)
    return np.where(binding.switched, level, chunk)


def _motions(binding: Binding, position: int) -> Array:
    """(4, H, D): what the four numbers of a point move at this position."""
    return np.asarray(binding.directions[binding.components[position]].reshape(-1, *binding.centre.shape))


def _correction(binding: Binding, position: int, point: Array) -> Array:
    return np.tensordot(point * binding.spreads[position], _motions(binding, position), 1)
