"""Padded chunks come from any robot. One that the binding does not suit is spelt under the prior instead.

Such a row starts with the last id, which is otherwise never written, and an id that gives its layout: twice the
robot's width, plus the place of its padding among `PADDINGS`.
"""

from dataclasses import dataclass, field

import numpy as np

from kinelex.actions import Normalizer
from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.binding import Binding
from kinelex.tokenizers.cascade.codebook import Codebook
from kinelex.tokenizers.cascade.fit import prior_binding
from kinelex.tokenizers.tokens import PAD, Tokens

PADDINGS = 0.0, -1.0
"""What padded dimensions hold: zeros, or what openpi's quantile scaling makes of them."""
HEADER = 2
WIDTH_STEP = 4
"""Before a padding of -1, widths are rounded up to a multiple of this: a closed gripper holds that value too."""
HEADROOM = 1.5


def padded_dims(low: Array, high: Array) -> int:
    """How many of the last dimensions, with extremes `low` and `high` (D,), hold nothing but padding."""
    padding = (low == high) & (low == low[-1]) & np.isin(low, PADDINGS)
    return int(np.logical_and.accumulate(padding[::-1]).sum())


@dataclass(frozen=True, eq=False)
class Escape:
    book: Codebook
    own: Binding
    offset: Array
    scale: Array
    """Each (D,): the normaliser that the prior assumes."""
    limit: float
    """A chunk that the own binding misses by more than this is another robot's."""
    _priors: dict[int, Binding] = field(default_factory=dict)

    def encode(self, chunks: Array, rng: np.random.Generator | None) -> Tokens:
        layouts = np.where(misses(self.book, self.own, chunks) > self.limit, _layouts_of(chunks), 0)
        groups = [np.flatnonzero(layouts == layout) for layout in np.unique(layouts)]
        joined = Tokens.join([self._encode(chunks[rows], int(layouts[rows[0]]), rng) for rows in groups])
        order = np.argsort(np.concatenate([layouts[:0], *groups]))
        return Tokens(joined.ids[order], joined.lengths[order], joined.clipped)

    def decode(self, tokens: Tokens) -> Array:
        layouts = self.layouts(tokens)
        chunks = np.empty((len(tokens), *self.own.centre.shape))
        for layout in np.unique(layouts).tolist():
            rows = layouts == layout
            skipped = HEADER if layout else 0
            body = Tokens(tokens.ids[rows, skipped:], tokens.lengths[rows] - skipped)
            chunks[rows] = self._binding(layout).decode(self.book, body)
        return chunks

    def layouts(self, tokens: Tokens) -> Array:
        """(B,): the layout that each row's header gives; 0 for a row without one."""
        header = np.full((len(tokens), HEADER), PAD)
        header[:, : tokens.ids.shape[1]] = tokens.ids[:, :HEADER]
        layouts = self.marker - header[:, 1]
        marked = (tokens.lengths >= HEADER) & (header[:, 0] == self.marker)
        return np.where(marked & (layouts >= 2) & (layouts <= 2 * len(self.scale)), layouts, 0)

    def lengths(self, tokens: Tokens) -> Array:
        """(B,): the ids that each row has once it is complete."""
        layouts = self.layouts(tokens).tolist()
        return np.array([len(self._binding(layout)) + HEADER * bool(layout) for layout in layouts])

    @property
    def marker(self) -> int:
        return len(self.book.points) - 1

    def _encode(self, chunks: Array, layout: int, rng: np.random.Generator | None) -> Tokens:
        body = self._binding(layout).encode(self.book, chunks, rng)
        if not layout:
            return body
        header = np.tile([self.marker, self.marker - layout], (len(chunks), 1))
        return Tokens.full(np.hstack([header, body.ids]), body.clipped)

    def _binding(self, layout: int) -> Binding:
        if not layout:
            return self.own
        if layout not in self._priors:
            width, padding = divmod(layout, 2)
            moving = np.arange(len(self.scale)) < width
            normalizer = Normalizer(np.where(moving, self.offset, PADDINGS[padding]), self.scale)
            self._priors[layout] = prior_binding(len(self.own.centre), normalizer, moving)
        return self._priors[layout]


def _layouts_of(chunks: Array) -> Array:
    """(B,), for chunks (B, H, D)."""
    dims = chunks.shape[2]
    negative = chunks[:, 0, -1] == PADDINGS[1]
    used = (chunks != np.where(negative, PADDINGS[1], PADDINGS[0])[:, None, None]).any(1)
    widths = (used * np.arange(dims)).max(1) + 1
    widths = np.where(negative, widths + -widths % WIDTH_STEP, widths)
    return np.asarray(np.minimum(2 * widths + negative, 2 * dims))


def misses(book: Codebook, binding: Binding, chunks: Array) -> Array:
    """(B,): how far each chunk comes back from itself, in the binding's own units."""
    errors = binding.decode(book, binding.encode(book, chunks, None)) - chunks
    with np.errstate(over="ignore"):
        return np.asarray(np.linalg.norm(errors / binding.unit * binding.weights[:, None], axis=(1, 2)))
