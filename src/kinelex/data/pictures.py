"""Camera frames from video files, image files and arrays."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading

IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF"]
CONTAINERS = {".mp4": "mp4", ".mov": "mp4", ".mkv": "matroska", ".webm": "matroska", ".avi": "avi"}
"""Named by suffix, never probed: a playlist under a video's name could make the decoder open other files."""
OVERSHOOT = 0.05
"""Resizing leaves float pictures up to this share outside their range."""


class NotColourError(KinelexError):
    """What looked like a camera holds something else, such as depth."""


def value_range(least: float, most: float, dtype: np.dtype[Any], camera: str) -> tuple[float, float]:
    """What black and white are in pictures with these extremes."""
    ranges = [(0, 1), (-1, 1), (0, 255)] if dtype.kind == "f" else [(0, 255), (0, 65535)]
    for black, white in ranges:
        slack = OVERSHOOT * (white - black) if dtype.kind == "f" else 0
        standardised = white == 255 and least < -OVERSHOOT and most < 5
        if black - slack <= least and most <= white + slack and not standardised:
            return black, white
    raise KinelexError(
        f"The pictures of {camera!r} run from {least:.3g} to {most:.3g}, which fits none of "
        f"{listing(f'{black}..{white}' for black, white in ranges)}. If they were standardised, undo that."
    )


def as_rgb(pixels: Array, limits: tuple[float, float] | None, camera: str) -> Array:
    """`pixels` as uint8, where `limits` are black and white. Without limits they are uint8 already."""
    if limits is None:
        return np.ascontiguousarray(pixels)
    scaled = (pixels.astype(np.float32) - limits[0]) * (255 / (limits[1] - limits[0]))
    if not -255 * OVERSHOOT <= scaled.min() <= scaled.max() <= 255 * (1 + OVERSHOOT):
        raise KinelexError(
            f"A picture of {camera!r} runs from {pixels.min():.3g} to {pixels.max():.3g}, but others showed a range of "
            f"{limits[0]}..{limits[1]}. Store all of a camera's pictures in one range."
        )
    return np.ascontiguousarray(np.rint(scaled).clip(0, 255), dtype=np.uint8)


def decode_image(content: bytes) -> Array:
    """An image file's pixels, (height, width, 3) uint8."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
    except UnidentifiedImageError as error:
        raise KinelexError(
            f"A picture that begins with {content[:12]!r} is none of {listing(IMAGE_FORMATS)}."
        ) from error
    if image.mode.startswith(("I", "F")):
        raise NotColourError("depth")
    return np.asarray(image.convert("RGB"))


def decode_video(path: Path, times: Array, fps: float) -> Iterator[Array]:
    """The frames at `times`, in seconds, each to within half a frame."""
    import av

    reach = 0.5 / fps
    with reading(path), av.open(path, format=CONTAINERS.get(path.suffix.lower(), "mp4")) as container:
        frames: Iterator[Any] = iter(())
        frame = None
        for time in times:
            if frame is None or not -reach <= time - frame.time < 5:
                frames, frame = _seek(container, time + reach)
            while frame is not None and frame.time < time - reach:
                frame = next(frames, None)
            if frame is None or frame.time > time + reach:
                raise KinelexError(f"{path} has no frame at {time:.3f} s. It is too short, or belongs to other rows.")
            if frame.format.name.startswith("gray") and frame.format.components[0].bits > 8:
                raise NotColourError(f"{path} holds depth, not colour. Leave this camera out with --inputs.")
            yield frame.to_ndarray(format="rgb24")


def _seek(container: Any, time: float) -> tuple[Iterator[Any], Any]:
    """A decoder and its first frame, which comes no later than `time` if any does.

    With open groups of pictures, the frames just before a key frame need the group before, so this backs off.
    """
    stream, back = container.streams.video[0], 0.0
    while True:
        container.seek(int(max(time - back, 0) / stream.time_base), stream=stream)
        frames = container.decode(stream)
        frame = next(frames, None)
        if back > time or (frame is not None and frame.time <= time):
            return frames, frame
        back = max(2 * back, 0.25)


def resize(picture: Array, size: tuple[int, int]) -> Array:
    """To (height, width, 3), without cropping."""
    from PIL import Image

    if picture.shape[:2] == size:
        return picture
    return np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BILINEAR, reducing_gap=2))
