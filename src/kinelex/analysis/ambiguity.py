"""Where similar observations were followed by clearly different chunks in different episodes.

A moment's neighbours are the nearest frame of each other episode, so one episode's own frames never vote. They are
ambiguous if their chunks fall into two groups, further apart than noise would put them, that the state cannot tell
apart.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from operator import itemgetter

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.data import Dataset
from kinelex.data.dataset import held_out

LEAST_EPISODES, MOST_EPISODES = 10, 400
NEIGHBOURS = 24
MOMENTS, CANDIDATES = 500, 60_000
FALSE_ALARMS = 0.01
"""The share of moments with one flat mode, the hardest case, that pass for two."""
LEAST_GAP = 0.1
"""Modes differ by at least this much, RMS over the chunk, in half ranges of one dimension."""
TOLD_APART = 0.85


@dataclass(frozen=True)
class Moment:
    """One ambiguous moment, along the dimension in which its modes differ most. Values are in robot units."""

    episode: int
    frame: int
    dimension: str
    separation: float
    """The distance between the modes, in standard deviations within them."""
    chunks: list[list[float]]
    modes: list[int]
    average: list[float]
    """What squared-error regression would answer."""


@dataclass(frozen=True)
class Ambiguity:
    share: float | None
    """Of held-out moments, those with several modes; `None` where the data cannot tell."""
    explanation: str
    episode_share: float | None = None
    """Of held-out episodes, those that pass such a moment."""
    unexplained: float | None = None
    """The spread among neighbours that the state does not explain, as a share of the motion that follows a moment."""
    unread_cameras: list[str] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)


def measure_ambiguity(data: Dataset, horizon: int, scale: Array) -> Ambiguity:
    """`scale` (D,) is each dimension's half range."""
    cameras = list(dict.fromkeys([*data.cameras, *data.absent_cameras]))
    usable = np.flatnonzero(data.episode_lengths >= horizon)
    if data.states is None:
        return Ambiguity(
            None,
            "The data cannot tell: it has no states, so similar observations cannot be found.",
            unread_cameras=cameras,
        )
    if len(usable) < LEAST_EPISODES:
        reason = (
            f"The data cannot tell: {len(usable)} episodes are too few to separate modes from noise; "
            f"it takes {LEAST_EPISODES}."
        )
        return Ambiguity(None, reason, unread_cameras=cameras)
    kept = usable[spread_indices(len(usable), MOST_EPISODES)]
    chunks = data.chunks(horizon)
    episodes = data.episode_of(chunks.starts)
    rows = np.flatnonzero(np.isin(episodes, kept))
    rows = rows[spread_indices(len(rows), CANDIDATES)]
    chunks, episodes = chunks.take(rows), episodes[rows]
    states = _features(data, chunks.starts)
    held = np.flatnonzero(held_out(len(data.episode_ends))[episodes])
    held = held if len(held) else np.arange(len(episodes))
    queries = np.sort(np.random.default_rng(0).permutation(held)[:MOMENTS])

    def targets(rows: Array, centre: Array) -> Array:
        return np.asarray(data.space.difference(np.asarray(chunks.take(rows)), centre) / scale).reshape(len(rows), -1)

    sample = spread_indices(len(chunks), 4000)
    trend = np.linalg.solve(
        states[sample].T @ states[sample] + 0.01 * len(sample) * np.eye(states.shape[1]),
        states[sample].T @ targets(sample, data.space.mean(data.actions[chunks.starts[sample]])),
    )
    bounds = np.flatnonzero(np.diff(episodes, prepend=-1, append=-1))
    found, spreads, motions = [], [], []
    for query, near in zip(queries, _neighbours(states, bounds, queries), strict=True):
        own, local = chunks[query], states[near] - states[query]
        raw = targets(near, own[0])
        values = raw - local @ trend
        values -= values.mean(0)
        eigenvalues, eigenvectors = np.linalg.eigh(values @ values.T)
        separation, gap, modes = _split(eigenvectors[:, -1] * np.sqrt(max(eigenvalues[-1], 0) / horizon))
        spreads.append(np.mean(_left_out_residuals(local, values) ** 2))
        motions.append(np.mean(raw**2))
        real = np.linalg.norm(raw[modes].mean(0) - raw[~modes].mean(0)) / np.sqrt(horizon)
        if separation > _threshold(len(near)) and min(gap, real) > LEAST_GAP and not _told_apart(local, modes):
            futures = own[0] + data.space.difference(np.asarray(chunks.take(near)), own[0])
            moment = _moment(data, int(episodes[query]), int(chunks.starts[query]), futures, modes, scale, separation)
            found.append((real * min(separation, 10) * modes.var(), moment))  # an even split shows best
    clearest = {moment.episode: (rank, moment) for rank, moment in sorted(found, key=itemgetter(0))}
    shown = [moment for _, moment in sorted(clearest.values(), key=itemgetter(0), reverse=True)[:3]]
    episode_share = len(clearest) / len(set(episodes[queries]))
    unexplained = float(np.sqrt(np.mean(spreads) / max(float(np.mean(motions)), LEAST_GAP**2 / len(scale))))
    explanation = _explain([moment for _, moment in found], len(queries), episode_share, cameras)
    return Ambiguity(len(found) / len(queries), explanation, episode_share, unexplained, cameras, shown)


