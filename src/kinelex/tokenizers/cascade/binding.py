"""What ties the shared points to one robot: which motions each position corrects, and by how much."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.codebook import RANK, Codebook, nearest_id
from kinelex.tokenizers.compiled import kernel
from kinelex.tokenizers.tokens import Tokens

DITHER = 0.25
"""The noise on a point before the nearest id is taken, in training. Later ids correct it."""


@dataclass(frozen=True, eq=False)
class Binding:
    """A chunk is `centre + unit * (coefficients @ directions)`, clipped to `low..high`.

    The id at position `i` adds `spreads[i]` times its point to the coefficients `components[i]`.
    """

    centre: Array
    """(H, D), in robot units."""
    unit: Array
    low: Array
    high: Array
    """Each (D,), in robot units."""
    switched: Array
    """(D,), true where only `low` and `high` occur. These dimensions decode to the nearer of the two."""
    weights: Array
    """(H,): how much an error counts at each step."""
    directions: Array
    """(C, H * D), orthonormal once they are weighted."""
    components: Array
    spreads: Array
    """Each (length, RANK)."""

    def __len__(self) -> int:
        return len(self.components)

    def encode(self, book: Codebook, chunks: Array, rng: np.random.Generator | None) -> Tokens:
        """The nearest ids for chunks (B, H, D); or with `rng`, nearby ones."""
        values = np.empty((len(chunks), self.centre.size))
        clipped = _scale(np.ascontiguousarray(chunks, np.float64).reshape(values.shape), self._by_value, values)
        shape = (len(chunks), len(self), RANK)
        dither = np.zeros(shape) if rng is None else DITHER * rng.standard_normal(shape)
        ids = np.empty(shape[:2], np.int64)
        coefficients = values @ self._analysis
        _spell(book.points, book.corners, book.mirrors, self.components, self.spreads, coefficients, dither, ids)
        return Tokens.full(ids, clipped)

    def decode(self, book: Codebook, tokens: Tokens) -> Array:
        """Chunks (B, H, D) from as many ids as each row has. A row without any is NaN."""
        coefficients = np.zeros((len(tokens), len(self.directions)))
        ids = np.ascontiguousarray(tokens.ids)
        _add_points(book.points, self.components, self.spreads, ids, tokens.lengths, coefficients)
        values = coefficients @ self.directions
        _unscale(self._by_value, values)
        chunks = values.reshape(len(tokens), *self.centre.shape)
        if (i := self._switches).size:
            chunks[..., i] = np.where(chunks[..., i] > (self.low[i] + self.high[i]) / 2, self.high[i], self.low[i])
        chunks[tokens.lengths <= 0] = np.nan
        return np.asarray(chunks)

    @cached_property
    def _by_value(self) -> Array:
        """Centre, unit, low and high, each (H * D,)."""
        return np.vstack([self.centre.ravel(), np.tile([self.unit, self.low, self.high], len(self.centre))])

    @cached_property
    def _analysis(self) -> Array:
        return np.ascontiguousarray((self.directions * np.repeat(self.weights**2, len(self.unit))).T)

    @cached_property
    def _switches(self) -> Array:
        return np.flatnonzero(self.switched & (self.low < self.high))


@kernel
def _scale(chunks: Array, by_value: Array, values: Array) -> int:
    """Clip and scale `chunks` into `values`, and count what was clipped."""
    centre, unit, low, high = by_value[0], by_value[1], by_value[2], by_value[3]
    clipped = 0
    for row in range(len(chunks)):
        for i in range(len(centre)):
            kept = min(max(chunks[row, i], low[i]), high[i])
            clipped += abs(kept - chunks[row, i]) > 1e-6 * unit[i]
            values[row, i] = (kept - centre[i]) / unit[i]
    return clipped


@kernel
def _unscale(by_value: Array, values: Array) -> None:
    centre, unit, low, high = by_value[0], by_value[1], by_value[2], by_value[3]
    for row in range(len(values)):
        for i in range(len(centre)):
            values[row, i] = min(max(centre[i] + unit[i] * values[row, i], low[i]), high[i])


@kernel
def _spell(
    points: Array,
    corners: Array,
    mirrors: Array,
    components: Array,
    spreads: Array,
    coefficients: Array,
    dither: Array,
    ids: Array,
) -> None:
    """Choose each id for what those before it left of `coefficients`. Both these and `dither` are overwritten."""
    for position in range(len(components)):
        for row in range(len(ids)):
            wanted = dither[row, position]
            for axis in range(RANK):
                wanted[axis] += coefficients[row, components[position, axis]] / spreads[position, axis]
            chosen = ids[row, position] = nearest_id(corners, mirrors, wanted)
            for axis in range(RANK):
                coefficients[row, components[position, axis]] -= points[chosen, axis] * spreads[position, axis]


@kernel
def _add_points(points: Array, components: Array, spreads: Array, ids: Array, lengths: Array, sums: Array) -> None:
    for row in range(len(ids)):
        for position in range(min(lengths[row], len(components))):
            for axis in range(RANK):
                sums[row, components[position, axis]] += points[ids[row, position], axis] * spreads[position, axis]
