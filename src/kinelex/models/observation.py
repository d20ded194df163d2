"""What a network is shown. The same record holds NumPy arrays outside the network and tensors inside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kinelex.base.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Observation[A]:
    """A batch. Along the time axis the present comes first, and then ever earlier moments."""

    state: A
    """(B, T, S), as the transforms leave it; zero where `history_mask` is."""
    history_mask: A
    """(B, T - 1), 1 where an earlier moment is known."""
    task: A
    """(B, K): which of the known prompts this is, and in a mixture which robot, as 0s and 1s."""
    committed: A
    """(B, C, D): the steps that will run whatever the new chunk says; zero where `committed_mask` is."""
    committed_mask: A
    """(B, C)."""
    dim_mask: A
    """(B, D), 0 on the dimensions that a row's robot lacks; (B, 0) if the network drives one robot."""
    images: Sequence[A] = ()
    """For each camera, (B, T, height, width, 3) uint8. Pictures may reach less far back than the state."""
    image_features: Sequence[A] = ()
    """In training, in place of `images`: a frozen encoder's cached output."""
    prompts: list[str] = field(default_factory=list)

    def numbers(self) -> dict[str, A]:
        """Everything but pictures and text, by name."""
        names = ("state", "history_mask", "task", "committed", "committed_mask", "dim_mask")
        return {name: getattr(self, name) for name in names}

    def map[B](self, convert: Callable[[A], B]) -> Observation[B]:
        """The same, with `convert` applied to every array."""
        numbers: dict[str, Any] = {name: convert(values) for name, values in self.numbers().items()}
        images = [convert(pictures) for pictures in self.images]
        features = [convert(cached) for cached in self.image_features]
        return Observation(**numbers, images=images, image_features=features, prompts=self.prompts)


def concatenate(parts: Sequence[Observation[Array]]) -> Observation[Array]:
    """Several batches as one."""
    if len(parts) == 1:
        return parts[0]
    numbers = {name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0].numbers()}
    return Observation(
        **numbers,
        images=[np.concatenate(camera) for camera in zip(*(part.images for part in parts), strict=True)],
        image_features=[np.concatenate(camera) for camera in zip(*(p.image_features for p in parts), strict=True)],
        prompts=[prompt for part in parts for prompt in part.prompts],
    )
