"""What the cameras showed at a few chosen frames."""

import io
from collections.abc import Iterator, Sequence

import numpy as np

from kinelex.base.arrays import Array
from kinelex.data import Dataset
from kinelex.data.pictures import resize

THUMBNAIL = 24, 24
PHOTOGRAPH = 240
"""The longest side, in pixels."""


class Views:
    """Decodes each of the `frames` once for each of the `cameras`, and keeps a thumbnail."""

    def __init__(self, data: Dataset, cameras: Sequence[str], frames: Sequence[Array]) -> None:
        self._data = data
        self._frames = np.unique(np.concatenate([np.zeros(0, np.int64), *frames]))
        self._thumbnails = {
            camera: np.array([resize(picture, THUMBNAIL).ravel() for picture in self._decode(camera, self._frames)])
            for camera in cameras
        }

    def thumbnails(self, camera: str, frames: Array) -> Array:
        """(N, values), from 0 to 1."""
        return np.asarray(self._thumbnails[camera][np.searchsorted(self._frames, frames)] / 255)

    def photographs(self, frames: Array) -> dict[str, list[bytes]]:
        """By camera, a JPEG file for each of `frames`."""
        return {
            camera: [_jpeg(picture) for frame in frames for picture in self._decode(camera, frame[None])]
            for camera in self._thumbnails
        }

    def _decode(self, camera: str, frames: Array) -> Iterator[Array]:
        """The pictures at rising `frames`, an episode at a time."""
        episodes = self._data.episode_of(frames)
        for episode in np.unique(episodes):
            yield from self._data.cameras[camera](frames[episodes == episode])


def _jpeg(picture: Array) -> bytes:
    from PIL import Image

    image = Image.fromarray(picture)
    image.thumbnail((PHOTOGRAPH, PHOTOGRAPH))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return file.getvalue()
