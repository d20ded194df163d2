"""How policies did: closed-loop results with intervals, paired comparisons, and latency."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError

Z = 1.959964


@dataclass(frozen=True)
class Episode:
    seed: int
    success: bool
    score: float
    steps: int
    outcome: str | None = None
    """What the environment says of it; or "error", if the policy or the executor refused to act."""


@dataclass(frozen=True)
class Evaluation:
    """Intervals are 95%: Wilson's for the success rate, Student's for the score."""

    task: str
    episodes: int
    success_rate: float
    success_interval: tuple[float, float]
    score: float
    score_interval: tuple[float, float]
    outcomes: dict[str, int]
    errors: list[str]
    largest_jump: float
    results: list[Episode]

    @classmethod
    def of(cls, task: str, results: Sequence[Episode], errors: Sequence[str] = (), largest_jump: float = 0.0) -> Self:
        wins, count, scores = sum(r.success for r in results), len(results), np.array([r.score for r in results])
        outcomes = dict(sorted(Counter(r.outcome for r in results if r.outcome).items()))
        interval = mean_interval(scores)
        if 0 <= scores.min() <= scores.max() <= 1:
            interval = max(interval[0], 0), min(interval[1], 1)
        return cls(
            task,
            count,
            wins / count,
            wilson(wins, count),
            float(scores.mean()),
            interval,
            outcomes,
            list(errors[:3]),
            largest_jump,
            list(results),
        )


@dataclass(frozen=True)
class Paired:
    """The first policy minus the second, on the same seeds."""

    score_difference: float
    score_interval: tuple[float, float]
    success_difference: float
    success_p_value: float
    """From the exact sign test on the episodes that only one of them won."""
    verdict: str


@dataclass(frozen=True)
class Profile:
    device: str
    calls: int
    median_ms: float
    p99_ms: float
    stages: dict[str, float]
    """Each stage's share of the time."""
    sequential_steps: float
    tick_ms: float
    budget_ms: float
    """What inference in the background may take: the steps executed of a chunk, and at most half of it."""
    keeps_up: bool
    """The p99 is within the budget, so a real-time executor never runs out."""
    within_tick: bool
    """The p99 is within one tick, so even a synchronous executor never pauses."""


def wilson(wins: int, count: int) -> tuple[float, float]:
    centre, half = wins + Z**2 / 2, Z * np.sqrt(wins * (count - wins) / count + Z**2 / 4)
    return max(float((centre - half) / (count + Z**2)), 0.0), min(float((centre + half) / (count + Z**2)), 1.0)


def mean_interval(values: Array) -> tuple[float, float]:
    from scipy.special import stdtrit

    half = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.inf
    return float(values.mean() - half), float(values.mean() + half)


def paired(first: Evaluation, second: Evaluation) -> Paired:
    from scipy.special import bdtr

    if [r.seed for r in first.results] != [r.seed for r in second.results]:
        raise KinelexError(
            f"A paired comparison needs the same seeds, but got {first.episodes} and {second.episodes} episodes "
            "that differ."
        )
    pairs = list(zip(first.results, second.results, strict=True))
    scores, wins = np.array([a.score - b.score for a, b in pairs]), np.array([a.success - b.success for a, b in pairs])
    won, lost, (low, high) = int((wins > 0).sum()), int((wins < 0).sum()), mean_interval(scores)
    p_value = min(1.0, 2 * float(bdtr(min(won, lost), won + lost, 0.5)))
    lead = won - lost if p_value < 0.05 else 0 if (scores == wins).all() else (low > 0) - (high < 0)
    verdict = "better" if lead > 0 else "worse" if lead < 0 else "no clear difference"
    return Paired(float(scores.mean()), (low, high), float(wins.mean()), p_value, verdict)
