"""The moments of other episodes that a policy would take for a given one."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from kinelex.actions import Chunks, Normalizer
from kinelex.actions.noise import parked_states
from kinelex.base.arrays import Array, spread_indices
from kinelex.data import Dataset

CANDIDATES = 60_000
NEIGHBOURS = 24
NEAR_RMS, NEAR_LARGEST = 0.2, 0.4
"""How far a neighbour's pose may be, over all columns and in any one, in half ranges."""
RECENT_SECONDS = 0.2
MOTION_WEIGHT = 0.5
"""Beside the state, so that a frame at the same place is preferred to one at the same speed."""


@dataclass(frozen=True, eq=False)
class Pool:
    """N moments, in the order of their episodes. `state` and `motion` are standardised."""

    chunks: Chunks
    episodes: Array
    tasks: Array
    """Each (N,): a number for the episode, and for the task text."""
    state: Array
    motion: Array
    """The state's recent change."""
    pose: Array
    """The state columns that move smoothly within episodes, in half ranges."""

    @classmethod
    def of(cls, data: Dataset, episodes: Array, horizon: int) -> Self:
        chunks = data.chunks(horizon)
        chunks = chunks.take(np.isin(data.episode_of(chunks.starts), episodes)).sample(CANDIDATES)
        frames = chunks.starts
        owners = data.episode_of(frames)
        live = ~parked_states(np.asarray(data.states), data.episode_ends, data.actions)

        def states(back: int) -> Array:
            return _on_circle(data, np.maximum(frames - back, data.episode_starts[owners]), live)

        now = states(0)
        steps = _rms(now - states(1))
        smooth = (steps > 0) & (steps < now.std(0))
        change = (now - states(max(1, round(RECENT_SECONDS * data.rate()))))[:, smooth]
        return cls(
            chunks=chunks,
            episodes=owners,
            tasks=np.unique([task or "" for task in data.frame_tasks[frames]], return_inverse=True)[1],
            state=(now - now.mean(0)) / now.std(0).clip(min=1e-12),
            motion=MOTION_WEIGHT * change / _rms(change).clip(min=1e-12),
            pose=now[:, smooth] / Normalizer.fit(now[:, smooth]).scale if smooth.any() else now[:, :0],
        )

    def neighbours(self, features: Array, tasks: Array, queries: Array) -> list[Array]:
        """For each query: the nearest row of each other episode with its task, if the pose there is really near."""
        bounds = np.flatnonzero(np.diff(self.episodes, prepend=-1, append=-1))
        rows = np.empty((len(queries), len(bounds) - 1), np.int64)
        distances = np.empty(rows.shape)
        for i, (start, stop) in enumerate(pairwise(bounds)):
            squares = (features[start:stop] ** 2).sum(1) - 2 * features[queries] @ features[start:stop].T
            squares[tasks[queries, None] != tasks[start:stop]] = np.inf
            rows[:, i] = start + squares.argmin(1)
            distances[:, i] = squares.min(1)
        distances += 1e-9 * np.random.default_rng(0).random(distances.shape)  # ties must not favour early episodes
        return [self._nearest(*each) for each in zip(queries, rows, distances, strict=True)]

    def _nearest(self, query: int, rows: Array, distances: Array) -> Array:
        gaps = abs(self.pose[rows] - self.pose[query])
        near = (gaps.max(1, initial=0) <= NEAR_LARGEST) & ((gaps**2).sum(1) <= NEAR_RMS**2 * gaps.shape[1])
        near &= np.isfinite(distances) & (self.episodes[rows] != self.episodes[query])
        return np.asarray(rows[near][distances[near].argsort()[:NEIGHBOURS]])

    def queries(self, episodes: Array, most: int) -> Array:
        """About `most` rows of these episodes, evenly spaced from the first of each, where a choice is often made."""
        episodes = episodes[spread_indices(len(episodes), max(most // 10, 1))]
        own = [np.flatnonzero(self.episodes == episode) for episode in episodes]
        stride = max(1, round(sum(map(len, own)) / most))
        return np.concatenate([rows[::stride] for rows in own])


def _on_circle(data: Dataset, frames: Array, live: Array) -> Array:
    """The `live` (S,) state columns at `frames`, with a scene's angle as its cosine and sine."""
    states = np.asarray(data.states)[frames].astype(np.float64)
    if (scene := data.space.scene) is None:
        return np.asarray(states[:, live])
    angle = states[:, scene.pose[2]]
    others = states[:, live & (np.arange(len(live)) != scene.pose[2])]
    return np.column_stack([others, np.cos(angle), np.sin(angle)])


def _rms(values: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(values**2, 0)))
