"""Stages, remainder, two-level dimensions and patches, put together."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.base import Request, Tokenizer
from kinelex.tokenizers.cascade.precise.encoder import LITERAL
from kinelex.tokenizers.cascade.precise.fit import fit_cascade
from kinelex.tokenizers.cascade.precise.model import LARGEST
from kinelex.tokenizers.cascade.precise.remainder import Extras, Remainder
from kinelex.tokenizers.cascade.precise.stages import Stages
from kinelex.tokenizers.grammar import Grammar
from kinelex.tokenizers.tokens import Tokens


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class PreciseCascade(Tokenizer):
    """A chunk is `centre + unit * (stages + remainder)`, clipped to `low..high` unless its ids say otherwise.

    It scales chunks itself, so that its guarantees hold in robot units; its normaliser is the identity.
    """

    name = "cascade"
    centre: Array
    unit: Array
    low: Array
    high: Array
    reach: Array
    """Each (D,), in robot units. A value further off than `reach` gets a patch."""
    switched: Array
    """(D,), true where only `low` and `high` occur: these dimensions are coded exactly."""
    additive: dict[str, Any]
    coder: dict[str, Any]
    """The fields of `stages` and of `remainder`."""

    @cached_property
    def stages(self) -> Stages:
        return Stages(**self.additive)

    @cached_property
    def remainder(self) -> Remainder:
        return Remainder(**self.coder)

    @property
    def length(self) -> None:
        return None

    def grammar(self, batch: int = 1) -> Grammar:
        return _CascadeGrammar(batch, self)

    def _shorten(self, tokens: Tokens, budget: int) -> Tokens:
        return tokens.prefix(budget)

    def encode_normalized(self, chunks: Array) -> Tokens:
        return self.encode_counting(chunks)[0]

    def decode_normalized(self, tokens: Tokens) -> Array:
        coarse, values, extras, _ = self._read(tokens)
        chunks = self._render(coarse, values, extras)
        chunks[tokens.lengths == 0] = np.nan
        return chunks

    def explain(self, ids: list[int]) -> str:
        return "it holds no id" if not ids else "it gives a quaternion of length zero"

    def complete(self, tokens: Tokens) -> Array:
        """(B,), true for the rows that have reached their end."""
        return self._read(tokens)[3]

    def scaled(self, chunks: Array) -> Array:
        """Chunks (B, H, D) in robot units to the (B, H * D) that the stages approximate."""
        centre, unit = self._tiled[:2]
        with np.errstate(over="ignore"):
            values: Array = (chunks.reshape(len(chunks), len(unit)) - centre) / unit
        limit = LARGEST * self.coder["step"] / np.sqrt(len(unit))
        return values.clip(-limit, limit, out=values)

    @cached_property
    def _tiled(self) -> Array:
        """Centre, unit, low, high and reach, each (H * D,): NumPy is slow over a short last axis."""
        return np.tile([self.centre, self.unit, self.low, self.high, self.reach], self.horizon)

    @cached_property
    def _switches(self) -> Array:
        return np.flatnonzero(self.switched & (self.low < self.high))

    def _hints(self, coarse: Array) -> Array:
        """(B, switches, H), from 0 to 7: where the stages put each switch between its levels."""
        i = self._switches
        values = coarse.reshape(len(coarse), self.horizon, self.dims)[..., i] * self.unit[i] + self.centre[i]
        return np.ascontiguousarray(
            ((values - self.low[i]) / (self.high[i] - self.low[i]) * 8).clip(0, 7).transpose(0, 2, 1), np.int8
        )

    def encode_counting(self, chunks: Array) -> tuple[Tokens, Array]:
        """The ids, and the counts of the remainder's symbols."""
        count, i, values = len(chunks), self._switches, self.scaled(chunks)
        ids = self.stages.choose(values)
        coarse = self.stages.render(ids)
        values -= coarse
        quantized = self.remainder.quantize(self.remainder.analyze(values.reshape(chunks.shape)))
        flat, (*_, low, high, reach) = chunks.reshape(values.shape), self._tiled
        switches = np.ascontiguousarray((chunks[..., i] > (self.low[i] + self.high[i]) / 2).transpose(0, 2, 1), np.int8)
        wild = ((flat < low - reach / 2) | (flat > high + reach / 2)).any(1)
        if len(i):
            wild |= (
                np.minimum(abs(chunks[..., i] - self.low[i]), abs(chunks[..., i] - self.high[i])) > self.reach[i]
            ).any((1, 2))
        extras = Extras(wild, switches, np.zeros((count, 0), np.int32), np.zeros((count, 0), np.int64))
        if self.tolerance is not None or wild.any():
            extras = self._patched(flat.astype(np.float64), coarse, quantized.values, extras)
        rest, counts = self.remainder.write(
            self.vocab_size, self.tolerance is not None, quantized, extras, self._hints(coarse)
        )
        return Tokens(np.concatenate([ids, rest.ids], axis=1), rest.lengths + ids.shape[1]), counts

    def _patched(self, wanted: Array, coarse: Array, values: Array, extras: Extras) -> Extras:
        """Add the patches that bring every value within reach, checked against what the decoder will compute."""
        reach, checked = self._tiled[4], (extras.wild | (self.tolerance is not None))[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            while True:
                rough = self._render(coarse, values, extras).reshape(wanted.shape)
                steps = np.rint((wanted - rough) / (2 * reach)).clip(-LARGEST, LARGEST) * checked
                missed = (abs(rough + steps * (2 * reach) - wanted) > reach) & checked
                if not (missed.any(1) & ~extras.wild).any():
                    patches = np.where(missed, LITERAL, steps).astype(np.int32)
                    return extras._replace(patches=patches, literals=wanted.view(np.int64))
                extras = extras._replace(wild=extras.wild | missed.any(1))

    def _read(self, tokens: Tokens) -> tuple[Array, Array, Extras, Array]:
        stages = len(self.stages)
        ids = tokens.ids if tokens.ids.shape[1] >= stages else np.pad(tokens.ids, ((0, 0), (0, stages)))
        coarse = self.stages.render(ids[:, :stages], tokens.lengths)
        rest = Tokens(ids[:, stages:], np.maximum(tokens.lengths - stages, 0))
        return coarse, *self.remainder.read(self.vocab_size, self.tolerance is not None, rest, self._hints(coarse))

    def _render(self, coarse: Array, values: Array, extras: Extras) -> Array:
        centre, unit, low, high, reach = self._tiled
        chunks = self.remainder.synthesize(values)
        flat, i = chunks.reshape(coarse.shape), self._switches
        flat += coarse
        flat *= unit
        flat += centre
        if len(i):
            chunks[..., i] = np.where(extras.switches.transpose(0, 2, 1), self.high[i], self.low[i])
        tame = ~extras.wild[:, None] if extras.wild.any() else True
        np.minimum(np.maximum(flat, low, out=flat, where=tame), high, out=flat, where=tame)
        if extras.patches.size:
            rows, places = np.nonzero(extras.patches)
            patches, literals, wild = (
                extras.patches[rows, places],
                extras.literals[rows, places].view(np.float64),
                extras.wild[rows],
            )
            moved = flat[rows, places] + np.where(patches == LITERAL, 0, patches) * (2 * reach[places])
            familiar = np.where(
                self.switched[places % self.dims], flat[rows, places], moved.clip(low[places], high[places])
            )
            flat[rows, places] = np.where(
                wild, np.where((patches == LITERAL) & np.isfinite(literals), literals, moved), familiar
            )
        return chunks

    @classmethod
    def fit(cls, request: Request) -> Self:
        return fit_cascade(cls, request)


class _CascadeGrammar(Grammar):
    """Every id is allowed until the sequence has determined all of its symbols."""

    def __init__(self, batch: int, tokenizer: PreciseCascade) -> None:
        super().__init__(batch)
        self._tokenizer = tokenizer

    def _allowed(self) -> Array:
        return np.ones(self._tokenizer.vocab_size, bool)

    def _advance(self, rows: Array, ids: Array) -> Array:
        return self._tokenizer.complete(self.tokens.take(rows))
