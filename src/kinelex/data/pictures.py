"""Camera frames from video files, compressed images and arrays, all as (height, width, 3) uint8."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, reading


def as_picture(pixels: Array) -> Array:
    """Pixels as uint8. Floats that never pass 1 are taken as 0..1, others as 0..255."""
    if pixels.dtype == np.uint8:
        return pixels
    scale = 255 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 1
    return np.asarray(np.rint(pixels * scale).clip(0, 255), dtype=np.uint8)


def decode_image(content: bytes) -> Array:
    """A JPEG or PNG."""
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(content), formats=["JPEG", "PNG"]).convert("RGB"))


def decode_video(path: Path, times: Array, fps: float) -> Iterator[Array]:
    """The frames at rising `times`, in seconds, each to within half a frame."""
    import av

    reach = 0.5 / fps
    with reading(path), av.open(path, format="mp4") as container:
        stream = container.streams.video[0]
        container.seek(int(max(times[0] - reach, 0) / float(stream.time_base or 1)), stream=stream)
        frames = container.decode(stream)
        frame = next(frames, None)
        for time in times:
            while frame is not None and frame.time < time - reach:
                frame = next(frames, None)
            if frame is None or frame.time > time + reach:
                raise KinelexError(f"{path} has no frame at {time:.3f} s. It is cut off, or belongs to other rows.")
            yield frame.to_ndarray(format="rgb24")


def resize(picture: Array, size: int) -> Array:
    """To (size, size, 3), without cropping."""
    from PIL import Image

    return np.asarray(Image.fromarray(picture).resize((size, size), Image.Resampling.BILINEAR, reducing_gap=2))
