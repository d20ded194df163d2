"""Datasets too large to hold: a stream of shards of whole episodes, and a sample with statistics of the whole."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from kinelex.actions.running import RunningStatistics
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.data.assemble import assemble
from kinelex.data.columns import Choices
from kinelex.data.dataset import Census, Dataset, Shard
from kinelex.data.episodes import SORTED
from kinelex.data.table import Recording, Table

SHARD_FRAMES = 400_000
SAMPLE_FRAMES = 1_500_000


class _Drawn(NamedTuple):
    """One episode of a sample."""

    draw: float
    shard: Shard
    episode: int
    actions: Array
    states: Array | None
    tasks: Array


class Stream(Dataset):
    """A dataset of which nothing has been read but its layout. `shards` and `sample` never hold it whole."""

    def __init__(self, recording: Recording, name: str, choices: Choices) -> None:
        self.recording = recording
        self.name = name
        self.choices = choices
        self.shard_frames = SHARD_FRAMES

    def __getattr__(self, attribute: str) -> Any:
        """Any other use reads it all, once."""
        if attribute.startswith("__") or "actions" in vars(self):
            raise AttributeError(attribute)
        vars(self).update(vars(self.load()) | vars(self))
        return getattr(self, attribute)

    def load(self) -> Dataset:
        return assemble(self.recording, self.name, self.choices)[0]

    @cached_property
    def _tables(self) -> list[Table]:
        return [piece for table in self.recording.tables for piece in table.pieces(self.shard_frames // 4)]

    @cached_property
    def _splits_files(self) -> bool:
        """Whether an episode's rows could lie in several tables, and so in several shards."""
        return not all(table.whole for table in self._tables)

    def _assemble(self, tables: range) -> tuple[Dataset, Array]:
        recording = replace(self.recording, tables=self._tables[tables.start : tables.stop], totals={})
        return assemble(recording, self.name, replace(self.choices, episodes=None))

    def read(self, shard: Shard) -> Dataset:
        return self._assemble(shard.tables)[0].select(shard.episodes)

    def shards(self) -> Iterator[tuple[Shard, Dataset]]:
        """Every episode once, in order. An episode that goes on in the next file waits for the next shard."""
        if self.choices.episodes is not None:
            raise KinelexError("--episodes cannot be streamed. Leave files out with --exclude.")
        sizes = np.cumsum([0, *(table.size for table in self._tables)])
        start, stop, skipped, done = 0, 0, 0, 0
        while stop < len(self._tables) or not stop:
            stop = min(max(stop + 1, int(np.searchsorted(sizes, sizes[start] + self.shard_frames))), len(self._tables))
            data, table_starts = self._assemble(range(start, stop))
            if SORTED in data.notes and stop - start < len(self._tables) and self._splits_files:
                raise KinelexError(
                    f"The rows of {self.name} are out of order, and too many to sort. Sort them by episode and frame."
                )
            whole = range(skipped, len(data.episode_ends) - (stop < len(self._tables)))
            if whole:
                yield Shard(range(start, stop), whole, done), data.select(whole)
                last = data.episode_starts[-1]
                table = int(np.searchsorted(table_starts, last, side="right")) - 1
                skipped = int(((data.episode_ends > table_starts[table]) & (data.episode_ends <= last)).sum())
                start, done = start + table, done + len(whole)

    def sample(self) -> Dataset:
        """All of it if it is small; else a seeded random sample of its episodes, with a `census` of the whole."""
        frames = sum(table.size for table in self.recording.tables)
        if frames <= SAMPLE_FRAMES or self.choices.episodes is not None or len(self._tables) == 1:
            return self.load()
        rng, running, count, seen = np.random.default_rng(0), RunningStatistics(), 0, 0
        kept: list[_Drawn] = []
        for shard, data in self.shards():
            running.update(data.actions)
            count, seen = count + len(data.episode_ends), seen + len(data.actions)
            bar = SAMPLE_FRAMES / max(frames, seen)
            for episode, draw in enumerate(rng.random(len(data.episode_ends))):
                if draw < bar or not kept:
                    rows = data.rows(episode)
                    own = None if data.states is None else data.states[rows]
                    kept.append(_Drawn(draw, shard, episode, data.actions[rows], own, data.frame_tasks[rows]))
            kept = [entry for entry in kept if entry.draw < bar] or kept[:1]
        *_, actions, states, tasks = zip(*kept, strict=True)
        alike = all(part is not None and part.shape[1] == states[0].shape[1] for part in states)
        ends, read = np.cumsum(list(map(len, actions))), lru_cache(1)(self.read)

        def pictures(camera: str, frames: Array) -> Iterator[Array]:
            """Those of one episode, from its own shard."""
            index = int(np.searchsorted(ends, frames[0], side="right"))
            source = read(kept[index].shard)
            yield from source.cameras[camera](frames - ends[index] + source.episode_ends[kept[index].episode])

        note = (
            f"Figures come from a random sample of {len(kept):,} of the {count:,} episodes. "
            f"Statistics cover all {seen:,} "
            f"frames; their quantiles are streamed, to within {running.sketch.rank_error:.2%} in rank."
        )
        return Dataset(
            np.concatenate(actions),
            ends,
            data.fps,
            np.concatenate(states) if alike else None,
            data.space,
            name=self.name,
            state_names=data.state_names,
            tasks=np.concatenate(tasks),
            cameras=lambda: {name: partial(pictures, name) for name in data.cameras},
            absent_cameras=data.absent_cameras,
            notes=[note, *data.notes],
            columns=data.columns,
            stored_fps=data.stored_fps,
            census=Census(count, seen, running.result()),
        )
