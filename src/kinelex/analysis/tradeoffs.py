"""Tokens against error, horizon and rate, and what relative actions would buy. Each point is a quick fit of its own."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace, ChunkRelative, Chunks, Normalizer, Resample
from kinelex.analysis.representations import Yardstick
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data import Dataset
from kinelex.tokenizers import fit_tokenizer

FIT_VALUES, FIT_CHUNKS, TEST_CHUNKS = 700_000, 3000, 600


@dataclass(frozen=True)
class Point:
    """`study` is error, horizon, rate or relative."""

    study: str
    name: str
    horizon: int
    fps: float
    tokens_mean: float
    relative_rmse: float
    """For a lower rate, against the original motion: the loss from resampling is included."""


@dataclass(frozen=True)
class Tradeoffs:
    """Plans the fits. `assumed` is the action space with its guesses filled in."""

    train: Dataset
    held: Dataset
    horizon: int
    normalizer: Normalizer
    stick: Yardstick
    assumed: ActionSpace

    def jobs(self, names: Container[str]) -> list[Callable[[], Point]]:
        """The points to measure for the tokenizers in `names`, each on its own."""
        return [job for name, job in self._plan() if name in names]

    def _plan(self) -> Iterator[tuple[str, Callable[[], Point]]]:
        horizon, error = self.horizon, partial(self._point, "error", self.horizon)
        for size in 16, 64, 256, 1024:
            yield "bins", partial(error, "bins", vocab_size=size)
        for points in sorted({min(horizon, max(1, round(horizon * share))) for share in (0.06, 0.12, 0.25, 0.5)}):
            yield "bspline", partial(error, "bspline", control_points=points)
        for scale in 2, 5, 10, 25:
            yield "fast", partial(error, "fast", scale=scale)
        for share in 0.04, 0.015, 0.006:
            yield "cascade", partial(self._cascade, share)
        longest = min(self.train.episode_lengths.max(), self.held.episode_lengths.max())
        for steps in sorted({max(1, round(horizon * share)) for share in (0.25, 0.5, 1, 2)}):
            for name in ("bins", "fast") if steps <= min(longest, 2000) else ():
                yield name, partial(self._point, "horizon", steps, name)
        for divisor in 1, 2, 5:
            for name in ("bins", "fast") if horizon >= 2 * divisor else ():
                yield name, partial(self._at_rate, name, divisor)
        if self.train.states is not None and any(
            self.assumed.dimensions[i].state is not None for i in self.assumed.columns("absolute")
        ):
            yield from ((name, partial(self._relative, name)) for name in ("bins", "fast"))

    def _samples(self, horizon: int) -> tuple[Chunks, Chunks]:
        most = min(FIT_CHUNKS, FIT_VALUES // (horizon * len(self.assumed)) + 50)
        return self.train.chunks(horizon).sample(most), self.held.chunks(horizon).sample(TEST_CHUNKS)

    def _round_trip(self, name: str, train: Any, held: Any, **options: Any) -> tuple[float, Array]:
        options.setdefault("normalize", self.normalizer)
        tokenizer = fit_tokenizer(name, train, **options)
        tokens = tokenizer.encode(held)
        return float(tokens.lengths.mean()), tokenizer.decode(tokens)

    def _scored(self, study: str, name: str, held: Chunks, tokens: float, restored: Array) -> Point:
        error = self.stick.relative(self.stick.space.difference(restored, np.asarray(held)))
        return Point(study, name, held.horizon, self.stick.fps, tokens, error)

    def _point(self, study: str, horizon: int, name: str, **options: Any) -> Point:
        train, held = self._samples(horizon)
        return self._scored(study, name, held, *self._round_trip(name, train, held, **options))

    def _cascade(self, share: float) -> Point:
        (train, held), scaled = self._samples(self.horizon), self.normalizer
        tokens, restored = self._round_trip(
            "cascade", scaled.apply(train), scaled.apply(held), normalize="none", rmse=share
        )
        return self._scored("error", "cascade", held, tokens, scaled.invert(restored))

    def _at_rate(self, name: str, divisor: int) -> Point:
        """Each chunk is resampled with the step after it, as a robot has the next chunk to move toward."""
        horizon = self.horizon // divisor * divisor
        resample, (train, held) = Resample(self.assumed, divisor, 1), self._samples(horizon)
        slow_train, slow_held = (
            np.stack([resample.apply(chunk) for chunk in np.asarray(part)]) for part in (train, held)
        )
        gain = np.ones(len(self.assumed))
        gain[self.assumed.columns("delta")] = divisor
        normalizer = Normalizer(self.normalizer.offset * gain, self.normalizer.scale * gain)
        tokens, slow = self._round_trip(name, slow_train, slow_held, normalize=normalizer)
        following = held.actions[np.minimum(held.starts + horizon, held.stops - 1), None]
        restored = np.stack([resample.invert(chunk)[:horizon] for chunk in np.concatenate([slow, following], 1)])
        return replace(
            self._scored("rate", name, held, tokens, restored), horizon=horizon // divisor, fps=self.stick.fps / divisor
        )

    def _relative(self, name: str) -> Point:
        targets = self.assumed.columns("absolute")
        columns = [
            d.state if i in targets and isinstance(d.state, int) else None
            for i, d in enumerate(self.assumed.dimensions)
        ]
        relative, (train, held) = ChunkRelative(self.assumed, columns), self._samples(self.horizon)
        if self.train.states is None or self.held.states is None:
            raise KinelexError("Relative actions need states.")
        states = self.held.states[held.starts]
        offsets = relative.apply(train, self.train.states[train.starts]), relative.apply(held, states)
        # FAST keeps its step in robot units, so its length can change; bins span the offsets, so their error can.
        normalizer = Normalizer.fit(offsets[0], "minmax")
        if name == "fast":
            normalizer = Normalizer(np.median(offsets[0], (0, 1)), self.normalizer.scale)
        tokens, restored = self._round_trip(name, *offsets, normalize=normalizer)
        return self._scored("relative", name, held, tokens, relative.invert(restored, states))
