"""What decides a network's shape and sampling. A policy stores it all, so no later default can change it."""

from typing import Any, Literal

from msgspec import Struct


class Sight(Struct, frozen=True, kw_only=True):
    """How the cameras are read."""

    encoder: Literal["small", "frozen", "tuned"]
    """A small one that is trained from scratch, or the pretrained one, frozen or fine-tuned."""
    sizes: list[tuple[int, int]]
    """Each camera's height and width, as the network sees it."""
    frames: int = 1
    """Pictures a camera: the present one, and those of the history."""


class Blueprint(Struct, frozen=True, kw_only=True):
    recipe: str
    """What this pairing was called. It is only shown."""
    backbone: str
    head: str
    """Names in `BACKBONES` and `HEADS`."""
    horizon: int
    dims: int
    features: int
    """The numbers in one observation, pictures aside."""
    sight: Sight | None = None
    width: int
    depth: int
    sampling_steps: int
    temperature: float
    """Scales a continuous head's noise, and divides a token head's logits."""
    pretrained: dict[str, dict[str, Any]] = {}
    """The configuration of each pretrained part: `vision`, `text` or `language`."""
