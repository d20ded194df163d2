"""A dataset's moments as training examples."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kinelex.actions import Chunks
from kinelex.base.arrays import Array, spread_indices
from kinelex.data import Dataset
from kinelex.models.observation import Observation
from kinelex.policy.pipeline import History, Pipeline
from kinelex.policy.transforms import Window
from kinelex.tokenizers import Tokens

COMMITTED_SHARE = 0.4
"""The share of examples that are told their first steps, which teaches every head to continue a chunk under way."""
COMMITTED_NOISE = 0.05
"""Those steps are told with a drift, in half ranges: at run time they are an older plan, to join and not copy."""
FORGOTTEN_SHARE = 0.5
"""The share of examples that lose some of their history, so that a policy cannot get by on continuing its motion."""


@dataclass(frozen=True, eq=False)
class Moments:
    """The frames at which examples start, each with what came before it and the chunk that followed."""

    data: Dataset
    chunks: Chunks
    states: Array
    """(N, S), with no columns for a policy that reads none."""
    history: History
    state_noise: Array
    """(S,): the standard deviation of the noise on each column, in its unit."""

    def frames(self, rows: Array) -> tuple[Array, Array]:
        """The frame numbers (B, T) of these moments and their history, and how much of it (B,) the episode has."""
        starts = self.chunks.starts[rows]
        remembered = np.minimum(self._ages[rows] // self.history.stride, self.history.steps)
        return starts[:, None] - self._back(remembered), remembered

    def draw(self, rows: Array, rng: np.random.Generator) -> tuple[Window, Array, Array]:
        """A noisy window in robot units, and what `frames` gives once some history is forgotten.

        The noise is the same at all times, and moves the origin. A relative policy thus learns to return to the path.
        """
        chunks = self.chunks.take(rows)
        kept = rng.integers(max(self.history.steps, 1), size=len(rows))
        forgets = rng.random(len(rows)) < FORGOTTEN_SHARE
        remembered = np.minimum(self.frames(rows)[1], np.where(forgets, kept, self.history.steps))
        frames = chunks.starts[:, None] - self._back(remembered)
        noise = rng.standard_normal((len(rows), 1, len(self.state_noise))) * self.state_noise
        states = self.states[frames] + noise
        outcome = self.states[chunks.stops - 1]
        return Window(states[:, 0], states, np.asarray(chunks), chunks.mask, outcome, rng), frames, remembered

    def sample(self, most: int) -> Window:
        """An even sample, as `draw` gives it."""
        return self.draw(spread_indices(len(self.chunks), most), np.random.default_rng(0))[0]

    @cached_property
    def _ages(self) -> Array:
        """The frames of its episode before each moment."""
        return np.asarray(self.chunks.starts - self.data.episode_starts[self.data.episode_of(self.chunks.starts)])

    def _back(self, remembered: Array) -> Array:
        """(B, T): how many frames back each entry is. What is not remembered repeats the earliest that is."""
        return np.asarray(self.history.stride * np.minimum(np.arange(1 + self.history.steps), remembered[:, None]))


class Batch(NamedTuple):
    observation: Observation[Array]
    """As yet without pictures."""
    chunk: Array
    mask: Array
    """Each (B, H, D)."""
    rows: Array
    """(B,): which moments these are."""
    frames: Array
    """(B, T): the frames whose pictures belong to them."""


@dataclass(frozen=True, eq=False)
class Examples:
    moments: Moments
    pipeline: Pipeline

    @property
    def data(self) -> Dataset:
        return self.moments.data

    def batch(self, size: int, rng: np.random.Generator) -> Batch:
        rows, p = rng.integers(len(self.moments.chunks), size=size), self.pipeline
        window, frames, remembered = self.moments.draw(rows, rng)
        prompts = [] if p.prompts is None else self.data.frame_tasks[frames[:, 0]].tolist()
        observation, chunk, mask = example(p, window, remembered, prompts, rng)
        return Batch(observation, chunk, mask, rows, frames[:, : p.history.frames])

    def tokens(self, rows: Array, chunks: Array, rng: np.random.Generator) -> Tokens | None:
        """The ids of the moments `rows`, whose targets are `chunks`, for a head that learns some."""
        return None

    def identity(self) -> Any:
        """Whatever else decides these examples, as plain data."""
        return None


def example(
    p: Pipeline, window: Window, remembered: Array, prompts: list[str], rng: np.random.Generator
) -> tuple[Observation[Array], Array, Array]:
    """A window in robot units as an observation, its target chunk and that chunk's mask, each (B, H, D).

    Some rows are told the first of their targets as committed steps.
    """
    window = p.to_network(window)
    size, horizon, dims = window.actions.shape
    counts: Any = rng.integers(1, max(p.max_committed, 1) + 1, size) * (rng.random(size) < COMMITTED_SHARE)
    shift, drift = COMMITTED_NOISE * rng.standard_normal((2, size, 1, dims))
    plan = window.actions[:, : p.max_committed] + shift + drift * np.linspace(0, 2, horizon)[: p.max_committed, None]
    told = Window(window.origin, window.states, plan, window.mask)
    observation = p.observe(told, remembered=remembered, committed=counts, prompts=prompts)
    mask = window.mask[..., None] & (np.arange(dims) < len(p.space))
    return observation, window.actions.astype(np.float32), mask
