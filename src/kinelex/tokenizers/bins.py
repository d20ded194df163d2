"""`bins`: one token a number."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import Normalizer
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.tokenizers.base import Request, Tokenizer, fixed_length_ids
from kinelex.tokenizers.precision import smallest
from kinelex.tokenizers.tokens import Tokens

DEFAULT_BINS = 256
MOST_BINS = 65_536
MARGIN = 0.1
"""A fitted range is widened by this share on each side, for episodes not yet seen."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Bins(Tokenizer):
    """Equal bins from `low` to `high`, each decoded to its centre. Values outside are clipped, and counted."""

    name = "bins"
    baseline = "fixed length"
    low: Array
    high: Array
    """Each (D,), normalised. They coincide for a constant dimension, which then decodes exactly."""

    @classmethod
    def sweep(cls, horizon: int) -> list[dict[str, Any]]:
        return [{"vocab_size": size} for size in (16, 64, 256, 1024)]

    @classmethod
    def fit(cls, request: Request, *, low: ArrayLike | None = None, high: ArrayLike | None = None) -> Self:
        """The bins span `low..high` in robot units; by default all the data, or -1..1 if it came normalised."""
        normalizer, precision = request.normalizer, request.precision
        least, most = normalizer.apply(request.low), normalizer.apply(request.high)
        if low is not None or high is not None:
            normalizer, (least, most) = Normalizer.identity(len(least)), given_range(low, high, len(least))
        elif precision is not None:
            least, most = widened(least, most)
        elif normalizer.is_identity:
            least, most = -np.ones_like(least), np.ones_like(most)
        size = request.vocab_size or (DEFAULT_BINS if precision is None else MOST_BINS)
        bins = cls(**request.common(normalizer), vocab_size=size, low=least, high=most)
        if precision is None:
            return bins

        def errors(count: int) -> Array:
            measured = replace(bins, vocab_size=count).errors(request.chunks)
            half_width = (most - least) * normalizer.scale / (2 * count)
            return np.maximum(abs(measured), half_width) if precision.kind == "tolerance" else measured

        if precision.excess(errors(size)) > 1 + 1e-9:
            precision.refuse(f"bins with {size} ids", errors(size), "allow a larger vocab_size")
        return replace(bins, vocab_size=smallest(lambda count: precision.excess(errors(count)) <= 1 + 1e-9, 2, size))

    @classmethod
    def covering(cls, targets: Array) -> dict[str, Any]:
        return {"low": np.minimum(targets.min((0, 1)), -1), "high": np.maximum(targets.max((0, 1)), 1)}

    @classmethod
    def unwraps(cls, options: Mapping[str, Any], normalized: bool) -> bool:
        return not normalized and options.get("low") is None

    @property
    def stepwise(self) -> bool:
        return True

    def encode_normalized(self, chunks: Array) -> Tokens:
        return quantize(chunks, self.low, self.high, self.vocab_size)

    def decode_normalized(self, tokens: Tokens) -> Array:
        return centres(tokens, self.horizon, self.low, self.high, self.vocab_size)


def quantize(values: Array, low: Array, high: Array, count: int) -> Tokens:
    """The bin of each of `values` (B, T, D), among `count` from `low` to `high`."""
    inside = values.clip(low, high)
    ids = np.minimum((inside - low) * (count / np.where(high > low, high - low, np.inf)), count - 1)
    clipped = np.count_nonzero(abs(inside - values) > 1e-6)
    return Tokens.full(ids.reshape(len(values), values.shape[1] * values.shape[2]), int(clipped))


def centres(tokens: Tokens, steps: int, low: Array, high: Array, count: int) -> Array:
    """The centre of each id's bin, (B, steps, D); NaN for rows of the wrong length."""
    ids, valid = fixed_length_ids(tokens, steps * len(low))
    values: Array = low + (ids.reshape(len(ids), steps, len(low)) + 0.5) * ((high - low) / count)
    values[~valid] = np.nan
    return values


def widened(low: Array, high: Array) -> tuple[Array, Array]:
    return low - MARGIN * (high - low), high + MARGIN * (high - low)


def given_range(low: ArrayLike | None, high: ArrayLike | None, dims: int) -> tuple[Array, Array]:
    """The user's bounds, each as (D,)."""
    least, most = np.asarray(low, dtype=np.float64), np.asarray(high, dtype=np.float64)
    if not {least.shape, most.shape} <= {(), (dims,)} or not (np.isfinite(most - least) & (least < most)).all():
        raise KinelexError(
            f"low and high must each be 1 or {dims} finite numbers, with low < high, not {low!r} and {high!r}."
        )
    return np.full(dims, least), np.full(dims, most)
