"""ACT's input tokens: one for the state, and one for each cell of each camera's map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kinelex.models.backbones.base import Backbone, flat_numbers
from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context, FeatureMap
from kinelex.models.observation import Observation

MOST_CELLS = 48
"""A larger map is taken 2 x 2 cells to a token, since attention costs the square of their number."""
OCTAVES = 5


class TokenBackbone(Backbone):
    """Embeds and does not mix: ACT's encoder also reads a latent of the chunk, so it belongs to the head."""

    def __init__(self, b: Blueprint, channels: int) -> None:
        super().__init__()
        self.state = nn.Linear(b.features, b.width)
        if b.sight is not None:
            self.cells = nn.Linear(4 * channels, b.width)
            self.places = nn.Linear(4 * OCTAVES, b.width, bias=False)
            self.views = nn.Parameter(0.3 * torch.randn(len(b.sight.sizes), b.sight.frames, 1, b.width))

    def forward(self, observation: Observation[Tensor], maps: Sequence[FeatureMap]) -> Context:
        state = self.state(flat_numbers(observation)).float()
        pictures = [self._embed(seen, self.views[camera]) for camera, seen in enumerate(maps)]
        return Context(state, tokens=torch.cat([state[:, None], *pictures], 1))

    def _embed(self, seen: FeatureMap, view: Tensor) -> Tensor:
        """Tokens (B, T * cells, width)."""
        features, (rows, columns) = seen.values, seen.values.shape[3:]
        if rows * columns > MOST_CELLS:
            features = nn.functional.pixel_unshuffle(nn.functional.pad(features, (0, columns % 2, 0, rows % 2)), 2)
        else:
            features = features.repeat(1, 1, 4, 1, 1)
        frequencies = torch.pi / 2 * 2 ** torch.arange(OCTAVES, device=features.device)
        angles = (FeatureMap(features, seen.offset).positions()[..., None] * frequencies).flatten(3)
        places = self.places(torch.cat([angles.sin(), angles.cos()], 3))
        tokens: Tensor = self.cells(features.flatten(3).mT) + places + view
        return tokens.flatten(1, 2).float()
