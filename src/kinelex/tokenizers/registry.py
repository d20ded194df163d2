"""Tokenizers by name: fitting, loading, and registering your own."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import ActionSpace, Chunks, Normalizer, Statistics, Unwrap
from kinelex.base.arrays import require_finite
from kinelex.base.errors import KinelexError, lookup, reading, require_count
from kinelex.base.storage import PathLike, Tree
from kinelex.tokenizers.base import FORMAT, Request, Tokenizer
from kinelex.tokenizers.bins import Bins
from kinelex.tokenizers.bspline import BSpline
from kinelex.tokenizers.cascade import Cascade
from kinelex.tokenizers.fast import Fast, load_published
from kinelex.tokenizers.openvla import OpenVLA
from kinelex.tokenizers.precision import Precision
from kinelex.tokenizers.rt1 import RT1
from kinelex.tokenizers.shared import Shared

TOKENIZERS: dict[str, type[Tokenizer]] = {kind.name: kind for kind in (Bins, RT1, OpenVLA, Fast, BSpline, Cascade)}
UNFITTED = "cascade+"
"""What `load_tokenizer` calls the cascade that serves any robot without a fit."""
MOST_VOCABULARY = 1 << 20
MOST_HORIZON = 2000
MOST_UNFITTED_DIMS = 256
SAMPLE_VALUES = 12_000_000
SAMPLE_CHUNKS = 50_000
"""A fit sees every frame's range, but at most this many values and chunks, evenly spread."""


def register_tokenizer[T: type[Tokenizer]](kind: T) -> T:
    """Class decorator: makes a `Tokenizer` subclass known by its `name`, to `fit_tokenizer` and `compare`."""
    TOKENIZERS[kind.name] = kind
    return kind


def fit_tokenizer(
    name: str,
    chunks: Chunks | ArrayLike,
    *,
    vocab_size: int | None = None,
    tolerance: ArrayLike | None = None,
    rmse: ArrayLike | None = None,
    normalize: str | Normalizer = "quantile",
    space: ActionSpace | None = None,
    whole: Statistics | None = None,
    **options: Any,
) -> Tokenizer:
    """Fit a tokenizer to chunks (B, H, D).

    Args:
        name: bins, rt1, openvla, fast, bspline, cascade, or one that you registered.
        vocab_size: The most ids to use.
        tolerance: The largest error allowed, in the units of `chunks`: one number, or one a dimension.
        rmse: The RMS error allowed instead: one number for all dimensions of a unit together, or one a dimension.
        normalize: quantile, minmax, zscore, none (the chunks are normalised already), or a `Normalizer`.
        space: What the dimensions mean, for chunks that are a plain array.
        whole: The statistics of a larger dataset, where `chunks` are a sample of it.
        options: The tokenizer's own, such as `scale` for fast.
    """
    kind = lookup("tokenizer", name, TOKENIZERS)
    for option in options:
        lookup(f"option of {name}", option, dict(list(inspect.signature(kind.fit).parameters.items())[1:]))
    batch = Chunks.of(chunks, space)
    count, horizon, dims = batch.shape
    require_count(horizon, "The horizon", most=MOST_HORIZON)
    if not count:
        raise KinelexError("There are no chunks to fit on: the batch is empty.")
    if vocab_size is not None:
        vocab_size = require_count(vocab_size, "vocab_size", 2, MOST_VOCABULARY)
    frames = batch.frames()
    require_finite(frames if isinstance(chunks, Chunks) else frames.reshape(batch.shape), "Chunks")
    if (batch.stops - batch.starts < horizon).any():  # padding stops deltas, which the frames may never do
        frames = np.concatenate([frames, batch[int((batch.stops - batch.starts).argmin())]])
    sample = np.asarray(batch.sample(min(SAMPLE_CHUNKS, max(64, SAMPLE_VALUES // (horizon * dims)))))
    unwrap = None
    normalized = normalize.is_identity if isinstance(normalize, Normalizer) else normalize == "none"
    if batch.space.circles and kind.unwraps(options, normalized):
        unwrap = Unwrap.fit(batch.space, frames)
        whole = None  # those statistics describe the numbers as they are written
        sample = unwrap.apply(sample)
        frames = unwrap.frames(frames, sample)
    if whole is not None and isinstance(normalize, str):
        normalize, frames = Normalizer.from_statistics(whole, normalize), np.array([whole.min, whole.max], frames.dtype)
    normalizer = (
        normalize if isinstance(normalize, Normalizer) else Normalizer.fit(frames, normalize, batch.space.names)
    )
    low, high = frames.min(0).astype(np.float64), frames.max(0).astype(np.float64)
    precision = Precision.parse(tolerance, rmse, batch.space, frames)
    tokenizer = kind.fit(Request(sample, low, high, batch.space, normalizer, precision, vocab_size), **options)
    return tokenizer if unwrap is None else replace(tokenizer, spelling=unwrap.state())


def load_tokenizer(
    folder: PathLike, *, horizon: int | None = None, dims: int | None = None, normalize: Normalizer | None = None
) -> Tokenizer:
    """Load what `Tokenizer.save` wrote, a published FAST folder, or "cascade+", which needs no fit. No code is run.

    The last two take chunks of `horizon` x `dims` that are normalised already, unless you give `normalize`.
    """
    if folder == UNFITTED:
        if dims is None and normalize is not None:
            dims = len(normalize.scale)
        if horizon is None or dims is None:
            raise KinelexError(f"{UNFITTED} serves any shape of chunk. Give horizon=, and dims= or normalize=.")
        horizon = require_count(horizon, "horizon", most=MOST_HORIZON)
        return Cascade.unfitted(horizon, require_count(dims, "dims", most=MOST_UNFITTED_DIMS), normalize)
    if serves_any_shape(folder):
        return load_published(Path(folder), horizon, dims, normalize)
    with reading(FORMAT.path(folder)):
        tokenizer = restore_tokenizer(FORMAT.load(folder))
    if horizon not in (None, tokenizer.horizon) or dims not in (None, tokenizer.dims) or normalize is not None:
        raise KinelexError(
            f"{folder} was fitted for horizon {tokenizer.horizon} and {tokenizer.dims} dims with its own normaliser, "
            f"but got horizon={horizon}, dims={dims}, normalize={normalize}. Leave these out, or fit again."
        )
    return tokenizer


def serves_any_shape(folder: PathLike) -> bool:
    """Whether `load_tokenizer` finds a vocabulary there that was not fitted to one robot."""
    published = not FORMAT.path(folder).exists() and Path(folder, "processor_config.json").exists()
    return published or folder == UNFITTED


def restore_tokenizer(state: Tree) -> Tokenizer:
    """The inverse of `Tokenizer.state`."""
    fields: Tree = state | {
        "space": msgspec.convert(state["space"], ActionSpace),
        "normalizer": Normalizer(**state["normalizer"]),
    }
    kinds = TOKENIZERS | {Shared.name: Shared}
    return lookup("tokenizer (register your own before loading it)", fields.pop("name"), kinds).restore(fields)
