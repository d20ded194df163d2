"""The tokenizer interface: checks, normalising and batching around each tokenizer's own two steps."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import ActionSpace, Chunks, Normalizer, Unwrap
from kinelex.base.arrays import Array, as_floats, first_not_finite, spell
from kinelex.base.errors import DecodeError, KinelexError, PrecisionError, require_count
from kinelex.base.storage import Format, PathLike, Tree, fields_of
from kinelex.tokenizers.anchors import Anchors
from kinelex.tokenizers.grammar import FixedGrammar, Grammar
from kinelex.tokenizers.precision import Precision
from kinelex.tokenizers.tokens import Tokens

FORMAT = Format("tokenizer", migrations=[lambda tree: tree] * 2)
"""Later versions only add fields and forms. Without them a tokenizer acts as version 1 did."""
BLOCK_VALUES = 1 << 17
"""Chunks are processed in blocks of about this many values, which stay in the processor's cache."""


@dataclass(frozen=True, eq=False)
class Request:
    """What `fit_tokenizer` hands to a tokenizer's `fit`."""

    chunks: Array
    """An even sample of the chunks, (B, H, D), in robot units and recorded order, with angles unwrapped."""
    low: Array
    high: Array
    """The extremes of all the chunks, each (D,)."""
    space: ActionSpace
    normalizer: Normalizer
    precision: Precision | None
    vocab_size: int | None

    def common(self, normalizer: Normalizer | None = None) -> dict[str, Any]:
        """The fields that every tokenizer has, apart from its vocabulary size."""
        precision = self.precision
        tolerance = precision.target if precision is not None and precision.kind == "tolerance" else None
        return {
            "horizon": self.chunks.shape[1],
            "space": self.space,
            "normalizer": normalizer or self.normalizer,
            "tolerance": tolerance,
        }

    def require_met(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer with a fixed rule if it misses the precision, here or at the data's extremes."""
        if self.precision is not None:
            extremes = np.stack([self.low, self.high])[:, None].repeat(tokenizer.horizon, 1)
            bounded = self.precision.kind == "tolerance"
            errors = tokenizer.errors(np.concatenate([self.chunks, extremes]) if bounded else self.chunks)
            if self.precision.excess(errors) > 1:
                self.precision.refuse(tokenizer.name, errors, "use bins or cascade: this tokenizer's rule is fixed")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Tokenizer(ABC):
    """Turns chunks (B, horizon, dims) in robot units into ids from `first_id` up to `vocab_size`, and back.

    A subclass is a frozen dataclass whose own fields are arrays or JSON values; they are what is saved.
    """

    name: ClassVar[str]
    baseline: ClassVar[Literal["fixed length", "fixed step"] | None] = None
    """If set, `compare` also tries it at other horizons and rates, and on relative actions.

    It says what stays fixed when the data changes: the number of tokens, or the quantisation step.
    """
    universal: ClassVar[bool] = False
    """Whether an id means the same on every robot, so that robots share a model but not a fit."""
    horizon: int
    space: ActionSpace
    normalizer: Normalizer
    vocab_size: int
    tolerance: Array | None = None
    """(D,): if set, `encode` raises rather than give ids that decode further from the chunk than this."""
    spelling: Tree | None = None
    """The fitted fields of `unwrap`, where the space has angles or rotations."""
    fps: float | None = None
    """The rate of the data that it was fitted to, where that is known."""
    relative: Tree | None = None
    """The fields of `anchors`, if it codes actions relative to the state."""

    @classmethod
    @abstractmethod
    def fit(cls, request: Request) -> Tokenizer:
        """Fit to the request's chunks. A subclass's own options are further keyword arguments."""

    @classmethod
    def restore(cls, fields: Tree) -> Tokenizer:
        """From its saved fields."""
        return cls(**fields)

    @classmethod
    def sweep(cls, horizon: int) -> list[dict[str, Any]]:
        """Options of `fit_tokenizer` from coarse to fine, for the curve in `compare`. An `rmse` is in half ranges."""
        return []

    @classmethod
    def covering(cls, targets: Array) -> dict[str, Any]:
        """The options of `fit` under which a network's normalised targets (B, H, D) are not clipped, if it has some."""
        return {}

    @classmethod
    def unwraps(cls, options: Mapping[str, Any], normalized: bool) -> bool:
        """Whether a fit with `options` may move angles past their seam. One with a fixed range would clip them."""
        return True

    @abstractmethod
    def encode_normalized(self, chunks: Array) -> Tokens:
        """Encode finite, normalised chunks (B, H, D)."""

    def encode_dithered(self, chunks: Array, rng: np.random.Generator) -> Tokens:
        """`encode_normalized`, but drawn from the nearby spellings, if the tokenizer has several."""
        return self.encode_normalized(chunks)

    @abstractmethod
    def decode_normalized(self, tokens: Tokens) -> Array:
        """Decode ids from the vocabulary to normalised chunks (B, H, D), with NaN for rows that spell none."""

    @property
    def dims(self) -> int:
        return len(self.space)

    @cached_property
    def unwrap(self) -> Unwrap | None:
        """Gives equal poses equal ids, and decodes them into the range that the data used."""
        return None if self.spelling is None else Unwrap(self.space, **self.spelling)

    @cached_property
    def anchors(self) -> Anchors | None:
        return None if self.relative is None else Anchors(self.space, **self.relative)

    @property
    def first_id(self) -> int:
        return 0

    @property
    def length(self) -> int | None:
        """The ids in every sequence, or `None` if that varies."""
        return self.horizon * self.dims

    @property
    def stepwise(self) -> bool:
        """Whether each id spells one number, in the chunk's own order."""
        return False

    def grammar(self, batch: int = 1) -> Grammar:
        """The grammar of `batch` empty sequences."""
        return FixedGrammar(batch, self.vocab_size, np.full(self.length or 0, self.vocab_size), self.first_id)

    def embeddings(self, width: int) -> Array | None:
        """Rows (vocab_size, width) of mean square 1, alike for ids that mean alike; `None` if ids have no geometry."""
        if not self.stepwise:
            return None
        waves = np.arange(1, require_count(width, "width") + 1)
        rows = np.cos(np.pi * np.linspace(0, 1, self.vocab_size - self.first_id)[:, None] * waves) / waves**0.5
        return np.pad(rows / np.sqrt(np.mean(rows**2)), ((self.first_id, 0), (0, 0))).astype(np.float32)

    def reshaped(self, horizon: int, dims: int) -> Tokenizer:
        """The same vocabulary for normalised chunks of another shape, if it serves any."""
        raise KinelexError(
            f"This tokenizer takes chunks of shape ({self.horizon}, {self.dims}), not ({horizon}, {dims}). "
            "Fit one for them."
        )

    def sample(self, logits: Callable[[Array, int], Array], noise: Array, temperature: float = 1.0) -> Array:
        """Chunks (B, H, D) to act on, drawn under the grammar from standard normal `noise` (B, N).

        `logits` takes the previous ids (B,) and the position, and scores the next. Both count ids from `first_id`.
        """
        from scipy.special import ndtr

        grammar = self.grammar(len(noise))

        def scores(tokens: Tokens) -> Array:
            position = tokens.ids.shape[1]
            previous = (tokens.ids[:, -1] - self.first_id).clip(0) if position else np.zeros(len(noise), np.int64)
            own = logits(previous, position)
            whole = np.pad(own, ((0, 0), (self.first_id, 0))) if self.first_id else own
            return grammar.settle(whole) / max(temperature, 1e-6)

        return self.decode(grammar.sample(scores, ndtr(noise.astype(np.float64))))

    def explain(self, ids: list[int]) -> str:
        """Why `ids` spell no chunk."""
        return f"expected {self.length} ids that the grammar allows, but got {len(ids)}"

    def encode(
        self,
        chunks: Chunks | ArrayLike,
        *,
        state: ArrayLike | None = None,
        rng: np.random.Generator | None = None,
        max_tokens: int | None = None,
    ) -> Tokens:
        """Ids for chunks (B, H, D), or for one chunk (H, D) as a batch of one.

        Args:
            state: (B, S), the state at each chunk's start. Only a relative tokenizer reads it.
            rng: For training: gives a nearby valid spelling each time, in place of the nearest.
            max_tokens: A longer sequence raises, unless the tokenizer can shorten it and still decode.
        """
        batch = chunks if isinstance(chunks, Chunks) else as_floats(chunks, "Chunks")
        shape = batch.shape
        if len(shape) not in (2, 3) or shape[-2:] != (self.horizon, self.dims):
            raise KinelexError(f"This tokenizer takes chunks of shape (B, {self.horizon}, {self.dims}), not {shape}.")
        rows = batch if len(shape) == 3 else batch[None]
        states = self._states(state, len(rows))
        seed = None if rng is None else int(rng.integers(1 << 62))

        def encode_block(block: slice) -> Tokens:
            own_rng = None if seed is None else np.random.default_rng([seed, block.start])
            return self._encode_block(np.asarray(rows[block]), states[block], own_rng, block.start)

        parts = self._in_blocks(len(rows), encode_block)
        tokens = parts[0] if len(parts) == 1 else Tokens.join(parts)
        if max_tokens is None or tokens.ids.shape[1] <= require_count(max_tokens, "max_tokens"):
            return tokens
        return self._shorten(tokens, max_tokens)

    def decode(self, tokens: Any, *, state: ArrayLike | None = None) -> Array:
        """Chunks (B, H, D) in robot units, from `Tokens` or a list of id lists. Malformed ids raise.

        A relative tokenizer needs the `state` (B, S) at each chunk's start.
        """
        batch = Tokens.of(tokens)
        chunks, valid = self.try_decode(batch, state=state)
        if not valid.all():
            row = int(valid.argmin())
            raise DecodeError(
                f"Row {row} spells no {self.horizon} x {self.dims} chunk: {self.explain(batch[row])}. "
                "Sample under tokenizer.grammar(), or use try_decode() to flag such rows."
            )
        return chunks

    def try_decode(self, tokens: Any, *, state: ArrayLike | None = None) -> tuple[Array, Array]:
        """Chunks (B, H, D) and which of them are valid, (B,). Malformed rows are NaN; foreign ids still raise."""
        batch = Tokens.of(tokens)
        if len(batch) <= self._block_rows:
            chunks = self._decode_block(batch, 0)
        else:
            chunks = np.empty((len(batch), self.horizon, self.dims))
            self._in_blocks(
                len(batch), lambda rows: np.copyto(chunks[rows], self._decode_block(batch.take(rows), rows.start))
            )
        valid = ~np.isnan(chunks[:, 0, 0])
        if self.anchors is not None:
            chunks[valid] = self.anchors.targets(chunks[valid], self._states(state, len(batch))[valid])
        return chunks, valid

    def errors(self, chunks: Array) -> Array:
        """Decoded minus original, (B, H, D), in robot units, whether or not it keeps to `tolerance`.

        A relative tokenizer takes offsets from the state here.
        """
        return self._errors(self.encode_normalized(self._normalize(chunks)), chunks, 0)

    def save(self, folder: PathLike) -> None:
        """Write `tokenizer.safetensors`, with the action space and the normaliser. Another one there is kept."""
        FORMAT.save(folder, self.state())

    def state(self) -> Tree:
        """Everything that `restore_tokenizer` needs, as plain data."""
        own = fields_of(self)
        unset = [field.name for field in fields(self) if field.default is None and own[field.name] is None]
        for name in set(unset) - {"tolerance"}:  # so that a tokenizer of version 1 keeps its fingerprint
            del own[name]
        return own | {
            "name": self.name,
            "space": msgspec.to_builtins(self.space),
            "normalizer": dict(vars(self.normalizer)),
        }

    def _shorten(self, tokens: Tokens, budget: int) -> Tokens:
        lengths = tokens.summary(budget)
        raise KinelexError(
            f"{lengths.over_budget:.0%} of the chunks need more than max_tokens={budget}: p50 is {lengths.p50:g}, p99 "
            f"{lengths.p99:g} and the largest {lengths.max}. Raise the budget, fit more coarsely, or use cascade."
        )

    def _states(self, state: ArrayLike | None, count: int) -> Array:
        return np.zeros((count, 0)) if self.anchors is None else self.anchors.checked(state, count)

    def _encode_block(self, chunks: Array, states: Array, rng: np.random.Generator | None, first: int) -> Tokens:
        if (index := first_not_finite(chunks)) is not None:
            raise KinelexError(
                f"Chunk {first + index[0]} is {spell(chunks[index])} at step {index[1]} of "
                f"{self.space.names[index[2]]!r}. Actions must be finite: repair or remove it."
            )
        if self._projects:
            self._require_switched(chunks, first)
        if self.anchors is not None:
            chunks = self.anchors.offsets(chunks, states)
        normalized = self._normalize(chunks)
        tokens = self.encode_normalized(normalized) if rng is None else self.encode_dithered(normalized, rng)
        if self.tolerance is not None:
            errors = abs(self._errors(tokens, chunks, first))
            if (beyond := errors > self.tolerance * (1 + 1e-9)).any():
                row, step, i = np.argwhere(beyond)[0]
                raise PrecisionError(
                    f"Chunk {first + row} would come back {errors[row, step, i]:.3g} off on {self.space.names[i]!r} "
                    f"(value {chunks[row, step, i]:g}), past the tolerance of {self.tolerance[i]:g}. Fit on data like "
                    "it, or use cascade, which keeps its tolerance on any valid action."
                )
        return tokens

    def _errors(self, tokens: Tokens, chunks: Array, first: int) -> Array:
        decoded = self._decode_block(tokens, first)
        if self.unwrap is not None:
            decoded = self.unwrap.circles.nearest(decoded, chunks)
        return np.asarray(decoded - chunks)

    def _require_switched(self, chunks: Array, first: int) -> None:
        for i, d in enumerate(self.space.dimensions):
            if d.gripper == "binary" and d.open is not None and d.closed is not None:
                values = chunks[..., i]
                if (
                    between := np.minimum(abs(values - d.open), abs(values - d.closed)) > 0.01 * abs(d.open - d.closed)
                ).any():
                    raise KinelexError(
                        f"{d.name!r} is declared binary ({d.open:g} or {d.closed:g}), but chunk "
                        f"{first + between.any(1).argmax()} holds {values[between][0]:g}. Declare it continuous."
                    )

    def _decode_block(self, tokens: Tokens, first: int) -> Array:
        ids, lowest = tokens.ids, self.first_id
        foreign = (ids - lowest).view(np.uint64) >= self.vocab_size - lowest
        if foreign.any() and (foreign := foreign & tokens.mask).any():
            row, position = np.argwhere(foreign)[0]
            raise DecodeError(
                f"Id {ids[row, position]} (row {first + row}, position {position}) is outside this tokenizer's "
                f"vocabulary, {lowest} to {self.vocab_size - 1}. Check that it came from this tokenizer."
            )
        chunks = self.decode_normalized(tokens)
        if self._scaled:
            chunks = self.normalizer.invert(chunks)
        if self._projects:
            valid = ~np.isnan(chunks[:, 0, 0])
            for columns in self.space.quaternions():
                valid &= chunks[..., columns].any(-1).all(-1)
            chunks[valid], chunks[~valid] = self.space.project(chunks[valid]), np.nan
        return chunks if self.unwrap is None else self.unwrap.invert(chunks)

    def _normalize(self, chunks: Array) -> Array:
        if self.unwrap is not None:
            chunks = self.unwrap.each(chunks) if self.stepwise else self.unwrap.apply(chunks)
        return self.normalizer.apply(chunks) if self._scaled else chunks

    def _in_blocks[T](self, count: int, work: Callable[[slice], T]) -> list[T]:
        blocks = [slice(start, start + self._block_rows) for start in range(0, max(count, 1), self._block_rows)]
        if len(blocks) < 2 or (threads := thread_count()) == 1:
            return [work(block) for block in blocks]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, blocks))

    @cached_property
    def _block_rows(self) -> int:
        return max(1, BLOCK_VALUES // (self.horizon * self.dims))

    @cached_property
    def _scaled(self) -> bool:
        return not self.normalizer.is_identity

    @cached_property
    def _projects(self) -> bool:
        return any(d.gripper == "binary" for d in self.space.dimensions) or bool(self.space.quaternions())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(horizon={self.horizon}, dims={self.dims}, vocab_size={self.vocab_size})"


def thread_count() -> int:
    """Threads for large batches: `OMP_NUM_THREADS` if it is set, else the cores, up to 8."""
    return max(1, int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or min(os.cpu_count() or 1, 8)))


def fixed_length_ids(tokens: Tokens, length: int, fill: int = 0) -> tuple[Array, Array]:
    """Ids (B, length), with `fill` for the rows of another length; and which rows had the right one, (B,)."""
    valid = tokens.lengths == length
    if tokens.ids.shape[1] < length:
        return np.full((len(tokens), length), fill), valid
    return tokens.ids[:, :length] if valid.all() else np.where(valid[:, None], tokens.ids[:, :length], fill), valid
