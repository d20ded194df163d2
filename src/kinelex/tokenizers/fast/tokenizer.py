"""The FAST tokenizer."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from kinelex.actions import ActionSpace, Normalizer
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, require_count, require_positive
from kinelex.tokenizers.base import Request, Tokenizer
from kinelex.tokenizers.fast import bpe, train, utf8
from kinelex.tokenizers.fast.dct import dct_matrix, rounded_dct, rounding_errors
from kinelex.tokenizers.fast.grammar import FastGrammar, Plausible, fit_bounds
from kinelex.tokenizers.fast.vocabulary import Vocabulary
from kinelex.tokenizers.grammar import Grammar
from kinelex.tokenizers.precision import Precision, smallest
from kinelex.tokenizers.tokens import Tokens

DEFAULT_SCALE = 10.0
DEFAULT_VOCABULARY = 1024
_LAST_CODE_POINT = 0x10FFFF


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Fast(Tokenizer):
    """Each DCT coefficient times `scale` is rounded, and spelt as the code point `coefficient - min_token`."""

    name = "fast"
    baseline = "fixed step"
    scale: float
    min_token: int
    byte_ids: Array
    merges: Array
    bounds: Array | None = None
    """(2, H * D): the coefficients that the grammar allows. A published vocabulary has none."""

    def reshaped(self, horizon: int, dims: int) -> Tokenizer:
        if not self.normalizer.is_identity or self.tolerance is not None or self.relative is not None:
            return super().reshaped(horizon, dims)
        plain: dict[str, Any] = {"space": ActionSpace.named(dims), "normalizer": Normalizer.identity(dims)}
        other = replace(self, **plain, horizon=horizon, bounds=None, spelling=None, fps=None)
        vars(other)["vocabulary"] = self.vocabulary
        return other

    @classmethod
    def sweep(cls, horizon: int) -> list[dict[str, Any]]:
        return [{"scale": scale} for scale in (2, 5, 10, 25)]

    @classmethod
    def fit(cls, request: Request, *, scale: float | None = None) -> Self:
        """`scale` is 10 by default; for a precision, the lowest that meets it."""
        size = require_count(request.vocab_size or DEFAULT_VOCABULARY, "The vocab_size of fast", train.BASE_SIZE)
        normalizer = request.normalizer
        if request.precision is None:
            scale = DEFAULT_SCALE if scale is None else require_positive(scale, "scale")
        elif scale is None:
            normalizer, scale = _scale_for(request, request.precision)
        else:
            raise KinelexError(
                f"Got scale={scale} and a {request.precision.kind}, which sets the scale. Give only one."
            )
        coefficients = rounded_dct(normalizer.apply(request.chunks), scale)
        if (largest := abs(coefficients).max()) > train.REACH:
            raise KinelexError(
                f"At scale {scale:g} a coefficient reaches {largest:,}, past the {train.REACH:,} that fast can spell. "
                f"Normalise the chunks, or use a scale of at most {scale * train.REACH / largest:.3g}."
            )
        byte_ids, merges = train.train(coefficients, size)
        common = request.common(normalizer)
        return cls(
            **common,
            vocab_size=train.BASE_SIZE + len(merges),
            scale=scale,
            min_token=-train.ZERO,
            byte_ids=byte_ids,
            merges=merges,
            bounds=fit_bounds(coefficients.reshape(request.chunks.shape)),
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.byte_ids, self.merges, self.vocab_size)

    @cached_property
    def _plausible(self) -> Plausible | None:
        return None if self.bounds is None else Plausible(self.vocabulary, self.bounds - self.min_token)

    @cached_property
    def _synthesis(self) -> Array:
        return np.ascontiguousarray(dct_matrix(self.horizon).T / self.scale)

    @property
    def length(self) -> None:
        return None

    def grammar(self, batch: int = 1) -> Grammar:
        return FastGrammar(batch, self.vocabulary, self.horizon * self.dims, self._plausible)

    def encode_normalized(self, chunks: Array) -> Tokens:
        points, words = rounded_dct(chunks, self.scale), self.vocabulary
        points -= self.min_token
        unsigned = points.view(np.uint32)
        if (highest := int(unsigned.max(initial=0))) > _LAST_CODE_POINT:
            lost = int(unsigned.argmax())
        else:
            flat, lengths, lost = bpe.encode(points, words.symbols(highest), words.byte_ids, words.merges, words.ranks)
        if lost >= 0:
            raise KinelexError(
                f"This vocabulary cannot spell the DCT coefficient {points.flat[lost] + self.min_token} of "
                f"{self.space.names[lost % self.dims]!r} (scale {self.scale:g}, lowest {self.min_token}). "
                "Normalise the chunks as they were for the fit, or fit on these."
            )
        return Tokens.from_flat(flat, lengths)

    def decode_normalized(self, tokens: Tokens) -> Array:
        return np.matmul(self._synthesis, self._expand(tokens)[0].reshape(len(tokens), self.horizon, self.dims))  # type: ignore[no-any-return]

    def explain(self, ids: list[int]) -> str:
        count = self._expand(Tokens.of([ids]))[1][0]
        found = "a broken byte sequence" if count < 0 else count
        return f"expected {self.horizon * self.dims} coefficients, but its {len(ids)} ids expand to {found}"

    def _expand(self, tokens: Tokens) -> tuple[Array, Array]:
        coefficients, counts = np.empty((len(tokens), self.horizon * self.dims)), np.empty(len(tokens), np.int64)
        ids = np.ascontiguousarray(tokens.ids)
        utf8.expand(ids, tokens.lengths, *self.vocabulary.expansions, self.min_token, coefficients, counts)
        return coefficients, counts


def _scale_for(request: Request, precision: Precision) -> tuple[Normalizer, float]:
    """Rounding errs alike in all normalised dimensions, so each is scaled in proportion to the error allowed in it."""
    units = precision.target * (request.normalizer.scale / precision.target).max()
    normalizer = Normalizer(request.normalizer.offset, units)
    horizon = request.chunks.shape[1]
    coefficients = dct_matrix(horizon) @ normalizer.apply(request.chunks)
    extreme = abs(normalizer.apply([request.low, request.high])).max()
    finest = train.REACH / (1.5 * horizon**0.5 * max(extreme, 1e-3))
    scales = finest * 0.995 ** np.arange(4000)[::-1]

    def errors(i: int) -> Array:
        return np.asarray(rounding_errors(coefficients, scales[i]) * (units / precision.aim))

    if precision.excess(errors(-1)) > 1:
        precision.refuse("fast", errors(-1), "use cascade")
    return normalizer, float(scales[smallest(lambda i: precision.excess(errors(i)) <= 1, 0, len(scales) - 1)])
