"""A set of demonstrations. Actions are in memory; everything else is read when first asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import ActionSpace, Chunks, Resample, Statistics, Unwrap
from kinelex.base.arrays import Array, as_floats, first_not_finite, spell, spread_indices
from kinelex.base.errors import KinelexError, lookup, require_count, require_positive

type Camera = Callable[[Array], Iterable[Array]]
"""Takes the frame numbers of one episode and yields their pictures, each (height, width, 3) uint8."""
type Texts = Sequence[str | None] | Array

MAX_DIMS = 4096


class Census(NamedTuple):
    """The whole of which a dataset is a sample."""

    episodes: int
    frames: int
    statistics: Statistics


class Shard(NamedTuple):
    """Where a run of episodes lies. Any process that opens the same data can read it from this."""

    tables: range
    episodes: range
    """Among those in `tables`, whose first and last may be parts of a neighbour's."""
    first_episode: int
    """The first one's position in the whole dataset."""


class Dataset:
    """Episodes of actions, end to end.

    Attributes:
        actions: (N, D), in robot units.
        episode_ends: (E,), where each episode ends, exclusive.
        fps: The control rate in Hz, or `None` where nothing says what it is.
        stored_fps: The rate that the files state, which a given `fps` may contradict.
        space: What the actions mean.
        notes: Where the files disagreed with themselves, or a choice was made in reading them.

    `tasks` has one text an episode, or one a frame. `cameras` holds arrays or `Camera`s. These, `states`,
    `state_names`, `timestamps` and `columns` may also be given as functions that return them.
    """

    def __init__(
        self,
        actions: ArrayLike,
        episode_ends: ArrayLike | None = None,
        fps: float | None = None,
        states: ArrayLike | Callable[[], Array | None] | None = None,
        space: ActionSpace | None = None,
        *,
        name: str = "arrays in memory",
        state_names: Sequence[str] | Callable[[], Sequence[str]] | None = None,
        tasks: Texts | Callable[[], Texts] | None = None,
        timestamps: ArrayLike | Callable[[], Array | None] | None = None,
        cameras: Mapping[str, Array | Camera] | Callable[[], Mapping[str, Camera]] | None = None,
        absent_cameras: Sequence[str] = (),
        notes: Sequence[str] = (),
        columns: Mapping[str, str] | Callable[[], Mapping[str, str]] | None = None,
        census: Census | None = None,
        stored_fps: float | None = None,
    ) -> None:
        self.stored_fps = stored_fps
        self.census = census
        self.name = name
        self.notes = notes if isinstance(notes, list) else list(notes)  # shared: what is read later may add to it
        self._absent_cameras, self._cameras, self._columns = absent_cameras, cameras, columns
        self.actions = as_floats(actions, "Actions")
        if not self.actions.size:
            raise KinelexError(f"{name} is empty: its actions have shape {self.actions.shape}. Record some episodes.")
        if self.actions.ndim != 2 or self.actions.shape[1] > MAX_DIMS:
            raise KinelexError(
                f"Actions must have shape (frames, dims), with at most {MAX_DIMS} dims, but those of {name} have "
                f"shape {self.actions.shape}."
            )
        count, dims = self.actions.shape
        self.episode_ends = checked_ends([count] if episode_ends is None else episode_ends, count, name)
        self.fps = None if fps is None else require_positive(fps, "The control rate (fps)")
        self.space = ActionSpace.named(dims) if space is None else space
        if len(self.space) != dims:
            raise KinelexError(f"The action space has {len(self.space)} dimensions, but {name} has {dims}.")
        self._require_finite(self.actions, "action", self.space.names)
        self._states, self._state_names, self._tasks, self._timestamps = states, state_names, tasks, timestamps

    @cached_property
    def cameras(self) -> dict[str, Camera]:
        """Each takes frame numbers, and yields their pictures."""
        given = self._cameras() if callable(self._cameras) else self._cameras or {}
        return {key: camera if callable(camera) else partial(map, camera.__getitem__) for key, camera in given.items()}

    @property
    def absent_cameras(self) -> list[str]:
        """The cameras that were recorded, but cannot be read for every frame."""
        _ = self.cameras  # trying them tells
        return list(self._absent_cameras)

    @cached_property
    def columns(self) -> dict[str, str]:
        """Every array in the files, with what it is used as, or "not used"."""
        return dict(self._columns() if callable(self._columns) else self._columns or {})

    @property
    def episode_starts(self) -> Array:
        return np.append(0, self.episode_ends[:-1])

    @property
    def episode_lengths(self) -> Array:
        return np.diff(self.episode_ends, prepend=0)

    @cached_property
    def states(self) -> Array | None:
        """(N, S): what the robot observed before each action, or `None`."""
        values = self._states() if callable(self._states) else self._states
        if values is None:
            return None
        states = as_floats(values, "States")
        if states.ndim != 2 or len(states) != len(self.actions):
            raise KinelexError(f"States must have shape ({len(self.actions)}, dims), but have shape {states.shape}.")
        self._require_finite(states, "state", self._names_for(states))
        return states

    @property
    def state_names(self) -> list[str]:
        return [] if self.states is None else self._names_for(self.states)

    @cached_property
    def frame_tasks(self) -> Array:
        """(N,): the task text of each frame, or `None`. An episode may pass through several."""
        tasks = self._tasks() if callable(self._tasks) else self._tasks
        texts = np.full(len(self.actions), None) if tasks is None else np.array(tasks, object)
        if len(texts) == len(self.episode_ends):
            return texts.repeat(self.episode_lengths)
        if len(texts) != len(self.actions):
            raise KinelexError(
                f"Got {len(texts)} tasks for {len(self.episode_ends)} episodes of {len(self.actions)} frames. "
                "Give one an episode, or one a frame."
            )
        return texts

    @cached_property
    def tasks(self) -> list[str | None]:
        """The task text with which each episode begins."""
        return list(self.frame_tasks[self.episode_starts])

    @cached_property
    def distinct_tasks(self) -> list[str]:
        """Every task text, in the order of first use."""
        changes = np.append(True, self.frame_tasks[1:] != self.frame_tasks[:-1])
        return [task for task in dict.fromkeys(self.frame_tasks[changes]) if task]

    @cached_property
    def timestamps(self) -> Array | None:
        """(N,), in seconds, or `None`."""
        values = self._timestamps() if callable(self._timestamps) else self._timestamps
        return None if values is None else as_floats(values, "Timestamps")

    def rate(self) -> float:
        """`fps`, or an error that says how to give it."""
        if self.fps is None:
            raise KinelexError(
                f"{self.name} does not store its control rate. Give it in Hz with --fps (fps= in Python)."
            )
        return self.fps

    def default_horizon(self) -> int:
        """The steps in one second."""
        return max(1, round(self.rate()))

    def rows(self, episode: int) -> Array:
        """The frame numbers of one episode."""
        require_count(episode, "The episode", 0, len(self.episode_ends) - 1)
        return np.arange(self.episode_ends[episode - 1] if episode else 0, self.episode_ends[episode])

    def inner_rows(self, most: int | None = None) -> Array:
        """The frames that another of the same episode follows; at `most` about that many, evenly spread."""
        rows = spread_indices(len(self.actions), most or len(self.actions))
        return np.asarray(rows[~np.isin(rows + 1, self.episode_ends)])

    def episode_of(self, rows: ArrayLike) -> Array:
        """The episode that each frame number belongs to."""
        return np.asarray(np.searchsorted(self.episode_ends, np.asarray(rows), side="right"))

    def iter_frames(self, camera: str, episode: int) -> Iterator[Array]:
        """Decode one episode's pictures one at a time, each (height, width, 3) uint8."""
        return iter(lookup("camera", camera, self.cameras)(self.rows(episode)))

    def frames(self, camera: str, episode: int) -> Array:
        """One episode's pictures, (T, height, width, 3) uint8."""
        return np.stack(list(self.iter_frames(camera, episode)))

    def chunks(self, horizon: int, *, stride: int = 1, pad: bool = False) -> Chunks:
        """Windows (B, horizon, D) that never cross episodes.

        With `pad`, a chunk starts at every frame; past the end targets are held, deltas are zero and `.mask` is false.
        """
        horizon, stride = require_count(horizon, "The horizon", most=100_000), require_count(stride, "The stride")
        lengths = self.episode_lengths
        counts = (np.maximum(lengths if pad else lengths - horizon + 1, 0) + stride - 1) // stride
        if not counts.any():
            raise KinelexError(
                f"Every episode of {self.name} is shorter than the horizon of {horizon} steps: the longest has "
                f"{lengths.max()}. Choose a shorter horizon."
            )
        offsets = np.repeat(self.episode_starts - (counts.cumsum() - counts) * stride, counts)
        starts = offsets + np.arange(counts.sum()) * stride
        return Chunks(self.actions, starts, np.repeat(self.episode_ends, counts), horizon, self.space)

    def select(self, episodes: Iterable[int]) -> Dataset:
        """Only these episodes, in this order."""
        chosen = list(episodes)
        if chosen == list(range(len(self.episode_ends))):
            return self
        rows = np.concatenate([np.zeros(0, np.int64), *map(self.rows, chosen)])
        return self._derive(self.actions[rows], self.episode_lengths[chosen], rows, self.fps)

    def load(self) -> Dataset:
        """All of it, with its actions in memory."""
        return self

    def sample(self) -> Dataset:
        """All of it, unless it is too large to hold: see `open_dataset`."""
        return self

    def shards(self) -> Iterator[tuple[Shard, Dataset]]:
        """Every episode once, in order, in runs that fit in memory."""
        yield Shard(range(0), range(len(self.episode_ends)), 0), self

    def split(self) -> tuple[Dataset, Dataset]:
        """Training and held-out episodes. See `held_out`."""
        held = held_out(len(self.episode_ends))
        return self.select(np.flatnonzero(~held)), self.select(np.flatnonzero(held))

    def resample(self, fps: float) -> Dataset:
        """The same motion at another rate. Each new frame keeps the latest observation before it."""
        transform = Resample(self.space, self.rate(), fps, Unwrap.fit(self.space, self.actions))
        episodes = [transform.apply(actions) for actions in np.split(self.actions, self.episode_ends[:-1])]
        rows = [
            np.minimum(start + (np.arange(len(episode)) * self.rate() / fps + 1e-9).astype(np.int64), end - 1)
            for episode, start, end in zip(episodes, self.episode_starts, self.episode_ends, strict=True)
        ]
        return self._derive(np.concatenate(episodes), list(map(len, rows)), np.concatenate(rows), fps)

    def _derive(self, actions: Array, lengths: ArrayLike, rows: Array, fps: float | None) -> Dataset:
        def through(camera: Camera) -> Camera:
            return lambda frames: camera(rows[frames])

        return Dataset(
            actions,
            np.cumsum(lengths),
            fps,
            lambda: None if self.states is None else self.states[rows],
            self.space,
            name=self.name,
            state_names=self._state_names,
            tasks=lambda: self.frame_tasks[rows],
            timestamps=lambda: None if self.timestamps is None or fps != self.fps else self.timestamps[rows],
            cameras=lambda: {key: through(camera) for key, camera in self.cameras.items()},
            absent_cameras=self._absent_cameras,
            columns=lambda: self.columns,
            notes=self.notes,
            stored_fps=self.stored_fps if fps == self.fps else None,
        )

    def _names_for(self, states: Array) -> list[str]:
        names = self._state_names() if callable(self._state_names) else self._state_names
        if names is not None and len(names) == states.shape[1]:
            return list(names)
        return [f"state_{i}" for i in range(states.shape[1])]

    def _require_finite(self, values: Array, what: str, names: Sequence[str]) -> None:
        if (index := first_not_finite(values)) is not None:
            episode = int(self.episode_of(index[0]))
            raise KinelexError(
                f"{self.name}: the {what} {names[index[1]]!r} is {spell(values[index])} at episode {episode}, frame "
                f"{index[0] - self.episode_starts[episode]}. Values must be finite: repair it, or leave the episode "
                "out with --episodes."
            )

    def __repr__(self) -> str:
        return (
            f"Dataset({self.name!r}, episodes={len(self.episode_ends)}, actions={self.actions.shape}, fps={self.fps})"
        )


def held_out(episodes: int) -> Array:
    """(episodes,), true where `index % 5 == 3`; with two or three episodes, for the last."""
    if episodes < 2:
        raise KinelexError(
            "One episode is too little: figures are measured on held-out episodes, so at least 2 are needed, and 10 "
            "or more are better. `kinelex inspect` and `kinelex fit` work on one."
        )
    return np.asarray(np.arange(episodes) % 5 == min(3, episodes - 1))


def checked_ends(values: ArrayLike, count: int, where: object) -> Array:
    """Episode ends as int64, unless they fail to cut `count` frames into episodes."""
    ends = as_floats(values, "episode_ends")
    if (
        ends.ndim != 1
        or not ends.size
        or (ends % 1).any()
        or (np.diff(ends, prepend=0) <= 0).any()
        or ends[-1] != count
    ):
        raise KinelexError(
            f"{where}: episode_ends must be whole numbers that rise to the number of frames, {count}, but they are "
            f"{np.array2string(np.asarray(values), threshold=12)}."
        )
    return ends.astype(np.int64)
