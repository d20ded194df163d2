"""A precision asked for in robot units, and whether a round trip keeps to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array, as_floats
from kinelex.base.errors import KinelexError, PrecisionError

BLOCKS = 20
STANDARD_ERRORS = 3.5
MOST_HEADROOM = 1.2


@dataclass(frozen=True, eq=False)
class Precision:
    """`tolerance` bounds every error and `rmse` their root mean square. `target` is (D,), in robot units."""

    kind: Literal["tolerance", "rmse"]
    target: Array
    space: ActionSpace
    pooled: bool
    """One RMS error over all dimensions of a unit, not one each."""

    @classmethod
    def parse(
        cls, tolerance: ArrayLike | None, rmse: ArrayLike | None, space: ActionSpace, frames: Array
    ) -> Precision | None:
        if tolerance is not None and rmse is not None:
            raise KinelexError(f"Got tolerance={tolerance!r} and rmse={rmse!r}. Give only one of them.")
        if (given := rmse if tolerance is None else tolerance) is None:
            return None
        kind: Literal["tolerance", "rmse"] = "rmse" if tolerance is None else "tolerance"
        values = as_floats(given, kind).astype(np.float64)
        if values.shape not in ((), (1,), (len(space),)) or not (np.isfinite(values) & (values > 0)).all():
            raise KinelexError(f"{kind} must be one finite number above zero, or {len(space)} of them, not {given!r}.")
        target = np.broadcast_to(values, len(space)).copy()
        if (coarse := (spacing := np.spacing(abs(frames).max(0))) > target).any():
            i = coarse.argmax()
            raise PrecisionError(
                f"A {kind} of {target[i]:g} is finer than {frames.dtype} can hold for {space.names[i]!r}: "
                f"the best it can do there is {spacing[i]:.3g}. Ask for at least that."
            )
        return cls(kind, target, space, kind == "rmse" and values.size == 1)

    @property
    def aim(self) -> float:
        """The share of the target that a measured fit may use: new episodes bring new largest errors."""
        return 0.8 if self.kind == "tolerance" else 1.0

    def achieved(self, errors: Array) -> Array:
        """(D,): what to expect on new episodes, from the errors (B, H, D) of chunks in recorded order.

        An RMS error gets headroom for its variation between stretches of the recording.
        """
        if self.kind == "tolerance":
            return np.asarray(abs(errors).max((0, 1)))
        blocks = np.array([np.mean(block**2, (0, 1)) for block in np.array_split(errors, min(BLOCKS, len(errors)))])
        for columns in self.space.unit_groups().values() if self.pooled else ():
            blocks[:, columns] = blocks[:, columns].mean(1, keepdims=True)
        mean = blocks.mean(0)
        return np.asarray(
            np.sqrt(np.minimum(mean + STANDARD_ERRORS * blocks.std(0) / len(blocks) ** 0.5, MOST_HEADROOM**2 * mean))
        )

    def excess(self, errors: Array) -> float:
        """The worst ratio of achieved to asked: at most 1 if the precision is met."""
        return float((self.achieved(errors) / self.target).max())

    def refuse(self, name: str, errors: Array, remedy: str) -> NoReturn:
        best = self.achieved(errors)
        i = (best / self.target).argmax()
        raise PrecisionError(
            f"{name} cannot reach a {self.kind} of {self.target[i]:g} on {self.space.names[i]!r}: "
            f"the best it can do is {best[i] * 1.005:.3g}. Ask for that, or {remedy}."
        )


def smallest(meets: Callable[[int], bool], low: int, high: int) -> int:
    """The least whole number in `low..high` that `meets`, by bisection, given that `high` does."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if meets(middle) else (middle + 1, high)
    return high
