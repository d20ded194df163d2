"""Tokens against error, horizon and rate, and what relative actions would buy. Each point is a quick fit of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace, ChunkRelative, Chunks, Normalizer, Resample
from kinelex.analysis.representations import Yardstick
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError
from kinelex.data import Dataset
from kinelex.tokenizers import TOKENIZERS, fit_tokenizer
from kinelex.tokenizers.registry import MOST_HORIZON

FIT_VALUES, FIT_CHUNKS, TEST_CHUNKS = 700_000, 3000, 600
RATE_EPISODES, RATE_CHUNKS = 100, 150
"""Those that are fitted to and measured at another rate: each is resampled on its own."""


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

    def jobs(self, names: Sequence[str]) -> list[Callable[[], Point]]:
        """The points to measure for the tokenizers in `names`, each on its own."""
        sweeps = [
            partial(self._swept, name, options) for name in names for options in TOKENIZERS[name].sweep(self.horizon)
        ]
        baselines = [name for name in names if TOKENIZERS[name].baseline]
        return [*sweeps, *(partial(study, name) for study in self._studies() for name in baselines)]

    def _studies(self) -> Iterator[Callable[[str], Point]]:
        """The other horizons, lower rates and relative actions that this data allows."""
        longest = min(self.train.episode_lengths.max(), self.held.episode_lengths.max(), MOST_HORIZON)
        for steps in sorted({max(1, round(self.horizon * share)) for share in (0.25, 0.5, 1, 2)}):
            if steps <= longest:
                yield partial(self._point, "horizon", steps)
        for divisor in 1, 2, 5:
            if self.horizon >= 2 * divisor:
                yield partial(self._at_rate, divisor)
        targets = [self.assumed.dimensions[i] for i in self.assumed.columns("absolute")]
        if self.train.states is not None and any(target.state is not None for target in targets):
            yield self._relative

    def _fit_count(self, horizon: int) -> int:
        return min(FIT_CHUNKS, FIT_VALUES // (horizon * len(self.assumed)) + 50)

    def _samples(self, horizon: int) -> tuple[Chunks, Chunks]:
        train = self.train.chunks(horizon).sample(self._fit_count(horizon))
        return train, self.held.chunks(horizon).sample(TEST_CHUNKS)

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

    def _swept(self, name: str, options: dict[str, Any]) -> Point:
        if "rmse" not in options:
            return self._point("error", self.horizon, name, **options)
        train, held = self._samples(self.horizon)
        normalized = self.normalizer.apply(train), self.normalizer.apply(held)
        tokens, restored = self._round_trip(name, *normalized, normalize="none", **options)
        return self._scored("error", name, held, tokens, self.normalizer.invert(restored))

    def _at_rate(self, divisor: int, name: str) -> Point:
        """Each chunk is resampled with the step after it, as a robot has the next chunk to move toward."""
        horizon = self.horizon // divisor * divisor
        resample = Resample(self.assumed, divisor, 1)
        few = self.train.select(spread_indices(len(self.train.episode_ends), RATE_EPISODES).tolist())
        slow_data = Dataset(few.actions, few.episode_ends, divisor, space=self.assumed).resample(1)
        slow_train = np.asarray(slow_data.chunks(horizon // divisor).sample(self._fit_count(horizon)))
        held = self.held.chunks(horizon).sample(RATE_CHUNKS)
        slow_held = np.stack([resample.apply(chunk) for chunk in np.asarray(held)])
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
        # A fixed step stays as large in robot units, so the length can change. A fixed length spans the offsets.
        normalizer = Normalizer.fit(offsets[0], "minmax")
        if TOKENIZERS[name].baseline == "fixed step":
            normalizer = Normalizer(np.median(offsets[0], (0, 1)), self.normalizer.scale)
        tokens, restored = self._round_trip(name, *offsets, normalize=normalizer)
        return self._scored("relative", name, held, tokens, relative.invert(restored, states))
