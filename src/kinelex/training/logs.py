"""The training curves, for TensorBoard."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from kinelex.base.files import reporting_failed_writes

Log = Callable[[int, Mapping[str, float]], None]
"""Takes the step, and values by name."""


@contextmanager
def scalar_log(folder: Path | None) -> Iterator[Log]:
    """Writes into `folder/logs` in this thread: TensorBoard's own writer would meet a full disk in another."""
    if folder is None:
        yield lambda step, values: None
        return
    path = folder / "logs" / f"events.out.tfevents.{time.time_ns()}"
    with reporting_failed_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            records = RecordWriter(file)
            records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

            def log(step: int, values: Mapping[str, float]) -> None:
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
                records.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
                records.flush()

            yield log
