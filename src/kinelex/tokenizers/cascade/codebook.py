"""The points that ids stand for. They follow from the vocabulary's size alone, so all robots share them."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.linear import on_grid
from kinelex.tokenizers.compiled import helper, kernel

RANK = 4
"""The numbers in a point."""
LEAST_IDS, MOST_IDS = 64, 4096
RADIUS = 5.0
"""Of the outermost points, in standard deviations of what they code."""
LATTICE_REACH = 6
"""No coordinate among the lattice's innermost `MOST_IDS` points is larger."""


@dataclass(frozen=True, eq=False)
class Codebook:
    """A point for each id. It is symmetric in each sign, so the nearest is sought among those without a minus."""

    points: Array
    """(vocab_size, RANK), from the origin outward."""
    corners: Array
    """(K, RANK): the points without a minus. The last id is never among their mirror images."""
    mirrors: Array
    """(K, 2**RANK): the id of each corner under each pattern of signs, whose bits are set for a minus."""

    def nearest(self, points: Array) -> Array:
        """The ids (...) nearest to `points` (..., RANK)."""
        flat = np.ascontiguousarray(points.reshape(-1, RANK), np.float64)
        ids = np.empty(len(flat), np.int64)
        _nearest_ids(self.corners, self.mirrors, flat, ids)
        return ids.reshape(points.shape[:-1])


@cache
def codebook(size: int) -> Codebook:
    """The innermost `size` points of the lattice D4, spread ever wider outward, as motion has heavy tails."""
    signs = np.array(list(product([1, -1], repeat=RANK)))[:, ::-1]
    corners = [corner for corner in product(range(LATTICE_REACH + 1), repeat=RANK) if sum(corner) % 2 == 0]
    corners.sort(key=lambda corner: sum(value**2 for value in corner))
    ids: dict[tuple[int, ...], int] = {}
    mirrors = []
    for corner in corners:
        images = [ids.setdefault(tuple(image), len(ids)) for image in (signs * corner).tolist()]
        if len(ids) >= size:
            break
        mirrors.append(images)
    lattice = np.array(list(ids)[:size], np.float64)
    squares = (lattice**2).sum(1, keepdims=True)
    outward = squares / squares.max()
    stretch = (1 + outward + outward**4) / 3
    points = on_grid(RADIUS * stretch * lattice / np.sqrt(squares.max()), 10)
    table = np.array(mirrors)
    return Codebook(points, points[table[:, 0]], table)


@helper
def nearest_id(corners: Array, mirrors: Array, point: Array) -> int:
    x, y, z, w = abs(point[0]), abs(point[1]), abs(point[2]), abs(point[3])
    best, least = 0, np.inf
    for i in range(len(corners)):
        square = (corners[i, 0] - x) ** 2 + (corners[i, 1] - y) ** 2 + (corners[i, 2] - z) ** 2
        square += (corners[i, 3] - w) ** 2
        if square < least:
            best, least = i, square
    signs = 0
    for axis in range(RANK):
        signs |= (point[axis] < 0) << axis
    return int(mirrors[best, signs])


@kernel
def _nearest_ids(corners: Array, mirrors: Array, points: Array, ids: Array) -> None:
    for row in range(len(points)):
        ids[row] = nearest_id(corners, mirrors, points[row])
