"""The frozen image encoder's features, computed once and kept on disk so that memory stays flat."""

import tempfile
from itertools import islice

import numpy as np
import torch

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.progress import progress
from kinelex.data.pictures import resize
from kinelex.models.network import Eyes
from kinelex.training.examples import Examples

BATCH = 32


class FeatureCache:
    """`cache[rows]` is (B, cameras, patches, channels) for those chunks' first frames."""

    def __init__(self, examples: Examples, eyes: Eyes, autocast: torch.autocast, show: bool) -> None:
        data, pipeline, starts = examples.data, examples.pipeline, examples.chunks.starts
        self._file, self._shape = tempfile.TemporaryFile(buffering=0), tuple(eyes.mean.shape)  # noqa: SIM115
        with progress("Caching image features", show) as report, torch.no_grad(), autocast:
            for episode, frames in enumerate(np.split(starts, np.searchsorted(starts, data.episode_ends[:-1]))):
                report(episode / len(data.episode_ends), f"episode {episode + 1} of {len(data.episode_ends)}")
                views = []
                for camera in pipeline.cameras:
                    pictures, parts = (
                        (resize(picture, pipeline.image_size) for picture in data.cameras[camera](frames)),
                        [],
                    )
                    while block := list(islice(pictures, BATCH)):
                        parts.append(
                            eyes.encoder(torch.as_tensor(np.stack(block), device=eyes.mean.device)).half().cpu().numpy()
                        )
                    views.append(np.concatenate(parts))
                self._file.write(np.stack(views, 1).tobytes())

    def __getitem__(self, rows: Array) -> Array:
        features = np.empty((len(rows), *self._shape), np.float16)
        for row, into in zip(rows.tolist(), features, strict=True):
            self._file.seek(row * into.nbytes)
            self._file.readinto(into)
        return torch.from_numpy(features).float().numpy()


def cache_features(robots: list[Examples], eyes: Eyes, autocast: torch.autocast, show: bool) -> list[FeatureCache]:
    """A cache for each robot. `eyes` is centred on them all."""
    caches = [FeatureCache(examples, eyes, autocast, show) for examples in robots]
    samples = [
        cache[spread_indices(len(e.chunks), 1000 // len(robots) + 1)] for cache, e in zip(caches, robots, strict=True)
    ]
    eyes.calibrate(torch.as_tensor(np.concatenate(samples)))
    return caches
