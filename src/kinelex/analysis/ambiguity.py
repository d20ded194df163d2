"""Where a policy would meet a fork: the same observation, followed by clearly different paths in different episodes.

The average of such paths is one that nobody took. Chunks that follow one path at different times are no fork.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.analysis.modes import FALSE_ALARMS, LEAST_GAP, Split, split_by_path, split_by_step, told_apart
from kinelex.analysis.neighbours import Pool
from kinelex.analysis.views import Views
from kinelex.base.arrays import Array, spread_indices
from kinelex.data import Dataset
from kinelex.data.dataset import held_out

LEAST_NEIGHBOURS = 9
MOST_EPISODES = 400
FILMED_FRAMES, LEAST_FILMED_EPISODES = 25_000, 40
"""With cameras, the episodes are those that hold about this many frames: any of them may have to be decoded."""
MOMENTS = 400
LEAST_JUDGED = 0.2
"""With near neighbours at a smaller share of the moments, the data cannot tell."""
STATIONS = 8
"""A chunk is compared at this many of its steps."""
SHOWN = 3


@dataclass(frozen=True)
class Moment:
    """One fork, along the dimension in which its paths differ most. Values are in robot units."""

    episode: int
    frame: int
    dimension: str
    separation: float
    """The distance between the modes, in standard deviations within them."""
    chunks: list[list[float]]
    modes: list[int]
    average: list[float]
    """What squared-error regression would answer."""
    pictures: dict[str, list[bytes]]
    """By camera, a JPEG file for each mode: the nearest moment from which that path was taken."""


@dataclass(frozen=True)
class Ambiguity:
    share: float | None
    """Of the judged moments, the forks; `None` where the data cannot tell."""
    explanation: str
    has_forks: bool | None = None
    """Whether there are more than chance would give."""
    judged_share: float = 0.0
    """Of the held-out moments, those with enough near neighbours."""
    episode_share: float | None = None
    """Of the held-out episodes, those that pass a fork."""
    timing_share: float | None = None
    """Of the judged moments, those with one path that is taken at two clearly different times or speeds."""
    by_inputs: dict[str, float] = field(default_factory=dict)
    """What `share` would be for a policy that reads less."""
    unread_cameras: list[str] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)


class _Fork(NamedTuple):
    query: int
    neighbours: Array
    split: Split


class _Survey(NamedTuple):
    forks: list[_Fork]
    judged: int
    timing: int
    """The judged moments that differ only in timing."""

    @property
    def share(self) -> float:
        return len(self.forks) / max(self.judged, 1)


def measure_ambiguity(data: Dataset, horizon: int, scale: Array, meanings: ActionSpace | None = None) -> Ambiguity:
    """Given the state, its recent motion, the task text and the cameras.

    Args:
        scale: (D,), each dimension's half range.
        meanings: Says which dimensions are deltas or velocities; by default the data's own space.
    """
    usable = np.flatnonzero(data.episode_lengths >= horizon)
    if data.states is None:
        return _unknown("it has no states, so similar observations cannot be found")
    if len(usable) <= LEAST_NEIGHBOURS:
        return _unknown(f"{len(usable)} episodes are too few to tell modes from noise; it takes {LEAST_NEIGHBOURS + 1}")
    cameras = [name for name in data.cameras if name not in data.absent_cameras]
    most = MOST_EPISODES
    if cameras:
        most = int(np.clip(FILMED_FRAMES / data.episode_lengths.mean(), LEAST_FILMED_EPISODES, MOST_EPISODES))
    kept = usable[spread_indices(len(usable), most)]
    pool = Pool.of(data, kept, horizon)
    search = _Search(pool, pool.queries(kept[held_out(len(kept))], MOMENTS), scale, (meanings or data.space).rates())

    surveys = {"the state": search.survey(pool.state, np.zeros_like(pool.tasks))}
    if pool.tasks.any():
        surveys["and the task text"] = search.survey(pool.state, pool.tasks)
    blind = search.survey(np.hstack([pool.state, pool.motion]), pool.tasks, timing=True)
    surveys["and recent motion"] = blind
    judged_share = blind.judged / len(search.queries)
    if judged_share < LEAST_JUDGED:
        return _unknown(
            f"at only {judged_share:.0%} of the held-out moments did {LEAST_NEIGHBOURS} other episodes of the same "
            "task come near. Record more episodes that overlap"
        )

    views = Views(data, cameras, [pool.chunks.starts[fork.neighbours] for fork in blind.forks])

    def seeing(names: list[str]) -> _Survey:
        def is_shown(fork: _Fork) -> bool:
            frames = pool.chunks.starts[fork.neighbours]
            return any(told_apart(views.thumbnails(name, frames), fork.split.modes) for name in names)

        return blind._replace(forks=[fork for fork in blind.forks if not is_shown(fork)])

    seen = seeing(cameras)
    if len(cameras) > 1:
        surveys |= {f"and the camera {name} alone": seeing([name]) for name in cameras}
        surveys["and the cameras"] = seen
    elif cameras:
        surveys[f"and the camera {cameras[0]}"] = seen

    # In each episode, the fork that shows best: wide, clean and evenly split.
    ranked = sorted(seen.forks, key=lambda f: f.split.gap * min(f.split.separation, 10) * f.split.modes.var())
    clearest = {pool.episodes[fork.query]: fork for fork in ranked}
    episode_share = len(clearest) / len(set(pool.episodes[search.queries]))
    shown = [fork for fork in reversed(ranked) if clearest[pool.episodes[fork.query]] is fork][:SHOWN]
    has_forks = _beyond_chance(seen)
    dimensions = Counter(data.space.names[search.widest_dimension(fork)] for fork in seen.forks)
    return Ambiguity(
        share=seen.share,
        explanation=_explain(seen, has_forks, dimensions, episode_share, data.absent_cameras),
        has_forks=has_forks,
        judged_share=judged_share,
        episode_share=episode_share,
        timing_share=seen.timing / seen.judged,
        by_inputs={inputs: survey.share for inputs, survey in surveys.items()},
        unread_cameras=data.absent_cameras,
        moments=[_moment(data, search, fork, views) for fork in shown] if has_forks else [],
    )


@dataclass(frozen=True, eq=False)
class _Search:
    pool: Pool
    queries: Array
    scale: Array
    rates: list[int]

    def survey(self, features: Array, tasks: Array, *, timing: bool = False) -> _Survey:
        """The forks for a policy that reads `features` (N, F) and `tasks` (N,); and if asked, the timing modes."""
        trend = self._trend(features)
        forks, judged, mistimed = [], 0, 0
        for query, near in zip(self.queries, self.pool.neighbours(features, tasks, self.queries), strict=True):
            if len(near) < LEAST_NEIGHBOURS:
                continue
            judged += 1
            observed = features[near] - features[query]
            recorded = self.paths(near, self.pool.chunks[query][0])
            unexplained = recorded - (observed @ trend).reshape(recorded.shape)
            if _is_choice(split := split_by_path(unexplained), recorded, observed):
                forks.append(_Fork(query, near, split))
            elif timing:
                mistimed += _is_choice(split_by_step(unexplained), recorded, observed)
        return _Survey(forks, judged, mistimed)

    def paths(self, rows: Array, origin: Array) -> Array:
        """Where the chunks at `rows` lead from the action `origin`: (N, stations, D), in half ranges."""
        chunks = np.asarray(self.pool.chunks.take(rows))
        paths = self.pool.chunks.space.difference(chunks, origin)
        paths[..., self.rates] = chunks[..., self.rates].cumsum(1) / chunks.shape[1]
        return np.asarray(paths[:, self._stations] / self.scale)

    def widest_dimension(self, fork: _Fork) -> int:
        paths = self.paths(fork.neighbours, self.pool.chunks[fork.query][0])
        return int((_between(paths, fork.split.modes) ** 2).sum(0).argmax())

    @cached_property
    def _stations(self) -> Array:
        return np.unique(np.linspace(0, self.pool.chunks.horizon - 1, STATIONS).round().astype(int))

    def _trend(self, features: Array) -> Array:
        """(F, stations * D): how paths change with the features over the whole pool, by ridge regression."""
        chunks = self.pool.chunks
        rows = spread_indices(len(chunks), 4000)
        paths = self.paths(rows, chunks.space.mean(chunks.actions[chunks.starts[rows]])).reshape(len(rows), -1)
        centred = features[rows] - features[rows].mean(0)
        return np.linalg.solve(centred.T @ centred + 0.01 * len(rows) * np.eye(centred.shape[1]), centred.T @ paths)


def _between(paths: Array, modes: Array) -> Array:
    return np.asarray(paths[modes].mean(0) - paths[~modes].mean(0))


def _is_choice(split: Split, recorded: Array, observed: Array) -> bool:
    """The groups are real, differ as recorded too, and nothing that was observed tells them apart."""
    if not split.is_real:
        return False
    gap = np.linalg.norm(_between(recorded, split.modes)) / np.sqrt(recorded.shape[1])
    return bool(gap > LEAST_GAP) and not told_apart(observed, split.modes)


def _beyond_chance(survey: _Survey) -> bool:
    from scipy.special import bdtrc

    return bool(survey.forks) and float(bdtrc(len(survey.forks) - 1, survey.judged, FALSE_ALARMS)) < 0.05


def _moment(data: Dataset, search: _Search, fork: _Fork, views: Views) -> Moment:
    chunks, modes = search.pool.chunks, fork.split.modes
    origin = chunks[fork.query][0]
    dimension = search.widest_dimension(fork)
    lines = (origin + data.space.difference(np.asarray(chunks.take(fork.neighbours)), origin))[..., dimension]
    episode = int(search.pool.episodes[fork.query])
    nearest = chunks.starts[[fork.neighbours[~modes][0], fork.neighbours[modes][0]]]
    return Moment(
        episode=episode,
        frame=int(chunks.starts[fork.query] - data.episode_starts[episode]),
        dimension=data.space.names[dimension],
        separation=min(fork.split.separation, 1e3),
        chunks=lines.tolist(),
        modes=modes.astype(int).tolist(),
        average=lines.mean(0).tolist(),
        pictures=views.photographs(nearest),
    )


def _unknown(reason: str) -> Ambiguity:
    return Ambiguity(None, f"The data cannot tell whether it has forks: {reason}.")


def _explain(survey: _Survey, has_forks: bool, dimensions: Counter[str], episodes: float, unread: list[str]) -> str:
    count = f"{len(survey.forks)} of {survey.judged} held-out moments"
    if has_forks:
        text = (
            f"At {count}, other episodes that looked the same went on by clearly different paths, most often in "
            f"{dimensions.most_common(1)[0][0]}. {episodes:.0%} of the held-out episodes pass such a fork."
        )
        if unread:
            text += f" The data cannot tell whether an unread camera ({unread[0]}) explains these choices."
    else:
        chance = ", which chance alone can give" if survey.forks else ""
        text = f"No fork shows: at {count}, episodes that looked the same went on by different paths{chance}."
    if survey.timing > FALSE_ALARMS * survey.judged:
        text += f" At {survey.timing} more they differed only in timing."
    return text
