"""How well a policy predicts recorded motion, beside holding still. It needs no simulator, and proves no success."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kinelex.analysis.scores import mean_interval
from kinelex.base.arrays import Array

MARGIN = 0.05
"""Ratios that differ by less are a tie, however certain the difference."""


class Ratio(NamedTuple):
    """An error over that of holding still, with what its uncertainty over episodes needs."""

    value: float
    residuals: dict[int, float]
    """By episode. Their mean varies from one sample of episodes to the next as `value` does: the delta method."""

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval, or `None` with one episode."""
        if len(self.residuals) < 2:
            return None
        low, high = mean_interval(np.array(list(self.residuals.values())))
        return max(self.value + low, 0.0), self.value + high

    def beats(self, other: Ratio, margin: float = MARGIN) -> bool:
        """Whether it is clearly the lower, episode by episode. One episode shows nothing clearly."""
        episodes = self.residuals.keys() & other.residuals.keys()
        lead = other.value - self.value
        differences = np.array([other.residuals[episode] - self.residuals[episode] for episode in episodes])
        return lead > margin and len(episodes) > 1 and lead + mean_interval(differences)[0] > 0


class Ratios(NamedTuple):
    """A policy's two ratios, and those of two baselines at the same moments."""

    energy: Ratio
    error: Ratio
    still: Ratio
    mean: Ratio
    """Of always answering the data's mean action."""


class Misses(NamedTuple):
    """Predictions minus what was recorded, in half ranges, at M moments."""

    episodes: Array
    """(M,): the episode of each."""
    real: Array
    """(M, H), false on steps past the episode's end."""
    samples: Array
    """(M, K, H, D)."""
    steady: Array
    """(M, H, D): of the policy's one output without noise."""
    still: Array
    """(M, H, D): of holding still."""

    def part(self, steps: slice, dims: slice = slice(None)) -> Misses:
        return Misses(self.episodes, self.real[:, steps], *(values[..., steps, dims] for values in self[2:]))

    def size(self, misses: Array) -> Array:
        """The RMS (M, ...) of `misses` (M, ..., H, D), over real steps."""
        squares = np.einsum("m...h,mh->m...", np.mean(misses**2, -1), self.real)
        return np.asarray(np.sqrt(squares.T / self.real.sum(1).clip(min=1)).T)

    def energy(self) -> Array:
        """(M,): E|sample - recorded| - E|sample - sample'| / 2. Neither averaging nor added noise lowers it."""
        first, second = np.triu_indices(self.samples.shape[1], 1)
        between = self.size(self.samples[:, first] - self.samples[:, second])
        return np.asarray(self.size(self.samples).mean(1) - between.mean(1) / 2)

    def ratio(self, errors: Array) -> float | None:
        """`errors` (M,) over those of holding still; `None` where nothing moves."""
        baseline = self.size(self.still).sum()
        return float(errors.sum() / baseline) if baseline > 1e-9 else None

    def ratios(self) -> tuple[float | None, float | None]:
        """The energy ratio and the error ratio."""
        return self.ratio(self.energy()), self.ratio(self.size(self.steady))

    def over_episodes(self, errors: Array) -> Ratio:
        """`ratio(errors)` with its uncertainty. Something must move."""
        episodes, rows = np.unique(self.episodes, return_inverse=True)
        own, baseline = np.bincount(rows, errors), np.bincount(rows, self.size(self.still))
        value = float(own.sum() / baseline.sum())
        residuals = (own - value * baseline) / baseline.mean()
        return Ratio(value, dict(zip(episodes.tolist(), residuals.tolist(), strict=True)))


@dataclass(frozen=True)
class DimensionScore:
    name: str
    energy_ratio: float | None
    error_ratio: float | None
    """`None` for a dimension that does not move."""
    largest_jump: float
    """The policy's largest change from one command to the next, in the dimension's unit."""
    demonstrated_jump: float


@dataclass(frozen=True)
class StepScore:
    step: int
    energy_ratio: float | None
    error_ratio: float | None


@dataclass(frozen=True)
class Trace:
    """One episode, to draw. Values are in robot units."""

    episode: int
    recorded: Array
    """(frames, D)."""
    starts: Array
    predicted: Array
    """(moments, steps, D): the first half of the chunk at each of `starts`."""


@dataclass(frozen=True, kw_only=True)
class Score:
    """Ratios are to the error of holding still, over the first half of each chunk: 1 is no better, and 0 is perfect.

    Intervals are 95% over episodes, and `None` with only one.
    """

    dataset: str
    fps: float
    episodes: list[int]
    held_out: bool | None
    """Whether the policy never learnt from those episodes; `None` if it does not say."""
    moments: int
    energy_ratio: float
    energy_interval: tuple[float, float] | None
    """Of its samples. This is a proper score: it is best for the demonstrations' own distribution."""
    error_ratio: float
    error_interval: tuple[float, float] | None
    """Of its one output without noise."""
    still_error: float
    """What holding still errs by, in half ranges."""
    continuing_ratio: float
    """The error ratio of carrying on at the last speed, which a policy that only copies its motion would get."""
    by_dimension: list[DimensionScore]
    by_step: list[StepScore]
    reliance: dict[str, float]
    """For each camera, the error with its picture from another episode, over the error with the right one."""
    history_reliance: float | None
    """The same with no history, for a policy that reads some."""
    refusals: dict[str, int]
    """Moments without an answer, by the kind of error. They are in no other figure."""
    first_refusal: str | None
    limited_share: float
    """The share of its steps that a limit changed."""
    traces: list[Trace]
    ratios: Ratios
    """For comparing it with another policy on the same episodes."""

    def figures(self) -> dict[str, Any]:
        """Everything but what is kept for each episode."""
        return {name: value for name, value in vars(self).items() if name not in ("traces", "ratios")}
