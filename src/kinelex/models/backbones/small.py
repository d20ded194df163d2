"""The small backbone: an MLP on the state, and on a few numbers from each camera."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kinelex.models.backbones.base import Backbone, flat_numbers
from kinelex.models.blueprint import Blueprint, Sight
from kinelex.models.layers import Context, FeatureMap, mlp
from kinelex.models.observation import Observation
from kinelex.models.vision import GRID, grid_cells

KEYPOINTS = 32
CELL_FEATURES = 16


class Keypoints(nn.Module):
    """A spatial softmax: where in each picture a few learnt things are. It passes on positions, not appearance."""

    def __init__(self, sight: Sight, channels: int) -> None:
        super().__init__()
        self.size = len(sight.sizes) * sight.frames * 2 * KEYPOINTS
        self.detectors = nn.ModuleList(nn.Conv2d(channels, KEYPOINTS, 1, bias=False) for _ in sight.sizes)
        self.norm = nn.BatchNorm1d(self.size, eps=1e-3, affine=False)  # an object may keep to a few pixels

    def forward(self, maps: Sequence[FeatureMap]) -> Tensor:
        points = []
        for detector, seen in zip(self.detectors, maps, strict=True):
            scores = detector(seen.values.flatten(0, 1)).flatten(2).float()
            attention = torch.unflatten(scores.softmax(2), 0, (-1, seen.values.shape[1]))
            with torch.autocast(scores.device.type, enabled=False):
                points.append((attention @ seen.positions()).flatten(1))
        normalized: Tensor = self.norm(torch.cat(points, 1))
        return normalized


class Cells(nn.Linear):
    """A few numbers for each cell of a frozen encoder's grid, which is too coarse for keypoints."""

    def __init__(self, sight: Sight, channels: int) -> None:
        super().__init__(channels, CELL_FEATURES)
        self.size = len(sight.sizes) * sight.frames * GRID**2 * CELL_FEATURES

    def forward(self, maps: Sequence[FeatureMap]) -> Tensor:  # type: ignore[override]
        return super().forward(grid_cells(maps)).flatten(1)


class SmallBackbone(Backbone):
    def __init__(self, b: Blueprint, channels: int) -> None:
        super().__init__()
        self.summary: Cells | Keypoints | None = None
        if b.sight is not None:
            self.summary = (Cells if b.sight.encoder == "frozen" else Keypoints)(b.sight, channels)
        size = b.features + (0 if self.summary is None else self.summary.size)
        self.direct = nn.Linear(size, b.width, bias=False)
        self.deep = mlp(size, b.width, b.width)

    def forward(self, observation: Observation[Tensor], maps: Sequence[FeatureMap]) -> Context:
        numbers = flat_numbers(observation)
        if self.summary is not None:
            numbers = torch.cat([numbers, self.summary(maps)], 1)
        return Context(self.direct(numbers) + self.deep(numbers))
