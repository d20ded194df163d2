"""The remainder's transform and coder, as array operations around the kernels."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.precise import decoder, encoder
from kinelex.tokenizers.cascade.precise.model import (
    BAND_STARTS,
    CONTEXTS,
    PROBABILITY_BITS,
    SPREAD,
    SYMBOLS,
    UNIT,
    Model,
)
from kinelex.tokenizers.tokens import Tokens

ERROR_PER_BIT = 0.125
"""The squared error, in steps, that the encoder accepts to save one bit."""
EXTRA_BITS = np.maximum(np.arange(SYMBOLS) // 4 - 1, 0)


class Quantized(NamedTuple):
    values: Array
    sizes: Array
    """Each (B, window + H * dims), after one window of zeros."""
    differences: Array
    contexts: Array
    rows: Array


class Extras(NamedTuple):
    """What a sequence holds beside its coefficients."""

    wild: Array
    """(B,): the chunk leaves the familiar range."""
    switches: Array
    """(B, switches, H): the level of each two-level dimension."""
    patches: Array
    literals: Array
    """Each (B, H * D): corrections to single values, and the bits of those that are given outright."""


@dataclass(frozen=True, eq=False)
class Remainder:
    step: float
    shapes: Array
    """(H, H): a column for each shape over time, slowest first."""
    mixes: Array
    """(dims, D): the dimensions that each column of coefficients moves."""
    bounds: Array
    means: Array
    spreads: Array
    floors: Array

    @cached_property
    def model(self) -> Model:
        bands = np.searchsorted(BAND_STARTS, np.arange(len(self.shapes)), side="right") - 1
        return Model(self.bounds, self.means, self.spreads, self.floors, bands)

    @cached_property
    def _analysis(self) -> tuple[Array, Array]:
        return np.linalg.inv(self.shapes), np.linalg.pinv(self.mixes) / self.step

    @cached_property
    def _costs(self) -> Array:
        bits = PROBABILITY_BITS - np.log2(np.maximum(np.diff(self.bounds), 1))
        bits[SPREAD:, 1:] += 1 + EXTRA_BITS[1:]
        return np.asarray(ERROR_PER_BIT * bits)

    def analyze(self, residuals: Array) -> Array:
        """Residuals (B, H, D) to coefficients (B, H, dims), in steps."""
        over_time, over_dims = self._analysis
        return np.asarray(over_time @ residuals @ over_dims)

    def synthesize(self, values: Array) -> Array:
        """Quantised values to residuals (B, H, D). Every sum is exact."""
        dims = len(self.mixes)
        table = values[:, self.means.shape[2] :].reshape(len(values), len(self.shapes), dims)
        residuals: Array = self.shapes @ np.rint(table.astype(np.float64) @ self.mixes)
        residuals *= self.step / UNIT
        return residuals

    def quantize(self, coefficients: Array) -> Quantized:
        count, horizon, dims = coefficients.shape
        padded, plain = (count, self.means.shape[2] + horizon * dims), (count, horizon * dims)
        result = Quantized(*(np.zeros(shape, np.int32) for shape in (padded, padded, plain, plain, count)))
        encoder.quantize(self.model, self._costs, coefficients, *result, np.zeros((2, horizon + 1)))
        return result

    def write(
        self, base: int, bounded: bool, quantized: Quantized, extras: Extras, hints: Array
    ) -> tuple[Tokens, Array]:
        """The ids, and how often each symbol came in each context."""
        count, size = (
            len(hints),
            hints.shape[1] * hints.shape[2] + quantized.differences.shape[1] + extras.patches.shape[1],
        )
        events, lengths = np.empty(100 * size + len(self.shapes) + 8, np.int32), np.empty(count, np.int64)
        room = 64 * count + 4096
        while True:
            flat, counts = np.empty(room, np.int64), np.zeros(CONTEXTS * SYMBOLS, np.int32)
            parts = extras.wild, extras.switches, hints, *quantized[2:], extras.patches, extras.literals
            if encoder.write(self.model, base, bounded, *parts, events, counts, flat, lengths) == count:
                return Tokens.from_flat(flat, lengths), counts.reshape(CONTEXTS, SYMBOLS)
            room *= 8

    def read(self, base: int, bounded: bool, tokens: Tokens, hints: Array) -> tuple[Array, Extras, Array]:
        """The quantised values, the extras (without patch columns if none has one), and which rows are complete."""
        count, (dims, width), horizon = len(tokens), self.mixes.shape, len(self.shapes)
        values = np.zeros((count, self.means.shape[2] + horizon * dims), np.int32)
        patches, literals = np.zeros((count, horizon * width), np.int32), np.empty((count, horizon * width), np.int64)
        extras = Extras(np.empty(count, np.bool_), np.empty(hints.shape, np.int8), patches, literals)
        state, sizes, complete = (
            np.empty(decoder.STATE_SIZE, np.int64),
            np.zeros(values.shape[1], np.int32),
            np.empty(count, np.bool_),
        )
        ids = np.ascontiguousarray(tokens.ids)
        patched = decoder.read(
            self.model,
            base,
            bounded,
            ids,
            tokens.lengths,
            hints,
            state,
            *extras[:2],
            values,
            sizes,
            *extras[2:],
            complete,
        )
        return values, extras if patched else extras._replace(patches=patches[:, :0]), complete
