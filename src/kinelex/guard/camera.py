"""Pictures as clients send them, and those that the training data rules out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NoReturn, Self

import numpy as np

from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import ObservationError
from kinelex.data import Dataset
from kinelex.data.pictures import resize

FRAMES_AN_EPISODE = 8
SAMPLE_EPISODES = (8, 40)
"""The fewest and the most."""
SAMPLE_FRAMES = 6000
"""Whole episodes are decoded to reach their frames, so long ones are sampled more thinly."""
THUMBNAIL = 8
BLACK = 3
"""A letterbox's bars are no brighter than this, of 255."""
ASPECT_TOLERANCE = 0.04
DULL = 0.2
"""A picture with under this share of the least brightness or contrast in training shows nothing."""
CLEARER = 2.5
"""A mistake is blamed if undoing it makes a strange picture this many times more familiar."""
COLOUR_LEVELS = 8
COLOURED = 48
"""Red and blue are told apart in pixels where they differ by this much, of 255."""
LEAST_FREEZE_SECONDS = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class CameraCheck:
    """What one camera showed in training. Measures are of pictures at the network's size."""

    shape: list[int]
    """Height and width as recorded."""
    bars: float
    """The largest share of a side that black bars took."""
    brightness: float
    contrast: float
    """The least mean and standard deviation."""
    thumbnails: Array
    """(N, values), as `_thumbnail` makes them."""
    strange: float
    """The furthest that a picture was from all those of other episodes."""
    colours: Array
    """By `_colours`' numbers: +1 where a colour was far commoner than with red and blue swapped, -1 if far rarer."""
    freeze_seconds: float
    """A picture that stays exactly the same for longer has frozen."""
    example: Array

    @classmethod
    def fit(cls, data: Dataset, camera: str, size: tuple[int, int]) -> Self:
        count = np.clip(SAMPLE_FRAMES // data.episode_lengths.mean(), *SAMPLE_EPISODES)
        pictures, owners, shapes, frozen = [], [], set(), 0.0
        for episode in spread_indices(len(data.episode_ends), int(count)).tolist():
            rows = data.rows(episode)
            own = list(data.cameras[camera](rows[spread_indices(len(rows), FRAMES_AN_EPISODE)]))
            repeats = max(len(list(run)) for _, run in groupby(picture.tobytes() for picture in own))
            if repeats > 1:  # the picture may have stood still from the sample before to the one after
                frozen = max(frozen, (repeats + 1) / len(own) * len(rows) / data.rate())
            shapes.add(own[0].shape[:2])
            pictures += [resize(picture, size) for picture in own]
            owners += [episode] * len(own)
        thumbnails = np.array([_thumbnail(picture) for picture in pictures])
        distances = np.array([_distances(thumbnails, thumbnail) for thumbnail in thumbnails])
        others = np.where(np.not_equal.outer(owners, owners), distances, np.inf).min(1)
        brightness, contrast = np.min([_levels(picture) for picture in pictures], axis=0).tolist()
        return cls(
            shape=list(max(shapes)),
            bars=max(map(_bars, pictures)),
            brightness=brightness,
            contrast=contrast,
            thumbnails=thumbnails,
            strange=float(min(others.max(), 2)),
            colours=_colour_votes(pictures),
            freeze_seconds=max(LEAST_FREEZE_SECONDS, 2 * frozen),
            example=pictures[0],
        )

    def frame(self, name: str, picture: Array, size: tuple[int, int]) -> Array:
        """`picture` (height, width, 3) without any letterbox, at the height and width of `size`."""
        (height, width), (own_height, own_width) = picture.shape[:2], self.shape
        scale = min(height / own_height, width / own_width)
        top, left = (height - round(scale * own_height)) // 2, (width - round(scale * own_width)) // 2
        if max(2 * top / height, 2 * left / width) > ASPECT_TOLERANCE:
            rows, columns = _black_edges(picture)
            if rows >= top - 1 and columns >= left - 1:
                picture = picture[top : top + round(scale * own_height), left : left + round(scale * own_width)]
            elif (height, width) != size:  # at that size, it has been resized for this policy
                self._refuse_aspect(name, f"is {width} x {height}")
        return resize(picture, size)

    def check(self, name: str, picture: Array, cameras: Mapping[str, CameraCheck]) -> None:
        """Raise if `picture`, from `frame`, cannot be this camera's. `cameras` are all those of the policy."""
        brightness, contrast = _levels(picture)
        if brightness < DULL * self.brightness or contrast < DULL * self.contrast:
            raise ObservationError(
                f"The image {name!r} is {'black' if brightness < DULL * self.brightness else 'blank'}: its brightness "
                f"is {brightness:.3g} and its contrast {contrast:.3g}, where training had at least "
                f"{self.brightness:.3g} and {self.contrast:.3g}. Check that the camera is on, uncovered and 0..255."
            )
        if (bars := _bars(picture)) > self.bars + 2 * ASPECT_TOLERANCE:
            self._refuse_aspect(name, f"has black bars over {bars:.0%} of it")
        if (mistake := self._mistake(picture, cameras)) is not None:
            raise ObservationError(
                f"The image {name!r} is unlike that camera's in training. The likely cause: {mistake}. "
                "Send pictures as they were recorded."
            )

    def _mistake(self, picture: Array, cameras: Mapping[str, CameraCheck]) -> str | None:
        """A known mistake that explains a strange picture. One that is merely new has none."""
        thumbnail = _thumbnail(picture)
        if (distance := _distances(self.thumbnails, thumbnail).min()) > self.strange:
            for name, other in cameras.items():
                if CLEARER * _distances(other.thumbnails, thumbnail).min() < distance:
                    return f"swapped cameras, since it looks like {name!r}"
        if self._looks_like_bgr(picture):
            return "BGR for RGB, since its colours fit once red and blue change places"
        return None

    def _looks_like_bgr(self, picture: Array) -> bool:
        """Whether most coloured pixels speak for it and hardly any against: one new object does not suffice."""
        votes = self.colours[_colours(picture)]
        swapped, usual = np.count_nonzero(votes < 0), np.count_nonzero(votes > 0)
        return int(swapped) > max(3, len(votes) / 2, 10 * int(usual))

    def _refuse_aspect(self, name: str, found: str) -> NoReturn:
        height, width = self.shape
        raise ObservationError(
            f"The image {name!r} {found}, but training had {width} x {height}. The likely cause: another aspect "
            "ratio, from a crop, a stretch or another camera mode. Send the whole view, at any size or letterboxed."
        )


def _levels(picture: Array) -> tuple[float, float]:
    """The mean, and the largest standard deviation of a channel."""
    pixels = np.ascontiguousarray(picture[::2, ::2].reshape(-1, 3).T, np.float32)
    return float(pixels.mean()), float(pixels.std(1).max())


def _black_edges(picture: Array) -> tuple[int, int]:
    """How many rows are black at both the top and the bottom, and how many columns at both sides."""
    if picture[0, 0].max() > BLACK:
        return 0, 0
    lit = picture.reshape(len(picture), -1) > BLACK
    rows: Array = np.asarray(lit.any(1))
    columns: Array = np.asarray(lit.any(0).reshape(-1, 3).any(1))
    if not rows.any():
        return len(rows) // 2, len(columns) // 2
    return int(min(rows.argmax(), rows[::-1].argmax())), int(min(columns.argmax(), columns[::-1].argmax()))


def _bars(picture: Array) -> float:
    rows, columns = _black_edges(picture)
    return float(2 * max(rows / picture.shape[0], columns / picture.shape[1]))


def _thumbnail(picture: Array) -> Array:
    """The layout of light and dark, with mean 0 and length 1, so that lighting matters little."""
    from PIL import Image

    grey = Image.fromarray(picture).convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX)
    values = np.asarray(grey, np.float32).ravel()
    values -= values.mean()
    return np.asarray(values / max(float(np.linalg.norm(values)), 1.0))


def _distances(thumbnails: Array, thumbnail: Array) -> Array:
    return np.asarray(np.sqrt(np.maximum(2 - 2 * thumbnails @ thumbnail, 0)))


def _colour_votes(pictures: list[Array]) -> Array:
    counts = np.bincount(np.concatenate([_colours(picture) for picture in pictures]), minlength=COLOUR_LEVELS**3)
    swapped = counts.reshape(3 * [COLOUR_LEVELS]).T.ravel()
    return np.asarray((counts > 4 * swapped).astype(np.int8) - (swapped > 4 * counts))


def _colours(picture: Array) -> Array:
    """A number for the colour of each sampled pixel in which red and blue differ."""
    red, green, blue = np.ascontiguousarray(picture[::2, ::2].reshape(-1, 3).T, np.int16)
    bin_width = 256 // COLOUR_LEVELS
    numbers = (red // bin_width * COLOUR_LEVELS + green // bin_width) * COLOUR_LEVELS + blue // bin_width
    return np.asarray(numbers[abs(red - blue) >= COLOURED])
