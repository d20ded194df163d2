"""One robot's place in a network that several share."""

from typing import NamedTuple

import numpy as np

from kinelex.actions import PadDims
from kinelex.base.arrays import Array


class Slot(NamedTuple):
    robot: int
    robots: int
    features: int
    dims: int
    """The widths that every robot's features and actions are padded to."""

    def pad(self, actions: Array) -> Array:
        return PadDims(actions.shape[-1], self.dims).apply(actions)

    def widen(self, features: Array) -> Array:
        """Features (B, F), padded, and followed by which robot this is."""
        which = np.tile(np.arange(self.robots) == self.robot, (len(features), 1))
        return np.column_stack([PadDims(features.shape[1], self.features).apply(features), which])
