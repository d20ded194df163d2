"""The backbone interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kinelex.models.layers import Context, FeatureMap
from kinelex.models.observation import Observation


class Backbone(nn.Module, ABC):
    """An observation in, a context out. It is built from the blueprint and the channels of the cameras' maps."""

    exports = True
    """False if it reads text, which an ONNX graph cannot."""

    @abstractmethod
    def forward(self, observation: Observation[Tensor], maps: Sequence[FeatureMap]) -> Context:
        """`maps` holds one for each camera."""

    def adapt(self) -> None:
        """Add any weights that exist only in training."""

    def merge(self) -> None:
        """Fold those weights into the others."""


def flat_numbers(observation: Observation[Tensor]) -> Tensor:
    """(B, features): everything but pictures and text."""
    return torch.cat([values.flatten(1) for values in observation.numbers().values()], 1)
