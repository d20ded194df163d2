"""Score a policy on recorded episodes: show it each moment as the executor would, and compare its chunk."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kinelex.actions import ActionSpace, Chunks, Normalizer, Unwrap
from kinelex.actions.noise import parked_actions
from kinelex.analysis.prediction import DimensionScore, Misses, Ratios, Score, StepScore, Trace
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError, Refusal, lookup, require_count, same_rate, warn
from kinelex.base.progress import progress
from kinelex.data import Dataset
from kinelex.data.dataset import Camera
from kinelex.policy import Policy
from kinelex.policy.facts import Split
from kinelex.policy.pipeline import History
from kinelex.runtime.executor import ChunkPolicy, checked_chunk

MOMENTS = 300
MOST_EPISODES, MOST_AN_EPISODE = 30, 60
SAMPLES = 3
TRACES = 2
BATCH_MOMENTS = 10
SPEED_SECONDS = 0.1
"""The baseline that carries on takes its speed over this time."""


class _Moment(NamedTuple):
    frame: int
    questions: list[Mapping[str, Any]]
    """Observations: for each sample, for the steady chunk, with each camera wrong, and without any history."""


class _Answers(NamedTuple):
    """What a policy made of one moment. Each chunk is (H, D)."""

    frame: int
    samples: Array
    steady: Array
    limited: float
    blinded: dict[str, Array]
    """By camera: the chunk with another moment's picture."""
    forgetful: Array
    """The chunk without history."""


