"""ROS 2 bags (SQLite or MCAP) and ROS 1 bags, without ROS. Each topic is a column, and each bag a stretch of time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.highlevel import AnyReader, AnyReaderError
from rosbags.typesys import Stores, get_typestore

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading, warn
from kinelex.data import names
from kinelex.data.readers import Source, ros_messages
from kinelex.data.table import Column, Recording, Table, require_size

CLOCK = "timestamp"
STALE_SECONDS = 1.0


class _Bag(Table):
    """There is a row for each message of the action's first topic. Every other column holds its latest message by
    then, on the recorder's clock, so a row never looks ahead. Rows begin once every column in use has a message.
    """

    def __init__(self, path: Path) -> None:
        self.file = str(path)
        self.columns: dict[str, Column] = {CLOCK: Column("time")}
        self.names: dict[str, list[str]] = {}
        self._topics: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        self._series: dict[str, tuple[Array, Array]] = {}
        self._times = np.zeros(0, np.int64)
        with self._open() as bag:
            for topic, info in bag.topics.items():
                self._describe(bag, topic, info)
        self.size = max(self._counts.values(), default=0)

    def numeric_topics(self) -> list[str]:
        return [name for name, topic in self._topics.items() if name == topic and self.columns[name].kind == "number"]

    def align(self, action: Sequence[str], others: Sequence[str]) -> None:
        self._load([*action, *others])
        times = self._series[action[0]][0]
        begin = max(self._series[name][0][0] for name in [*action, *others])
        if begin > times[-1]:
            late = [name for name in [*action, *others] if self._series[name][0][0] > times[-1]]
            raise KinelexError(
                f"{self.file}: {listing(late)} begins only after the last message of {action[0]!r}. Leave it out."
            )
        self._times = np.unique(times[times >= begin])
        self.size = len(self._times)
        for name in others:
            age = (self._times - self._series[name][0][self._latest(name)]).max() / 1e9
            streams = self.columns[name].kind == "picture" or not self.columns[name].is_scalar
            if streams and age > STALE_SECONDS:
                warn(f"{self.file}: {name} falls silent for {age:.3g} s, and its last message is repeated meanwhile.")

    def read(self, names: Sequence[str]) -> list[Array]:
        self._load([name for name in names if name != CLOCK])
        return [self._times / 1e9 if name == CLOCK else self._series[name][1][self._latest(name)] for name in names]

    def tasks(self, column: str | None) -> Array | str | None:
        if column is None:
            return None
        self._load([column])
        latest = self._latest(column).clip(0)  # an instruction often comes just after the start
        return np.asarray(self._series[column][1][latest])

    def frames(self, camera: str, rows: Array) -> Iterable[Array | bytes]:
        wanted = self._series[camera][0][self._latest(camera)[rows]].tolist()
        messages: Iterator[tuple[Any, int, bytes]] = iter(())
        with self._open() as bag:
            connections, time = bag.topics[camera].connections, None
            for stamp in wanted:
                if time is None or stamp < time:
                    messages, time = bag.messages(connections, start=stamp), stamp - 1
                while time < stamp:
                    connection, time, raw = next(messages)
                yield ros_messages.picture(bag.deserialize(raw, connection.msgtype), camera)

    @contextmanager
    def _open(self) -> Iterator[AnyReader]:
        with reading(self.file):
            try:
                bag = AnyReader([Path(self.file)], default_typestore=get_typestore(Stores.LATEST))
                bag.open()
            except AnyReaderError as error:
                if "Profile is not ros2" in str(error):
                    raise KinelexError(
                        f"{self.file} is an MCAP file of other messages than ROS 2's, such as JSON or Protobuf. "
                        "Record it as ROS 2, or convert its topics to Parquet."
                    ) from error
                raise OSError(str(error)) from error
            try:
                yield bag
            finally:
                bag.close()

    def _describe(self, bag: AnyReader, topic: str, info: Any) -> None:
        if not info.msgcount:
            self.columns[topic] = Column("other", (), "it has no messages")
        elif info.msgtype not in bag.typestore.types:
            self.columns[topic] = Column("other", (), "the bag does not define its type")
        else:
            connection, _, raw = next(bag.messages(info.connections))
            for name, column in ros_messages.columns(bag.deserialize(raw, connection.msgtype), topic).items():
                self.columns[name], self._topics[name], self._counts[name] = column, topic, info.msgcount

    def _load(self, wanted: Sequence[str]) -> None:
        """Read the messages of the `wanted` columns; of a camera, only their times."""
        messages: dict[str, list[tuple[int, Any]]] = {name: [] for name in wanted if name not in self._series}
        if not messages:
            return
        for name in messages:
            require_size([self._counts[name], *map(abs, self.columns[name].shape)], self.file, name)
        with self._open() as bag:
            topics = {self._topics[name] for name in messages}
            for connection, time, raw in bag.messages([c for c in bag.connections if c.topic in topics]):
                for name in (name for name in messages if self._topics[name] == connection.topic):
                    is_camera = self.columns[name].kind == "picture"
                    message = None if is_camera else bag.deserialize(raw, connection.msgtype)
                    field = name.removeprefix(connection.topic).strip("/")
                    messages[name].append((time, None if is_camera else ros_messages.entries(message, field, name)))
        for name, rows in messages.items():
            self._series[name] = self._as_series(name, sorted(rows, key=lambda row: row[0]))

    def _as_series(self, name: str, rows: list[tuple[int, Any]]) -> tuple[Array, Array]:
        """Times and values. Entries go by name, and one that a message leaves out keeps its last value."""
        times = np.array([time for time, _ in rows], np.int64)
        if self.columns[name].kind != "number":
            return times, np.array([value for _, value in rows], object)
        entries = self.names[name] = list(dict.fromkeys(entry for _, values in rows for entry in values))
        latest: dict[str, float] = {}
        table = []
        for _, values in rows:
            latest |= values
            if len(latest) == len(entries):
                table.append([latest[entry] for entry in entries])
        if all(entry.partition("_")[0] == "data" for entry in entries):
            del self.names[name]  # a bare array names nothing
        return times[len(times) - len(table) :], np.array(table, np.float64)

    def _latest(self, name: str) -> Array:
        return np.asarray(np.searchsorted(self._series[name][0], self._times, side="right") - 1)


def read(source: Source) -> Recording:
    bags = [_Bag(path) for path in dict.fromkeys(map(_whole_bag, source.files))]
    topics = bags[0].numeric_topics()
    commands = [name for name in topics if names.COMMAND.fullmatch(names.plain(name))]
    joints = [name for name in topics if name.endswith("/joint_states") and name not in commands]
    followers = [name for name in joints if name == "/joint_states" or "follower" in name or "puppet" in name]
    # Among several commands, which the robot needs and whose clock to follow is for the user to say.
    return Recording(bags, defaults={"action": commands if len(commands) == 1 else [], "state": followers})


def _whole_bag(file: Path) -> Path:
    """A recording that was split into several files is read through its folder."""
    parts = [other for other in file.parent.iterdir() if other.suffix == file.suffix]
    return (
        file.parent if file.suffix != ".bag" and len(parts) > 1 and (file.parent / "metadata.yaml").exists() else file
    )
