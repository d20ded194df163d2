"""Chunks of consecutive actions, as windows onto the frames: nothing is copied until it is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from kinelex.actions.noise import parked_actions
from kinelex.actions.space import ActionSpace
from kinelex.base.arrays import Array, as_floats, spread_indices
from kinelex.base.errors import KinelexError

IDLE_SHARE = 1e-3
"""A dimension is still while it moves by no more than this share of its range."""


@dataclass(frozen=True, eq=False, repr=False)
class Chunks(NDArrayOperatorsMixin):
    """Acts as an array (B, H, D) in robot units. Selecting rows gives `Chunks` again, so `.space` is kept."""

    actions: Array
    """All frames, (N, D)."""
    starts: Array
    """The first frame of each chunk, (B,)."""
    stops: Array
    """The end of each chunk's episode, (B,). Steps from there on are padding."""
    horizon: int
    space: ActionSpace

    @classmethod
    def of(cls, chunks: Chunks | ArrayLike, space: ActionSpace | None = None) -> Chunks:
        """Attach `space` to an array (B, H, D)."""
        if not isinstance(chunks, Chunks):
            array = as_floats(chunks, "Chunks")
            if array.ndim != 3 or 0 in array.shape[1:]:
                raise KinelexError(f"Chunks must have shape (chunks, horizon, dims), not {array.shape}.")
            count, horizon, dims = array.shape
            starts = np.arange(count) * horizon
            chunks = cls(array.reshape(-1, dims), starts, starts + horizon, horizon, ActionSpace.named(dims))
        if space is not None and len(space) != chunks.shape[2]:
            raise KinelexError(f"The action space has {len(space)} dimensions, but the chunks have {chunks.shape[2]}.")
        return chunks if space is None else replace(chunks, space=space)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.starts), self.horizon, self.actions.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.actions.dtype

    @property
    def mask(self) -> Array:
        """(B, H), false on padding."""
        return np.asarray(np.arange(self.horizon) < (self.stops - self.starts)[:, None])

    def frames(self) -> Array:
        """Each frame that the chunks cover, once, (M, D)."""
        size = len(self.actions) + 1
        ends = np.minimum(self.starts + self.horizon, self.stops)
        covered = np.cumsum(np.bincount(self.starts, minlength=size) - np.bincount(ends, minlength=size))[:-1] > 0
        return self.actions if covered.all() else self.actions[covered]

    def take(self, rows: slice | Array) -> Self:
        """The chunks at `rows`."""
        return replace(self, starts=self.starts[rows], stops=self.stops[rows])

    def sample(self, most: int) -> Self:
        """At most `most` chunks, evenly spread."""
        return self.take(spread_indices(len(self), most))

    def idle(self) -> Array:
        """(B,), true where no dimension moves within the chunk. A gripper that moves alone is not idle."""
        noise = parked_actions(self.actions, np.unique(np.append(self.stops, len(self.actions))))
        threshold = np.where(noise, np.inf, IDLE_SHARE * np.ptp(self.actions, axis=0))
        rates = self.space.rates()
        step = max(1, 1_000_000 // (self.horizon * self.shape[2]))
        flags = [np.zeros(0, dtype=bool)]
        for first in range(0, len(self), step):
            block = np.asarray(self.take(slice(first, first + step)))
            motion = self.space.difference(block, block[:, :1])
            motion[..., rates] = block[..., rates]
            flags.append(np.asarray((abs(motion) <= threshold).all((1, 2))))
        return np.concatenate(flags)

    def moving(self) -> Self:
        """Without the idle chunks."""
        return self.take(~self.idle())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        rows = np.minimum(self.starts[:, None] + np.arange(self.horizon), self.stops[:, None] - 1)
        array: Array = self.actions.take(rows, axis=0)
        if (self.starts + self.horizon > self.stops).any():
            array[~self.mask] = self.space.at_rest(array[~self.mask], hold_grippers=True)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, Chunks) for out in options.get("out", ())):
            raise KinelexError("Chunks are read-only. Change a copy: np.array(chunks).")
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Chunks) else x for x in inputs), **options)

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return np.asarray(self.take(np.array([index])))[0]
        if isinstance(index, slice) or (isinstance(index, list | np.ndarray) and np.ndim(index) == 1):
            return self.take(index)  # type: ignore[arg-type]
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"Chunks(shape={self.shape})"
