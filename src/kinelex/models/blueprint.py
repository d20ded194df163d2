"""What decides a network's shape and sampling. A policy stores it all, so no later default can change it."""

from typing import Any

from msgspec import Struct


class Blueprint(Struct, frozen=True, kw_only=True):
    recipe: str
    horizon: int
    dims: int
    features: int
    """The numbers in `Inputs.vector`."""
    cameras: int
    width: int
    depth: int
    sampling_steps: int
    temperature: float
    """Scales a continuous head's noise, and divides a token head's logits."""
    mixed: bool = False
    """Robots of several widths share the network, and each vector ends in the mask of its robot's dimensions."""
    pretrained: dict[str, dict[str, Any]]
    """The configuration of each pretrained part: `vision`, `text` or `language`."""