def score_policy(
    policy: ChunkPolicy, data: Dataset, *, moments: int = MOMENTS, seed: int = 0, show_progress: bool = False
) -> Score:
    """The policy's score on the episodes of `data` that it did not learn from; or if there are none, on all.

    `policy` is anything with `infer`. It is shown about `moments` moments, evenly spread over at most 30 episodes.
    """
    require_count(moments, "moments")
    metadata = getattr(policy, "metadata", {})
    episodes, held_out = _choose_episodes(metadata, data)
    data = _as_the_policy_acts(metadata, data)
    episodes = [episodes[i] for i in spread_indices(len(episodes), min(MOST_EPISODES, moments))]
    each = min(MOST_AN_EPISODE, -(-moments // len(episodes)))
    session = _Session(policy, metadata, data, np.random.default_rng(require_count(seed, "seed", 0)))
    answers: list[_Answers] = []
    asked = (moment for episode in episodes for moment in session.moments(episode, each))
    with progress(f"Scoring on {data.name}", show_progress) as report:
        for i, batch in enumerate(batched(asked, BATCH_MOMENTS)):
            report(i * BATCH_MOMENTS / (each * len(episodes)), f"moment {i * BATCH_MOMENTS + 1}")
            answers += session.ask(batch)
    if not answers:
        why = session.refusals[0] if session.refusals else "Its episodes are too short: each needs two frames."
        raise KinelexError(f"The policy answered at no moment of {data.name}, so it has no score. {why}")
    return _score(session, answers, episodes, held_out)


def _choose_episodes(metadata: Mapping[str, Any], data: Dataset) -> tuple[list[int], bool | None]:
    everything = list(range(len(data.episode_ends)))
    if "noise_shape" not in metadata or metadata["split"] is None:
        return everything, None
    unseen = msgspec.convert(metadata["split"], Split).unseen(data)
    return unseen or everything, bool(unseen)


def _as_the_policy_acts(metadata: Mapping[str, Any], data: Dataset) -> Dataset:
    """`data` with the policy's declarations, and at its rate."""
    data = copy.copy(data)
    if "action_space" in metadata:
        own = msgspec.convert(metadata["action_space"], ActionSpace)
        data.space = own.merged(data.space, "The policy", data.name)
    fps = metadata.get("fps") or data.rate()
    data.fps = data.fps or fps
    if same_rate(fps, data.rate()):
        return data
    warn(f"{data.name} is resampled from {data.fps:g} Hz to the policy's {fps:g} Hz.")
    return data.resample(fps)


@dataclass
class _Session:
    policy: ChunkPolicy
    metadata: Mapping[str, Any]
    data: Dataset
    rng: np.random.Generator
    refusals: list[Refusal] = field(default_factory=list)
    _strangers: list[Mapping[str, Any]] = field(default_factory=list)
    """The last episode's observations, whose pictures stand in for wrong ones."""

    @cached_property
    def history(self) -> History:
        return History.of(self.metadata)

    @cached_property
    def cameras(self) -> dict[str, Camera]:
        working = {name: camera for name, camera in self.data.cameras.items() if name not in self.data.absent_cameras}
        return {
            name: lookup(f"camera of {self.data.name}", name, working) for name in self.metadata.get("cameras", working)
        }

    def moments(self, episode: int, count: int) -> Iterator[_Moment]:
        """`count` moments that have an action before them."""
        rows = self.data.rows(episode)
        usable = rows[1 : max(2, len(rows) - self.metadata.get("horizon", 2) // 2 + 1)]
        count = min(count, len(usable))
        frames = usable[((np.arange(count) + self.rng.random()) * len(usable) / max(count, 1)).astype(int)]
        observations = self._observe(frames, rows[0])
        strangers = self._strangers or observations[::-1]
        for i, (frame, observation) in enumerate(zip(frames.tolist(), observations, strict=True)):
            yield _Moment(frame, self._questions(observation, strangers[i * len(strangers) // count]))
        self._strangers = observations

    def ask(self, moments: Sequence[_Moment]) -> Iterator[_Answers]:
        """The answers at the moments that the policy does not refuse."""
        for moment, replies in zip(moments, _replies(self.policy, moments), strict=True):
            try:
                chunks, changed = zip(*(checked_chunk(reply, len(self.data.space)) for reply in replies), strict=True)
            except Refusal as refusal:
                self.refusals.append(refusal.with_traceback(None))
                continue
            steady, *others = chunks[SAMPLES:]
            yield _Answers(
                frame=moment.frame,
                samples=np.array(chunks[:SAMPLES]),
                steady=steady,
                limited=float(np.mean([limits.any(1) for limits in changed[:SAMPLES]])),
                blinded=dict(zip(self.cameras, others, strict=False)),
                forgetful=others[-1] if self.history.steps else steady,
            )

    def _observe(self, frames: Array, first: int) -> list[Mapping[str, Any]]:
        data, history = self.data, self.history
        times = frames[:, None] - history.stride * np.arange(1 + history.steps)
        filmed = np.unique(times[:, : history.frames].clip(min=first))
        pictures = {
            name: dict(zip(filmed.tolist(), camera(filmed), strict=True)) for name, camera in self.cameras.items()
        }

        def moment(frame: int) -> dict[str, Any]:
            seen = {"state": None if data.states is None else data.states[frame]}
            seen["images"] = {name: own[frame] for name, own in pictures.items() if frame in own} or None
            return {key: value for key, value in seen.items() if value is not None}

        observations: list[Mapping[str, Any]] = []
        for now, *earlier in times.tolist():
            observation = moment(now)
            if data.frame_tasks[now]:
                observation["prompt"] = data.frame_tasks[now]
            if history.steps:
                observation["history"] = [moment(frame) for frame in earlier if frame >= first]
            if "guard" in self.metadata:
                observation["previous"] = data.actions[now - 1]
            observations.append(observation)
        return observations

    def _questions(self, observation: Mapping[str, Any], stranger: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        seeds = self.rng.integers(1 << 62, size=SAMPLES).tolist()
        seeded = "max_committed" in self.metadata
        samples = [{**observation, "seed": seed} if seeded else observation for seed in seeds]
        if "noise_shape" in self.metadata:
            observation = {**observation, "noise": np.zeros(self.metadata["noise_shape"])}
        elif seeded:
            observation = {**observation, "seed": seeds[0]}
        blinded = [_with_camera(observation, name, stranger) for name in self.cameras]
        forgetful = [{**observation, "history": []}] if self.history.steps else []
        return [*samples, observation, *blinded, *forgetful]


def _replies(policy: ChunkPolicy, moments: Sequence[_Moment]) -> list[Iterator[Mapping[str, Any]]]:
    """For each moment, the policy's replies, which raise as they are read. A local policy answers in one batch."""
    if not isinstance(policy, Policy):
        return [map(policy.infer, moment.questions) for moment in moments]
    requests = []
    refused: dict[int, list[Mapping[str, Any] | KinelexError]] = {}
    for i, moment in enumerate(moments):
        try:
            requests += [policy.prepare(question) for question in moment.questions]
        except Refusal as refusal:
            refused[i] = [refusal]
    results = iter(policy.infer_batch(requests) if requests else [])
    own = [refused.get(i) or list(islice(results, len(moment.questions))) for i, moment in enumerate(moments)]
    return [map(_unless_refused, replies) for replies in own]


def _unless_refused(reply: Mapping[str, Any] | KinelexError) -> Mapping[str, Any]:
    if isinstance(reply, KinelexError):
        raise reply
    return reply


def _with_camera(observation: Mapping[str, Any], camera: str, stranger: Mapping[str, Any]) -> dict[str, Any]:
    """`observation`, with that camera showing the stranger's picture at all times."""
    changed = dict(observation)
    if "images" in observation:
        changed["images"] = observation["images"] | {camera: stranger["images"][camera]}
    if "history" in observation:
        changed["history"] = [_with_camera(moment, camera, stranger) for moment in observation["history"]]
    return changed


def _score(session: _Session, answers: list[_Answers], episodes: list[int], held_out: bool | None) -> Score:
    data, space = session.data, session.data.space
    frames = np.array([answer.frame for answer in answers])
    samples = np.array([answer.samples for answer in answers])
    steady = np.array([answer.steady for answer in answers])
    horizon, owners = steady.shape[1], data.episode_of(frames)
    chunks = Chunks(data.actions, frames, data.episode_ends[owners], horizon, space)
    recorded, previous = np.asarray(chunks), data.actions[frames - 1, None]
    scale = Normalizer.fit(Unwrap.fit(space, data.actions).each(data.actions)).scale
    scale = np.where(parked_actions(data.actions, data.episode_ends, data.states), np.inf, scale)

    def missed(predicted: Any) -> Array:
        return np.asarray(space.difference(np.broadcast_to(predicted, recorded.shape), recorded) / scale)

    drawn = np.stack([missed(samples[:, i]) for i in range(SAMPLES)], 1)
    whole = Misses(owners, chunks.mask, drawn, missed(steady), missed(space.at_rest(previous)))
    executed = slice(max(1, horizon // 2))
    half = whole.part(executed)
    energy_ratio, error_ratio = half.ratios()
    if energy_ratio is None or error_ratio is None:
        raise KinelexError(f"Nothing moves in the scored episodes of {data.name}, so holding still cannot be beaten.")

    def ratio(predicted: Any) -> float:
        return half.ratio(half.size(missed(predicted)[:, executed])) or 0.0

    def reliance(predicted: Any) -> float:
        return ratio(predicted) / error_ratio if error_ratio else 1.0

    ratios = Ratios(
        energy=half.over_episodes(half.energy()),
        error=half.over_episodes(half.size(half.steady)),
        still=half.over_episodes(half.size(half.still)),
        mean=half.over_episodes(half.size(missed(space.mean(data.actions))[:, executed])),
    )
    commands = np.concatenate([np.repeat(previous[:, None], SAMPLES, 1), samples], 2)
    jumps = abs(space.difference(commands[:, :, 1:], commands[:, :, :-1])).max((0, 1, 2))
    inner = data.inner_rows()
    shown = abs(space.difference(data.actions[inner + 1], data.actions[inner])).max(0)
    return Score(
        dataset=data.name,
        fps=data.rate(),
        episodes=episodes,
        held_out=held_out,
        moments=len(answers),
        energy_ratio=energy_ratio,
        energy_interval=ratios.energy.interval,
        error_ratio=error_ratio,
        error_interval=ratios.error.interval,
        still_error=float(half.size(half.still).mean()),
        continuing_ratio=ratio(_carrying_on(data, frames, horizon)),
        by_dimension=[
            DimensionScore(name, *half.part(slice(None), slice(i, i + 1)).ratios(), float(jumps[i]), float(shown[i]))
            for i, name in enumerate(space.names)
        ],
        by_step=[StepScore(step + 1, *whole.part(slice(step, step + 1)).ratios()) for step in range(horizon)],
        reliance={name: reliance([answer.blinded[name] for answer in answers]) for name in session.cameras},
        history_reliance=reliance([answer.forgetful for answer in answers]) if session.history.steps else None,
        refusals=dict(Counter(type(refusal).__name__ for refusal in session.refusals)),
        first_refusal=str(session.refusals[0]) if session.refusals else None,
        limited_share=float(np.mean([answer.limited for answer in answers])),
        ratios=ratios,
        traces=[
            Trace(
                e,
                data.actions[data.rows(e)],
                frames[owners == e] - data.episode_starts[e],
                steady[owners == e, executed],
            )
            for e in np.unique(owners)[:TRACES].tolist()
        ],
    )


def _carrying_on(data: Dataset, frames: Array, horizon: int) -> Array:
    """Chunks (M, H, D) in which each target keeps its last speed, and each delta or velocity its last value."""
    last = frames - 1
    earlier = np.maximum(last - max(1, round(SPEED_SECONDS * data.rate())), data.episode_starts[data.episode_of(last)])
    speed = data.space.difference(data.actions[last], data.actions[earlier]) / np.maximum(last - earlier, 1)[:, None]
    speed[:, data.space.rates()] = 0
    return np.asarray(data.actions[last, None] + speed[:, None] * np.arange(1, horizon + 1)[:, None])
