"""From each camera's pictures to a map of features."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from kinelex.models.backbones.pretrained import ImageEncoder
from kinelex.models.blueprint import Blueprint, Sight
from kinelex.models.layers import FeatureMap
from kinelex.models.observation import Observation

SHIFT = 4
"""Training pictures move by up to this many pixels each way."""
COLOUR_JITTER = 0.1
"""The standard deviation of each training picture's brightness, as a share; each channel varies by half as much."""
GRID = 4
"""A frozen encoder's map is pooled to this many cells a side."""
FEATURE_NOISE = 1.0
"""Cached features cannot be augmented, so they get this many deviations of noise, which stops their being memorised."""


class Vision(nn.Module, ABC):
    channels: int
    """The features in each cell of a map."""

    @abstractmethod
    def forward(self, observation: Observation[Tensor]) -> list[FeatureMap]:
        """One map for each camera."""

    def pretrained_weights(self) -> Iterable[Tensor]:
        """Those that train, and should not stray far from where they start."""
        return ()


class TrainedVision(Vision):
    """Encoders that learn, from augmented pictures."""

    def forward(self, observation: Observation[Tensor]) -> list[FeatureMap]:
        maps = []
        for camera, pictures in enumerate(observation.images):
            pixels, offset = augment(pictures) if self.training else (pictures.float(), _no_offset(pictures))
            features = self.encode(camera, pixels.flatten(0, 1).permute(0, 3, 1, 2))
            maps.append(FeatureMap(torch.unflatten(features, 0, (-1, pictures.shape[1])), offset))
        return maps

    @abstractmethod
    def encode(self, camera: int, pixels: Tensor) -> Tensor:
        """Pixels (N, 3, height, width) in 0..255 to a map (N, channels, rows, columns)."""


class SmallVision(TrainedVision):
    """For each camera three convolutions, cheap enough to train on one core. A cell covers 8 pixels a side."""

    channels = 64

    def __init__(self, sight: Sight) -> None:
        super().__init__()
        self.stems = nn.ModuleList(
            nn.Sequential(_convolution(3, 32, 4, stride=4), _convolution(32, self.channels, 3, stride=2))
            for _ in sight.sizes
        )
        self.blocks = nn.ModuleList(_convolution(self.channels, self.channels, 3, stride=1) for _ in sight.sizes)

    def encode(self, camera: int, pixels: Tensor) -> Tensor:
        hidden: Tensor = self.stems[camera](pixels.sub_(128).mul_(1 / 64))
        return hidden + torch.as_tensor(self.blocks[camera](hidden))


class TunedVision(TrainedVision):
    """One pretrained encoder for all cameras, whose weights train."""

    def __init__(self, b: Blueprint) -> None:
        super().__init__()
        self.encoder = ImageEncoder(b.pretrained["vision"]).requires_grad_()
        self.channels = b.pretrained["vision"]["channels"]

    def encode(self, camera: int, pixels: Tensor) -> Tensor:
        return _normalized(self.encoder(pixels))

    def pretrained_weights(self) -> Iterable[Tensor]:
        return self.parameters()


class FrozenVision(Vision):
    """One pretrained encoder for all cameras. Its features are computed once, and centred on the data's."""

    mean: Tensor
    spread: Tensor

    def __init__(self, b: Blueprint, sight: Sight) -> None:
        super().__init__()
        self.encoder = ImageEncoder(b.pretrained["vision"])
        self.channels = b.pretrained["vision"]["channels"]
        self.register_buffer("mean", torch.zeros(len(sight.sizes), self.channels, GRID, GRID))
        self.register_buffer("spread", torch.ones(len(sight.sizes)))

    def forward(self, observation: Observation[Tensor]) -> list[FeatureMap]:
        cached = observation.image_features or [self.encode(pictures) for pictures in observation.images]
        maps = [(features.float() - self.mean[i]) / self.spread[i] for i, features in enumerate(cached)]
        if self.training:
            maps = [features + FEATURE_NOISE * torch.randn_like(features) for features in maps]
        return [FeatureMap(features, _no_offset(features)) for features in maps]

    def encode(self, pictures: Tensor) -> Tensor:
        """Pictures (B, T, height, width, 3) to the features that are cached, (B, T, channels, GRID, GRID)."""
        hidden = self.encoder(pictures.flatten(0, 1).permute(0, 3, 1, 2))
        pooled = _normalized(nn.functional.adaptive_avg_pool2d(hidden, GRID))
        return torch.unflatten(pooled, 0, (-1, pictures.shape[1]))

    def calibrate(self, samples: Sequence[Tensor]) -> None:
        """Centre on a sample of what `encode` gives for each camera."""
        for i, sample in enumerate(samples):
            features = sample.flatten(0, 1).float()
            self.mean[i] = features.mean(0)
            self.spread[i] = (features - features.mean(0)).square().mean().sqrt().clamp(min=0.05)


def build_vision(b: Blueprint) -> Vision | None:
    if b.sight is None:
        return None
    if b.sight.encoder == "small":
        return SmallVision(b.sight)
    return TunedVision(b) if b.sight.encoder == "tuned" else FrozenVision(b, b.sight)


def grid_cells(maps: Sequence[FeatureMap]) -> Tensor:
    """Every camera's maps pooled to a grid, as (B, cameras * T, GRID * GRID, channels)."""
    pooled = [nn.functional.adaptive_avg_pool2d(seen.values.flatten(1, 2), GRID) for seen in maps]
    return torch.unflatten(torch.cat(pooled, 1), 1, (-1, maps[0].values.shape[2])).flatten(3).transpose(2, 3)


def augment(pictures: Tensor) -> tuple[Tensor, Tensor]:
    """Pictures (B, T, height, width, 3) uint8 as floats, shifted and recoloured alike at all times; and the offsets."""
    count, _, height, width, _ = pictures.shape
    padded = _repeat_edges(_repeat_edges(pictures, 3), 2)
    corners = torch.randint(2 * SHIFT + 1, (count, 2))
    windows = [padded[i, :, top : top + height, left : left + width] for i, (top, left) in enumerate(corners.tolist())]
    offset = 2 * (corners - SHIFT) / torch.tensor([height, width])
    gains = 1 + COLOUR_JITTER * (torch.randn(count, 1) + torch.randn(count, 3) / 2)
    kind = pictures.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    rows = torch.stack(windows).to(dtype).flatten(3)  # a whole row at a time is far quicker than three numbers
    rows *= gains.repeat(1, width).to(rows)[:, None, None]
    return torch.unflatten(rows, 3, (width, 3)), offset.to(pictures.device)


def _no_offset(batch: Tensor) -> Tensor:
    return torch.zeros(batch.shape[0], 2, device=batch.device)


def _repeat_edges(pictures: Tensor, axis: int) -> Tensor:
    first = pictures.narrow(axis, 0, 1)
    last = pictures.narrow(axis, -1, 1)
    return torch.cat([*[first] * SHIFT, pictures, *[last] * SHIFT], axis)


def _convolution(inputs: int, outputs: int, kernel: int, *, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _normalized(features: Tensor) -> Tensor:
    """A map (N, channels, rows, columns) with mean 0 and deviation 1 in each cell."""
    return nn.functional.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)
