"""Pictures, decoded once and kept on disk, so that memory does not grow with the data."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.base.files import reporting_failed_writes
from kinelex.base.progress import progress
from kinelex.data.pictures import resize
from kinelex.training.examples import Examples

BLOCK = 32


class PictureCache:
    """One fixed-size record for each frame that an example shows. A file that a killed run left is carried on.

    Args:
        encode: Turns pictures (N, height, width, 3) into what is kept of them, such as a frozen encoder's features.
    """

    def __init__(self, examples: Examples, path: Path, encode: Callable[[Array], Array] = lambda same: same) -> None:
        self.path = path
        self._examples = examples
        self._encode = encode
        p, moments = examples.pipeline, examples.moments
        self.frames = np.unique(moments.frames(np.arange(len(moments.chunks)))[0][:, : p.history.frames])
        blanks = [encode(np.zeros((1, *size, 3), np.uint8))[0] for size in p.cameras.values()]
        self._record = np.dtype([(str(i), blank.dtype, blank.shape) for i, blank in enumerate(blanks)])

    def fill(self, show: bool) -> None:
        """Decode the frames that the file lacks, each episode's in one pass."""
        data = self._examples.data
        with (
            progress("Decoding pictures", show) as report,
            reporting_failed_writes(f"the decoded pictures into {self.path.parent}"),
            self.path.open("ab") as file,
        ):
            done = file.tell() // self._record.itemsize
            file.truncate(done * self._record.itemsize)
            missing = self.frames[done:]
            for episode, frames in enumerate(np.split(missing, np.searchsorted(missing, data.episode_ends[:-1]))):
                report(episode / len(data.episode_ends), f"episode {episode + 1} of {len(data.episode_ends)}")
                for records in self._decode(frames) if len(frames) else ():
                    file.write(records.tobytes())

    def read(self, frames: Array) -> Sequence[Array]:
        """For each camera, what is kept of `frames` (B, T), as (B, T, ...)."""
        size = self._record.itemsize
        content = np.empty((frames.size, size), np.uint8)
        with self.path.open("rb", buffering=0) as file:  # read, not mapped: a mapped file counts as memory in use
            for into, position in zip(content, np.searchsorted(self.frames, frames.ravel()).tolist(), strict=True):
                file.seek(position * size)
                if file.readinto(into.data) != size:
                    raise KinelexError(f"{self.path} ends before picture {position}. Check the disk, and run again.")
        records = content.view(self._record).reshape(frames.shape)
        return [records[name] for name in self._record.names or ()]

    def _decode(self, frames: Array) -> Iterator[Array]:
        sizes = self._examples.pipeline.cameras
        streams = [iter(self._examples.data.cameras[camera](frames)) for camera in sizes]
        for start in range(0, len(frames), BLOCK):
            records = np.empty(len(frames[start : start + BLOCK]), self._record)
            for i, (stream, size) in enumerate(zip(streams, sizes.values(), strict=True)):
                records[str(i)] = self._encode(np.stack([resize(p, size) for p in islice(stream, len(records))]))
            yield records
