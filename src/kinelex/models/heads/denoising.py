"""Heads that turn noise into a chunk: flow matching and diffusion. In both, time 1 is noise and time 0 is data."""

from abc import abstractmethod
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from kinelex.base.errors import require_count
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.layers import Context, Trunk, masked_mean, time_features

DIFFUSION_STEPS = 100
DRAWS = 2
"""Seeing costs far more than an MLP's denoising, so each picture serves this many draws of noise."""


class Denoiser(nn.Module):
    """A context, a noisy chunk (B, H, D) and its time (B,), to a prediction (B, H, D).

    A velocity holds the noise, which for a long chunk could not pass through the trunk. So with `carries_noise` the
    trunk also gives a gain on the noisy chunk.
    """

    def __init__(self, b: Blueprint, *, carries_noise: bool = True) -> None:
        super().__init__()
        size = b.horizon * b.dims
        self.carries_noise = carries_noise
        self.draws = DRAWS if b.sight is not None and b.sight.encoder != "frozen" else 1
        self.entry = nn.Linear(size + 8, b.width)
        self.trunk = Trunk(b.width, b.depth, 2 * size if carries_noise else size)

    def forward(self, context: Context, noisy: Tensor, time: Tensor) -> Tensor:
        flat = noisy.flatten(1)
        output: Tensor = self.trunk(context.features + self.entry(torch.cat([flat, time_features(time)], 1)))
        if self.carries_noise:
            shift, gain = output.chunk(2, 1)
            output = shift + gain * flat
        return output.reshape(noisy.shape)


class _DenoisingHead(Head):
    def __init__(self, blueprint: Blueprint, network: nn.Module) -> None:
        super().__init__(blueprint)
        self.network = network
        self.steps = require_count(blueprint.sampling_steps, "sampling_steps", most=DIFFUSION_STEPS)

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        if (draws := getattr(self.network, "draws", 1)) > 1:
            dim_mask = None if context.dim_mask is None else context.dim_mask.repeat(draws, 1, 1)
            context = replace(context, features=context.features.repeat(draws, 1), dim_mask=dim_mask)
            chunk = chunk.repeat(draws, 1, 1)
            mask = mask.repeat(draws, 1, 1)
        return masked_mean(self._errors(context, chunk, torch.randn_like(chunk)), mask)

    @abstractmethod
    def _errors(self, context: Context, chunk: Tensor, noise: Tensor) -> Tensor:
        """The loss of each number, (B, H, D), at a noise level drawn for each row."""

    def sequential_steps(self, tokens: float) -> float:
        return self.steps

    def _predict(self, context: Context, noisy: Tensor, time: Tensor) -> Tensor:
        """Padded dimensions are not trained, so what drifts into them must not be read."""
        visible = noisy if context.dim_mask is None else noisy * context.dim_mask
        prediction: Tensor = self.network(context, visible, time)
        return prediction

    def _start(self, noise: Tensor) -> Tensor:
        return noise.reshape(-1, *self.shape) * self.blueprint.temperature


class FlowHead(_DenoisingHead):
    """pi0's convention: `x = t * noise + (1 - t) * chunk`, the target `noise - chunk`, Euler steps from t = 1."""

    @staticmethod
    def draw_times(count: int) -> Tensor:
        """Beta(1.5, 1), kept off zero."""
        return 0.001 + 0.999 * torch.rand(count) ** (2 / 3)

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        chunk = self._start(noise)
        for step in range(self.steps):
            chunk = chunk - self._velocity(context, chunk, 1 - step / self.steps) / self.steps
        return chunk

    def _errors(self, context: Context, chunk: Tensor, noise: Tensor) -> Tensor:
        time = self.draw_times(len(chunk)).to(chunk.device)
        velocity = self._predict(context, torch.lerp(chunk, noise, time[:, None, None]), time)
        return (velocity - (noise - chunk)) ** 2

    def _velocity(self, context: Context, noisy: Tensor, time: float) -> Tensor:
        return self._predict(context, noisy, torch.full_like(noisy[:, 0, 0], time))


class MedianFlowHead(FlowHead):
    """The same path and steps, but the network predicts the clean chunk, under L1.

    Each step thus heads for the median of what could follow, not the mean, and fine motion counts as much as large.
    Its samples are therefore narrower than the demonstrations.
    """

    def _errors(self, context: Context, chunk: Tensor, noise: Tensor) -> Tensor:
        time = self.draw_times(len(chunk)).to(chunk.device)
        return (self._predict(context, torch.lerp(chunk, noise, time[:, None, None]), time) - chunk).abs()

    def _velocity(self, context: Context, noisy: Tensor, time: float) -> Tensor:
        clean = self._predict(context, noisy, torch.full_like(noisy[:, 0, 0], time))
        return (noisy - clean) / time


class DiffusionHead(_DenoisingHead):
    """DDPM training on the cosine schedule; DDIM sampling. It predicts v, so that samples need no clipping."""

    def __init__(self, blueprint: Blueprint, network: nn.Module) -> None:
        super().__init__(blueprint, network)
        curve = np.cos((np.linspace(0, 1, DIFFUSION_STEPS + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        kept = np.append(1, np.maximum(curve[1:] / curve[:-1], 0.001).cumprod())
        self.angles = np.arccos(np.sqrt(kept))
        """At level i, `x = cos(angles[i]) * chunk + sin(angles[i]) * noise`."""

    def _errors(self, context: Context, chunk: Tensor, noise: Tensor) -> Tensor:
        levels = torch.randint(1, DIFFUSION_STEPS + 1, (len(chunk),), device=chunk.device)
        angle = chunk.new_tensor(self.angles)[levels, None, None]
        velocity = self._predict(context, angle.cos() * chunk + angle.sin() * noise, levels / DIFFUSION_STEPS)
        return (velocity - (angle.cos() * noise - angle.sin() * chunk)) ** 2

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        chunk = self._start(noise)
        for level, lower in pairwise(np.linspace(DIFFUSION_STEPS, 0, self.steps + 1).round().astype(int).tolist()):
            velocity = self._predict(context, chunk, torch.full_like(noise[:, 0], level / DIFFUSION_STEPS))
            turn = self.angles[level] - self.angles[lower]
            chunk = float(np.cos(turn)) * chunk - float(np.sin(turn)) * velocity
        return chunk
