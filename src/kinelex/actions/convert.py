"""The same actions in another spelling: other units, another rotation convention, more columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from kinelex.actions import rotations, units
from kinelex.actions.space import SIZED_FIELDS, ActionSpace, Dimension
from kinelex.base.arrays import Array, as_floats
from kinelex.base.errors import KinelexError, lookup, require_count


def checked(actions: ArrayLike, dims: int) -> Array:
    """A float64 copy of `actions`, which must be (..., dims)."""
    array = as_floats(actions, "Actions")
    if array.shape[-1:] != (dims,):
        raise KinelexError(f"Expected actions of shape (..., {dims}), not {array.shape}.")
    return array.astype(np.float64)


class ConvertUnits:
    """Change units, such as `{"deg": "rad", "mm": "m"}`. `.space` describes the result."""

    def __init__(self, space: ActionSpace, changes: Mapping[str, str]) -> None:
        targets = {units.symbol(old): new for old, new in changes.items()}
        for old in targets:
            lookup("unit in this action space", old, {unit: None for unit in space.unit_groups() if unit})
        self.factors = np.ones(len(space))
        dimensions = list(space.dimensions)
        for i, d in enumerate(dimensions):
            if d.unit in targets:
                self.factors[i] = units.factor(d.unit, targets[d.unit])
                sized = [f for f in SIZED_FIELDS if getattr(d, f) is not None]
                scaled = {field: getattr(d, field) * float(self.factors[i]) for field in sized}
                dimensions[i] = replace(d, unit=units.symbol(targets[d.unit]), **scaled)
        self.space = replace(space, dimensions=tuple(dimensions))

    def apply(self, actions: ArrayLike) -> Array:
        """Actions (..., D) in the new units."""
        return checked(actions, len(self.factors)) * self.factors

    def invert(self, actions: ArrayLike) -> Array:
        """Actions (..., D) in the old units."""
        return checked(actions, len(self.factors)) / self.factors


class ConvertRotation:
    """Spell the rotation `name` in another convention, in radians. `.space` describes the result."""

    def __init__(self, space: ActionSpace, name: str, convention: str) -> None:
        columns = lookup("rotation", name, space.rotations()).columns
        width, mode = rotations.width(convention), space.dimensions[columns[0]].mode
        if mode == "velocity":
            raise KinelexError(f"Rotation {name!r} is a velocity, which has no other spelling. Leave it as it is.")
        unit = "rad" if width == 3 else None
        spelt = [Dimension(f"{name}_{i}", unit, mode, rotation=name, convention=convention) for i in range(width)]
        rest = [d for d in space.dimensions if d.rotation != name]
        self.name, self.source = name, space
        self.space = ActionSpace(rest[: columns[0]] + spelt + rest[columns[0] :])

    def apply(self, actions: ArrayLike) -> Array:
        """Actions (..., D) to the new convention, which may take more or fewer columns."""
        return self._convert(actions, self.source, self.space)

    def invert(self, actions: ArrayLike) -> Array:
        """Back to the old convention: the same rotations, in their standard spelling."""
        return self._convert(actions, self.space, self.source)

    def _convert(self, actions: ArrayLike, source: ActionSpace, target: ActionSpace) -> Array:
        values = checked(actions, len(source))
        old, new = source.rotations()[self.name], target.rotations()[self.name]
        result = np.empty((*values.shape[:-1], len(target)))
        result[..., np.delete(np.arange(len(target)), new.columns)] = np.delete(values, old.columns, axis=-1)
        new.write(old.read(values), result)
        return result


@dataclass(frozen=True)
class PadDims:
    """Append zero columns to `dims` real ones, up to `width`."""

    dims: int
    width: int

    def __post_init__(self) -> None:
        require_count(self.width, "The padded width", least=self.dims)

    @property
    def mask(self) -> Array:
        """(width,), true for the real dimensions."""
        return np.arange(self.width) < self.dims

    def apply(self, actions: ArrayLike) -> Array:
        """(..., dims) to (..., width)."""
        values = checked(actions, self.dims)
        return np.concatenate([values, np.zeros((*values.shape[:-1], self.width - self.dims))], axis=-1)

    def invert(self, actions: ArrayLike) -> Array:
        """(..., width) to (..., dims)."""
        return checked(actions, self.width)[..., : self.dims]
