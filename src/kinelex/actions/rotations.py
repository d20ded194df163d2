"""Rotation conventions, read and written through SciPy."""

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

    def read(self, actions: Array) -> "Rotation":
        """The rotations in `actions` (..., D), flattened."""
        from scipy.spatial.transform import Rotation

        values = actions[..., self.columns].reshape(-1, len(self.columns)).astype(np.float64)
        kind, _, order = self.convention.partition("_")
        if kind == "rotvec":
            return Rotation.from_rotvec(values * self.radians)
        if kind == "quat":
            return Rotation.from_quat(unit_vectors(values), scalar_first=order == "wxyz")
        if kind == "6d":
            first = unit_vectors(values[:, :3])
            third = unit_vectors(np.cross(first, values[:, 3:]))
            return Rotation.from_matrix(np.stack([first, np.cross(third, first), third], 1 if order == "rows" else 2))
        return Rotation.from_euler(order.upper() if kind == "intrinsic" else order, values * self.radians)

    def write(self, rotations: "Rotation", actions: Array) -> None:
        """Put `rotations` into this group's columns of `actions` (..., D)."""
        kind, _, order = self.convention.partition("_")
        if kind == "rotvec":
            values = rotations.as_rotvec() / self.radians
        elif kind == "quat":
            values = rotations.as_quat(scalar_first=order == "wxyz")
        elif kind == "6d":
            values = (rotations if order == "rows" else rotations.inv()).as_matrix()[:, :2]
        else:
            values = rotations.as_euler(order.upper() if kind == "intrinsic" else order) / self.radians  # type: ignore[call-overload]
        actions[..., self.columns] = values.reshape(*actions.shape[:-1], len(self.columns))


def unit_vectors(vectors: Array) -> Array:
    """`vectors` (..., K) scaled to length 1."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if not (norms > 0).all():
        raise KinelexError("A rotation's numbers have length zero, so they name no rotation. Check its columns.")
    return np.asarray(vectors / norms)
