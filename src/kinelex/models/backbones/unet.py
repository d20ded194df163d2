"""Diffusion Policy's denoiser: a U-Net of convolutions along time, modulated by the observation and the noise level."""

from itertools import pairwise
from math import gcd

import torch
from torch import Tensor, nn

from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context, mlp, time_features

KERNEL, GROUPS, LEVELS = 5, 8, 3


def _convolution(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv1d(inputs, outputs, KERNEL, padding=KERNEL // 2)
    return nn.Sequential(convolution, nn.GroupNorm(gcd(GROUPS, outputs), outputs), nn.Mish())


class _Block(nn.Module):
    """Two convolutions, with a scale and a bias from the condition between them (FiLM)."""

    def __init__(self, inputs: int, outputs: int, condition: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs)
        self.second = _convolution(outputs, outputs)
        self.film = nn.Sequential(nn.Mish(), nn.Linear(condition, 2 * outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        scale, bias = self.film(condition)[..., None].chunk(2, 1)
        result: Tensor = self.second(self.first(hidden) * (1 + scale) + bias) + self.skip(hidden)
        return result


class _Stage(nn.ModuleList):
    def __init__(self, inputs: int, outputs: int, condition: int) -> None:
        super().__init__([_Block(inputs, outputs, condition), _Block(outputs, outputs, condition)])

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        for block in self:
            hidden = block(hidden, condition)
        return hidden


class TemporalUNet(nn.Module):
    """Three levels of a quarter, a half and all of the blueprint's width. The paper's is `width=1024`."""

    def __init__(self, b: Blueprint) -> None:
        super().__init__()
        widths = [max(b.width >> level, 2 * GROUPS) for level in reversed(range(LEVELS))]
        rising = list(pairwise(widths))[::-1]
        self.time = mlp(8, b.width, b.width)
        self.down = nn.ModuleList(_Stage(*pair, b.width) for pair in pairwise([b.dims, *widths]))
        self.halve = nn.ModuleList(nn.Conv1d(width, width, 3, 2, 1) for width in widths[:-1])
        self.middle = _Stage(widths[-1], widths[-1], b.width)
        self.up = nn.ModuleList(_Stage(2 * wide, narrow, b.width) for narrow, wide in rising)
        self.double_length = nn.ModuleList(nn.ConvTranspose1d(narrow, narrow, 4, 2, 1) for narrow, _ in rising)
        self.out = nn.Sequential(_convolution(widths[0], widths[0]), nn.Conv1d(widths[0], 2 * b.dims, 1))

    def forward(self, context: Context, noisy: Tensor, time: Tensor) -> Tensor:
        steps = noisy.shape[1]
        condition = context.features + self.time(time_features(time))
        hidden = self.down[0](nn.functional.pad(noisy.mT, (0, -steps % 2 ** (LEVELS - 1))), condition)
        skips = []
        for halve, stage in zip(self.halve, self.down[1:], strict=True):
            hidden = stage(halve(hidden), condition)
            skips.append(hidden)
        hidden = self.middle(hidden, condition)
        for stage, double in zip(self.up, self.double_length, strict=True):
            hidden = double(stage(torch.cat([hidden, skips.pop()], 1), condition))
        shift, gain = self.out(hidden)[..., :steps].mT.float().chunk(2, 2)
        velocity: Tensor = shift + gain * noisy  # a wide robot's noise could not pass through narrow levels
        return velocity
