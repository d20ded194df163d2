"""A tokenizer for a network's normalised targets: fitted to them, or made from one that the user brings."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kinelex.actions import ActionSpace, Chunks, Normalizer
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, same_rate
from kinelex.data import Dataset
from kinelex.policy.pipeline import Pipeline
from kinelex.policy.transforms import NormalizeActions
from kinelex.tokenizers import TOKENIZERS, Tokenizer, fit_tokenizer, load_tokenizer
from kinelex.training.examples import Examples
from kinelex.training.prepare import FIT_VALUES

MOST_CLIPPED = 0.002


def tokenizers_for(name: str, robots: Sequence[Examples], shares: Array, rmse: float | None) -> list[Tokenizer]:
    """One for each robot: its own where ids mean the same on all, and else one for the network's whole shape.

    Args:
        name: A tokenizer to fit, or a published one.
    """
    p = robots[0].pipeline
    if name not in TOKENIZERS:
        horizon, dims = p.shape
        return [load_tokenizer(name, horizon=horizon, dims=dims, normalize=Normalizer.identity(dims))] * len(robots)

    def fitted(targets: Array, space: ActionSpace | None) -> Tokenizer:
        options = TOKENIZERS[name].covering(targets)
        return fit_tokenizer(name, targets.astype(np.float32), normalize="none", space=space, rmse=rmse, **options)

    parts = [
        e.pipeline.to_network(e.moments.sample(int(share * FIT_VALUES / np.prod(p.shape)) + 1)).actions
        for e, share in zip(robots, shares, strict=True)
    ]
    if p.slot is None or (TOKENIZERS[name].universal and rmse is None):
        return [
            fitted(part[:, : e.pipeline.horizon, : len(e.pipeline.space)], ActionSpace.named(e.pipeline.space.names))
            for e, part in zip(robots, parts, strict=True)
        ]
    return [fitted(np.concatenate(parts), None)] * len(robots)


def in_network_units(tokenizer: Tokenizer, pipeline: Pipeline) -> Tokenizer:
    """A tokenizer in robot units, made to give the same ids for the pipeline's normalised targets."""
    targets, own = pipeline.find(NormalizeActions), tokenizer.normalizer
    through = Normalizer((own.offset - targets.offset) / targets.scale, own.scale / targets.scale, own.clip)
    tolerance = None if tokenizer.tolerance is None else tokenizer.tolerance / targets.scale * 1.001
    space = ActionSpace.named(tokenizer.space.names)
    return replace(tokenizer, normalizer=through, space=space, tolerance=tolerance, relative=None, spelling=None)


def anchors_of(tokenizer: Tokenizer) -> list[int | None]:
    """The state column that each dimension is coded relative to, if any."""
    return [None] * tokenizer.dims if tokenizer.anchors is None else tokenizer.anchors.columns


def states_for(tokenizer: Tokenizer, data: Dataset, chunks: Chunks) -> Array | None:
    """The states (B, S) at the start of `chunks`, if the tokenizer reads them."""
    return None if tokenizer.anchors is None or data.states is None else data.states[chunks.starts]


def require_suited(tokenizer: Tokenizer, data: Dataset, name: str) -> None:
    """Refuse data, called `name`, whose actions, rate or state are not those that the tokenizer was fitted to."""
    data.space.require_like(tokenizer.space, name, "the tokenizer")
    if tokenizer.fps and data.fps and not same_rate(tokenizer.fps, data.fps):
        raise KinelexError(
            f"The tokenizer was fitted at {tokenizer.fps:g} Hz, but {name} runs at {data.fps:g}. Fit one to this data."
        )
    if tokenizer.anchors is not None and tokenizer.anchors.state_names != data.state_names:
        raise KinelexError(
            f"The tokenizer codes relative to the state {listing(tokenizer.anchors.state_names)}, but {name} has "
            f"{listing(data.state_names) or 'none'}. Choose the same columns with --state."
        )


def require_spellable(tokenizer: Tokenizer, examples: Examples, remedy: str) -> None:
    """The recorded targets must lie within the range of a tokenizer that was fitted to others."""
    recorded = replace(examples.moments, state_noise=0 * examples.moments.state_noise)
    targets = replace(examples, moments=recorded).batch(1000, np.random.default_rng(0)).chunk
    if (share := tokenizer.encode(targets).clipped / targets.size) > MOST_CLIPPED:
        raise KinelexError(
            f"The tokenizer would clip {share:.1%} of the actions of {examples.data.name}, which move further than "
            f"those it was fitted to. {remedy}"
        )
