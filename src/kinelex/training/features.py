"""The frozen image encoder's features, computed once and kept on disk so that memory stays flat."""

import tempfile
import zlib
from itertools import islice

import numpy as np
import torch

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError
from kinelex.base.files import reporting_failed_writes
from kinelex.base.progress import progress
from kinelex.data.pictures import resize
from kinelex.models.network import Eyes
from kinelex.training.examples import Examples

BATCH = 32


class FeatureCache:
    """`cache[rows]` is (B, cameras, patches, channels) for those chunks' first frames.

    Attributes:
        digest: Changes with any picture that was encoded.
    """

    def __init__(self, examples: Examples, eyes: Eyes, autocast: torch.autocast, show: bool) -> None:
        data, starts = examples.data, examples.chunks.starts
        self._shape = tuple(eyes.mean.shape)
        self.digest = 0
        place = f"the image features into {tempfile.gettempdir()}, or wherever TMPDIR points"
        with (
            progress("Caching image features", show) as report,
            torch.no_grad(),
            autocast,
            reporting_failed_writes(place),
        ):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            for episode, frames in enumerate(np.split(starts, np.searchsorted(starts, data.episode_ends[:-1]))):
                report(episode / len(data.episode_ends), f"episode {episode + 1} of {len(data.episode_ends)}")
                views = [self._encode(examples, eyes, camera, frames) for camera in examples.pipeline.cameras]
                unwritten = memoryview(np.stack(views, 1).tobytes())
                while unwritten:  # a disk that is filling up takes only a part
                    unwritten = unwritten[self._file.write(unwritten) :]

    def __getitem__(self, rows: Array) -> Array:
        features = np.empty((len(rows), *self._shape), np.float16)
        for row, into in zip(rows.tolist(), features, strict=True):
            self._file.seek(row * into.nbytes)
            if self._file.readinto(into) != into.nbytes:
                raise KinelexError(f"The cached image features end before row {row}. Check the disk, and run again.")
        return torch.from_numpy(features).float().numpy()

    def _encode(self, examples: Examples, eyes: Eyes, camera: str, frames: Array) -> Array:
        pictures = (resize(picture, examples.pipeline.image_size) for picture in examples.data.cameras[camera](frames))
        parts = []
        while block := list(islice(pictures, BATCH)):
            batch = np.stack(block)
            self.digest = zlib.crc32(batch.data, self.digest)
            parts.append(eyes.encoder(torch.as_tensor(batch, device=eyes.mean.device)).half().cpu().numpy())
        return np.concatenate(parts)


def cache_features(robots: list[Examples], eyes: Eyes, autocast: torch.autocast, show: bool) -> list[FeatureCache]:
    """A cache for each robot. `eyes` is centred on them all."""
    caches = [FeatureCache(examples, eyes, autocast, show) for examples in robots]
    samples = [
        cache[spread_indices(len(e.chunks), 1000 // len(robots) + 1)] for cache, e in zip(caches, robots, strict=True)
    ]
    eyes.calibrate(torch.as_tensor(np.concatenate(samples)))
    return caches
