"""A dataset's cameras: which of them work, and their pictures as RGB."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.data.dataset import Camera
from kinelex.data.pictures import NotColourError, as_rgb, decode_image, value_range
from kinelex.data.rows import Rows

RANGE_SAMPLE = 24


@dataclass
class StoredCamera:
    """Takes frame numbers and yields their pictures, each (height, width, 3) uint8."""

    rows: Rows
    name: str
    frame_count: int
    swap_colours: bool

    def __call__(self, frames: Array) -> Iterator[Array]:
        for pixels in self.stored(frames):
            yield as_rgb(pixels, None if pixels.dtype == np.uint8 else self._range, self.name)

    def stored(self, frames: Array) -> Iterator[Array]:
        """Decoded, channel last and in RGB order, but with their own type and range."""
        for i, local in self.rows.locate(frames):
            table = self.rows.tables[i]
            with reading(table.file):
                for stored in table.frames(self.name, self.rows.observed(i, self.name, table.length(self.name), local)):
                    if isinstance(stored, bytes):
                        pixels, is_bgr = decode_image(stored), self.rows.roles[i].layout.swapped
                    else:
                        pixels, is_bgr = _channel_last(stored), "bgr" in self.name.lower()
                    yield pixels[..., ::-1] if is_bgr != self.swap_colours else pixels

    @cached_property
    def _range(self) -> tuple[float, float]:
        """What black and white are stored as. One range serves the whole camera, so a dark episode stays dark."""
        least, most, dtype = np.inf, -np.inf, np.dtype(np.float32)
        for frame in spread_indices(self.frame_count, RANGE_SAMPLE):
            (pixels,) = self.stored(np.array([frame]))
            least, most, dtype = min(least, float(pixels.min())), max(most, float(pixels.max())), pixels.dtype
            if dtype.kind == "f" and (least < -0.05 or most > 5):  # no other frame can change the answer
                break
        return value_range(least, most, dtype, self.name)


@dataclass
class Survey:
    """What trying each camera showed."""

    working: dict[str, Camera] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    """Cameras that cannot be read for every frame."""
    problems: dict[str, str] = field(default_factory=dict)
    """By column, why it is not a camera."""
    notes: list[str] = field(default_factory=list)


def survey(rows: Rows, frame_count: int, *, swap_colours: bool) -> Survey:
    """Decode one picture of each camera, and look for each video's file. Nothing found here stops the actions."""
    result = Survey()
    used = [i for i, count in enumerate(rows.counts) if count]
    runs = list(rows.locate(np.arange(frame_count)))
    for name in dict.fromkeys(name for i in used for name in rows.roles[i].cameras):
        camera = StoredCamera(rows, name, frame_count, swap_colours)
        if lacking := [rows.tables[i].file for i, _ in runs if name not in rows.roles[i].cameras]:
            result.absent.append(name)
            result.problems[name] = "some files lack it"
            result.notes.append(f"The camera {name} is missing from {listing(dict.fromkeys(lacking), 3)}.")
        elif rows.tables[runs[0][0]].columns[name].kind == "video":
            result.working[name] = camera
            if missing := [file for i, local in runs for file in rows.tables[i].missing_videos(name, local)]:
                result.absent.append(name)
                result.notes.append(
                    f"{len(set(missing))} videos of {name} are missing: {listing(dict.fromkeys(missing), 3)}."
                )
        else:
            _try(camera, result)
    return result


def _try(camera: StoredCamera, result: Survey) -> None:
    try:
        next(camera.stored(np.zeros(1, np.int64)))
    except NotColourError as error:
        result.problems[camera.name] = str(error)
    except KinelexError as error:
        result.absent.append(camera.name)
        result.problems[camera.name] = "it cannot be decoded"
        result.notes.append(f"The camera {camera.name} cannot be decoded. {error}")
    else:
        result.working[camera.name] = camera


def _channel_last(pixels: Array) -> Array:
    """(height, width, 3), from channels first or last, grey, or with transparency."""
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and pixels.shape[0] in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        raise NotColourError(f"its rows have shape {pixels.shape}, which is not a picture's")
    if pixels.shape[2] == 1 and pixels.dtype != np.uint8:
        raise NotColourError("depth")
    return pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3]
