"""Rotation conventions, read and written through SciPy."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError

if TYPE_CHECKING:
    from scipy.spatial.transform import Rotation

_WIDTHS = {"rotvec": 3, "quat_xyzw": 4, "quat_wxyz": 4, "6d_columns": 6, "6d_rows": 6}
_EULER = re.compile(r"(intrinsic|extrinsic)_([xyz])(?!\2)([xyz])(?!\3)[xyz]")


def width(convention: str) -> int:
    """How many numbers a convention takes."""
    if _EULER.fullmatch(convention):
        return 3
    if convention not in _WIDTHS:
        raise KinelexError(
            f"Unknown rotation convention {convention!r}. Use {', '.join(_WIDTHS)}, or Euler angles with their kind "
            "and order, such as extrinsic_xyz or intrinsic_zyx."
        )
    return _WIDTHS[convention]


@dataclass(frozen=True)
class RotationGroup:
    """The columns that spell one rotation. `radians` is the size of their unit, where they are angles."""

    columns: list[int]
    convention: str
    radians: float = 1.0

    @property
    def is_euler(self) -> bool:
        return self.convention.startswith(("intrinsic", "extrinsic"))

    @property
    def turn(self) -> float:
        """A whole turn in the columns' unit."""
        return math.tau / self.radians

    def twin(self, values: Array) -> Array:
        """The other spelling of a quaternion, a rotation vector or Euler angles, (..., width)."""
        half = self.turn / 2
        if self.is_euler:
            repeats_axis = self.convention[-3] == self.convention[-1]
            return np.asarray(values * (1, -1, 1) + (half, 0 if repeats_axis else half, half))
        if self.convention == "rotvec":
            angles = np.linalg.norm(values, axis=-1, keepdims=True)
            return np.asarray(values - self.turn * values / np.where(angles > 0, angles, 1))
        return -values

    def project(self, values: Array) -> Array:
        """`values` (..., width) as a valid rotation: a quaternion of length 1, or two orthonormal axes."""
        if len(self.columns) == 6:
            first = unit_vectors(values[..., :3])
            along = (values[..., 3:] * first).sum(-1, keepdims=True)
            return np.concatenate([first, unit_vectors(values[..., 3:] - along * first)], -1)
        return unit_vectors(values) if len(self.columns) == 4 else values

    def read(self, actions: Array) -> Rotation:
        """The rotations in `actions` (..., D), flattened."""
        from scipy.spatial.transform import Rotation

        values = actions[..., self.columns].reshape(-1, len(self.columns)).astype(np.float64)
        kind, _, order = self.convention.partition("_")
        if kind == "rotvec":
            return Rotation.from_rotvec(values * self.radians)
        if kind == "quat":
            return Rotation.from_quat(unit_vectors(values), scalar_first=order == "wxyz")
        if kind == "6d":
            first, second = np.split(self.project(values), 2, axis=1)
            axes = [first, second, np.cross(first, second)]
            return Rotation.from_matrix(np.stack(axes, 1 if order == "rows" else 2))
        return Rotation.from_euler(order.upper() if kind == "intrinsic" else order, values * self.radians)

    def write(self, rotations: Rotation, actions: Array) -> None:
        """Put `rotations` into this group's columns of `actions` (..., D)."""
        kind, _, order = self.convention.partition("_")
        if kind == "rotvec":
            values = rotations.as_rotvec() / self.radians
        elif kind == "quat":
            values = rotations.as_quat(scalar_first=order == "wxyz")
        elif kind == "6d":
            values = (rotations if order == "rows" else rotations.inv()).as_matrix()[..., :2, :]
        else:
            values = rotations.as_euler(order.upper() if kind == "intrinsic" else order) / self.radians  # type: ignore[call-overload]
        actions[..., self.columns] = values.reshape(*actions.shape[:-1], len(self.columns))


def unit_vectors(vectors: Array) -> Array:
    """`vectors` (..., K) scaled to length 1."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if not (norms > 0).all():
        raise KinelexError("A rotation's numbers have length zero, so they name no rotation. Check its columns.")
    return np.asarray(vectors / norms)