def _moment(
    data: Dataset, episode: int, row: int, futures: Array, modes: Array, scale: Array, separation: float
) -> Moment:
    dim = int((((futures[modes].mean(0) - futures[~modes].mean(0)) / scale) ** 2).sum(0).argmax())
    frame, lines = row - int(data.episode_starts[episode]), futures[..., dim]
    drawn = lines.tolist(), modes.astype(int).tolist(), lines.mean(0).tolist()
    return Moment(episode, frame, data.space.names[dim], min(separation, 1e3), *drawn)


def _explain(found: list[Moment], moments: int, episode_share: float, cameras: list[str]) -> str:
    text = (
        f"At {len(found)} of {moments} held-out moments, similar states in other episodes were followed by clearly "
        "different chunks"
    )
    if found:
        dimension = Counter(moment.dimension for moment in found).most_common(1)[0][0]
        text += f", most often in {dimension}; {episode_share:.0%} of the held-out episodes pass such a moment"
    sentences = [f"{text}."]
    if 0 < len(found) <= FALSE_ALARMS * moments:
        sentences.append("Chance alone can give that many.")
    if cameras:
        sentences.append(f"The data cannot tell whether an unread camera ({cameras[0]}) explains such choices.")
    elif found:
        sentences.append("Only the state and the task text were read; what else the demonstrator saw may explain them.")
    return " ".join(sentences)


def _features(data: Dataset, frames: Array) -> Array:
    """Standardised states, with declared angles on the circle, and the task text as a position of its own."""
    states = np.asarray(data.states)[frames].astype(np.float64)
    if (scene := data.space.scene) is not None:
        angle = states[:, scene.pose[2]]
        states = np.column_stack([np.delete(states, scene.pose[2], 1), np.cos(angle), np.sin(angle)])
    if len(data.distinct_tasks) > 1:
        _, tasks = np.unique([task or "" for task in data.frame_tasks[frames]], return_inverse=True)
        places = np.random.default_rng(0).normal(size=(tasks.max() + 1, min(int(tasks.max()), 8)))
        states = np.column_stack([states, places[tasks]])
    spread = states.std(0)
    return np.asarray((states - states.mean(0)) / np.where(spread > 1e-6 * abs(states).max(0), spread, np.inf))


def _neighbours(states: Array, bounds: Array, queries: Array) -> Array:
    """For each query, the nearest row in each of the nearest other episodes, whose rows `bounds` delimits."""
    rows, distances = np.empty((2, len(queries), len(bounds) - 1))
    for i, (start, stop) in enumerate(pairwise(bounds)):
        squared = (states[start:stop] ** 2).sum(1) - 2 * states[queries] @ states[start:stop].T
        rows[:, i] = start + squared.argmin(1)
        distances[:, i] = np.where((start <= queries) & (queries < stop), np.inf, squared.min(1))
    distances += 1e-9 * np.random.default_rng(0).random(distances.shape)  # equal states must not favour early episodes
    return np.take_along_axis(rows, distances.argsort(1)[:, : min(NEIGHBOURS, len(bounds) - 2)], 1).astype(np.int64)


def _split(values: Array) -> tuple[float, float, Array]:
    """The best cut of `values` in two: the gap in standard deviations, the gap itself, and who is above."""
    order, count = values.argsort(), len(values)
    least, ordered = max(3, round(0.15 * count)), values[order] - values.mean()
    sizes = np.arange(least, count - least + 1)
    gaps = -ordered.cumsum()[sizes - 1] * count / (sizes * (count - sizes))
    between = gaps**2 * sizes * (count - sizes) / count
    best = between.argmax()
    within = np.sqrt(max((ordered**2).sum() - between[best], 0) / (count - 2))
    return float(gaps[best] / (within + 1e-9)), float(gaps[best]), order.argsort() >= sizes[best]


@cache
def _threshold(count: int) -> float:
    """The separation that `count` draws from one flat mode rarely pass."""
    draws = np.random.default_rng(0).random((1000, count))
    return float(np.quantile([_split(draw)[0] for draw in draws], 1 - FALSE_ALARMS))


def _left_out_residuals(states: Array, values: Array) -> Array:
    """What a ridge regression on the other neighbours' states misses of each neighbour's values."""
    centred = states - states.mean(0)
    similarity = centred @ centred.T
    ridge = 0.01 * np.trace(similarity) / len(states) + 1e-9
    misses = np.linalg.inv(np.eye(len(states)) + similarity / ridge) - 1 / len(states)
    return np.asarray(misses @ values / np.diag(misses)[:, None])


def _told_apart(states: Array, modes: Array) -> bool:
    """Whether the state predicts a left-out neighbour's mode: linearly, by the nearest other, or by one column."""
    linear = abs(_left_out_residuals(states, modes[:, None].astype(float))[:, 0]) < 0.5
    distances = np.linalg.norm(states[:, None] - states, axis=2) + np.diag(np.full(len(states), np.inf))
    closest = distances <= distances.min(1, keepdims=True) + 1e-9
    nearest = (closest & (modes[:, None] == modes)).sum(1) / closest.sum(1)
    ordered = np.sign(states[modes, None] - states[~modes]).mean((0, 1))  # ±1 where a column sorts the modes apart
    if len(states) >= 16 and (abs(ordered) >= 0.9).any():
        return True
    return any((right[modes].mean() + right[~modes].mean()) / 2 >= TOLD_APART for right in (linear, nearest))
