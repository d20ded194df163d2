"""`fit`: one tokenizer on a whole dataset."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kinelex.actions.noise import parked_actions
from kinelex.analysis.comparison import Fitted
from kinelex.analysis.representations import rms
from kinelex.base.errors import KinelexError
from kinelex.base.files import exclusive, require_writable
from kinelex.base.progress import progress
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.policy.transforms import Window
from kinelex.tokenizers import Tokenizer, fit_tokenizer
from kinelex.tokenizers.anchors import Anchors
from kinelex.tokenizers.base import FORMAT
from kinelex.tokenizers.registry import SAMPLE_VALUES
from kinelex.training.anchors import choose_anchors
from kinelex.training.tokenizers import states_for

CHECKED_VALUES = 2_500_000


def fit(
    data: Dataset, tokenizer: str = "cascade", *, horizon: int | None = None, relative: bool = False, **options: Any
) -> Tokenizer:
    """A tokenizer for all of `data`, which knows its rate. `options` are those of `fit_tokenizer`.

    Args:
        horizon: Steps in a chunk; one second by default.
        relative: Code targets as offsets from the state, where that helps. `encode` and `decode` then need the state.
    """
    chunks = data.chunks(data.default_horizon() if horizon is None else horizon)
    if not relative:
        fitted = fit_tokenizer(tokenizer, chunks, whole=data.census and data.census.statistics, **options)
        return replace(fitted, fps=data.fps)
    if data.states is None:
        raise KinelexError(f"{data.name} has no state to code relative to. Name one with --state, or fit without.")
    sample = chunks.sample(SAMPLE_VALUES // chunks[0].size + 1)
    states = data.states[sample.starts]
    return fit_relative(data, Window(states, states[:, None], np.asarray(sample), sample.mask), tokenizer, **options)


def fit_relative(data: Dataset, sample: Window, tokenizer: str, **options: Any) -> Tokenizer:
    """A tokenizer for the offsets of a `sample` of `data` from its states."""
    columns = choose_anchors(data, sample, parked_actions(data.actions, data.episode_ends, data.states))
    if options.get("tolerance") is not None:  # composing rotations would not keep a bound on each of their numbers
        columns = [None if d.rotation else column for d, column in zip(data.space.dimensions, columns, strict=True)]
    offsets = Anchors(data.space, columns, data.state_names).offsets(sample.actions, sample.origin)
    fitted = fit_tokenizer(tokenizer, offsets, space=data.space, **options)
    return replace(fitted, fps=data.fps, relative={"columns": columns, "state_names": data.state_names})


def fit_and_save(data: Dataset, name: str, folder: PathLike, *, overwrite: bool = False, **options: Any) -> Fitted:
    """`options` are those of `fit`."""
    require_writable(folder)
    with progress("Fitting") as report:
        report(0, f"{name} on {len(data.actions):,} frames")
        tokenizer = fit(data, name, **options)
    chunks = data.chunks(tokenizer.horizon).sample(CHECKED_VALUES // (tokenizer.horizon * tokenizer.dims) + 1)
    sample, states = np.asarray(chunks), states_for(tokenizer, data, chunks)
    tokens = tokenizer.encode(sample, state=states)
    errors = data.space.difference(tokenizer.decode(tokens, state=states), sample)
    with exclusive(Path(folder, "run")):
        published = Path(folder, "processor_config.json").exists()
        if not overwrite and (published or FORMAT.holds_other(folder, tokenizer.state())):
            raise KinelexError(
                f"{folder} holds another tokenizer, and ids made with it would change their meaning. "
                "Choose another --out, or add --overwrite."
            )
        tokenizer.save(folder)
    largest, clipped = abs(errors).max((0, 1)).tolist(), tokens.clipped / sample.size
    return Fitted(
        name,
        str(folder),
        tokenizer.horizon,
        tokenizer.vocab_size,
        tokens.summary(),
        data.space.names,
        rms(errors),
        largest,
        clipped,
        [*data.notes, *_remarks(tokenizer)],
    )


def _remarks(tokenizer: Tokenizer) -> Iterator[str]:
    if tokenizer.anchors is not None:
        yield "It codes offsets from the state, so encoding and decoding need the state at each chunk's start."
    if tokenizer.universal:
        yield "These ids are coarse, for a model to learn. To store actions precisely, give --rmse or --tolerance."
