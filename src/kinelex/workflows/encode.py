"""`encode`: every chunk of a dataset to token ids in Parquet, on this machine or on Ray."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kinelex.base.errors import KinelexError, lookup, needs_extra
from kinelex.base.progress import progress
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.data.dataset import Shard
from kinelex.data.load import open_dataset
from kinelex.data.stream import Stream
from kinelex.tokenizers import Tokenizer, load_tokenizer
from kinelex.tokenizers.stored import TokenWriter
from kinelex.training.tokenizers import require_suited, states_for

PART_VALUES = 16_000_000
Shards = Iterator[tuple[Shard, Dataset]]


@dataclass(frozen=True)
class Encoded:
    folder: str
    rows: int
    parts: int


def encode(
    data: PathLike,
    tokenizer: Tokenizer | PathLike,
    out: PathLike,
    *,
    engine: str = "local",
    address: str | None = None,
    show_progress: bool = False,
    **reading: Any,
) -> Encoded:
    """Write the ids of the chunk at each frame. A killed run resumes, and both engines write the same rows.

    `engine="ray"` starts a local Ray, or joins the cluster at `address`, whose nodes must all reach `data` and `out`.
    `reading` holds the options of `load_dataset`.
    """
    run: Any = lookup("engine", engine, {"local": _locally, "ray": partial(_on_ray, address=address)})
    if address is not None and engine != "ray":
        raise KinelexError(f"Got the address {address!r} for the {engine} engine. Add --engine ray.")
    writer = TokenWriter(out, tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer))
    if Path(data).exists():
        data = Path(data).absolute()
        if Path(writer.folder.root).is_relative_to(data):
            raise KinelexError(
                f"{out} lies inside the dataset, where it would be read as data. Choose a folder outside {data}."
            )
    opener = partial(open_dataset, data, **reading)
    stream, parts = opener(), dict[str, int]()
    frames = sum(table.size for table in stream.recording.tables)
    with progress("Encoding", show_progress) as report, ExitStack() as locks:
        for name, rows in run(stream, _checked_shards(stream, writer, locks), opener, writer):
            parts[name] = rows
            report(min(sum(parts.values()) / frames, 1), f"{sum(parts.values()):,} chunks")
        if not parts:
            raise KinelexError(
                f"Every episode of {stream.name} is shorter than the horizon of {writer.tokenizer.horizon} steps. "
                "Fit with a shorter one."
            )
        writer.finish(parts)
    return Encoded(writer.folder.shown, sum(parts.values()), len(parts))


def _checked_shards(stream: Stream, writer: TokenWriter, locks: ExitStack) -> Shards:
    """The shards that hold chunks. Nothing is written before the first proves to be the tokenizer's kind of data."""
    for shard, data in stream.shards():
        require_suited(writer.tokenizer, data, stream.name)
        if not shard.first_episode:
            locks.enter_context(writer.folder.exclusive())
            writer.begin()
        if data.episode_lengths.max() >= writer.tokenizer.horizon:
            yield shard, data


def _write_shard(writer: TokenWriter, shard: Shard, data: Dataset) -> Iterator[tuple[str, int]]:
    chunks = data.chunks(writer.tokenizer.horizon)
    step = max(1, PART_VALUES // (chunks.horizon * len(data.space)))
    for first in range(0, len(chunks), step):
        part = chunks.take(slice(first, first + step))
        episodes = data.episode_of(part.starts)
        frames, episodes = part.starts - data.episode_starts[episodes], episodes + shard.first_episode
        name = f"part-{episodes[0]:09d}-{frames[0]:09d}.parquet"
        yield name, writer.write(name, episodes, frames, part, states_for(writer.tokenizer, data, part))


def _locally(
    stream: Stream, checked: Shards, opener: Callable[[], Stream], writer: TokenWriter
) -> Iterator[tuple[str, int]]:
    for shard, data in checked:
        yield from _write_shard(writer, shard, data)


def _on_ray(
    stream: Stream, checked: Shards, opener: Callable[[], Stream], writer: TokenWriter, address: str | None
) -> Iterator[tuple[str, int]]:
    with needs_extra("ray"):
        import ray
        import ray.data
    shards, opened = [shard for shard, _ in checked], list[Stream]()
    size = stream.shard_frames  # workers must cut the files as this process did

    def work(row: dict[str, int]) -> list[dict[str, Any]]:
        if not opened:
            opened.append(opener())
            opened[0].shard_frames = size
        shard = shards[row["id"]]
        return [{"name": name, "rows": rows} for name, rows in _write_shard(writer, shard, opened[0].read(shard))]

    if own := not ray.is_initialized():
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        try:
            ray.init(address or "local", log_to_driver=False, logging_level="ERROR", **({} if address else local))
        except ConnectionError as error:
            raise KinelexError(f"Cannot reach Ray at {address} ({error}). Check the address.") from error
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        for row in (
            ray.data.range(len(shards), override_num_blocks=len(shards)).flat_map(work).iter_rows() if shards else ()
        ):
            yield row["name"], int(row["rows"])
    except ray.exceptions.RayError as error:
        raise KinelexError(
            f"Ray failed: {str(error).strip().splitlines()[-1]} Run the command again to resume."
        ) from error
    finally:
        if own:
            ray.shutdown()
