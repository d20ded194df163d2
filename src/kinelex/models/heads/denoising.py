"""Heads that turn noise into a chunk: flow matching and diffusion. In both, time 1 is noise and time 0 is data."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from kinelex.base.errors import require_count
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.layers import Context, Trunk, masked_mean

DIFFUSION_STEPS = 100


def time_features(time: Tensor) -> Tensor:
    """(B,) to (B, 8)."""
    angles = time[:, None] * time.new_tensor([1.5, 3, 6, 12])
    return torch.cat([angles.sin(), angles.cos()], 1)


class Denoiser(nn.Module):
    """A context, a noisy chunk (B, H, D) and its time (B,), to a velocity (B, H, D)."""

    def __init__(self, b: Blueprint) -> None:
        super().__init__()
        size = b.horizon * b.dims
        self.entry, self.trunk = nn.Linear(size + 8, b.width), Trunk(b.width, b.depth, 2 * size)

    def forward(self, context: Context, noisy: Tensor, time: Tensor) -> Tensor:
        flat = noisy.flatten(1)
        shift, gain = self.trunk(context.features + self.entry(torch.cat([flat, time_features(time)], 1))).chunk(2, 1)
        velocity: Tensor = shift + gain * flat  # a long chunk's noise could not pass through the trunk
        return velocity.reshape(noisy.shape)


class _DenoisingHead(Head):
    def __init__(self, blueprint: Blueprint, network: nn.Module) -> None:
        super().__init__(blueprint)
        self.network, self.steps = (
            network,
            require_count(blueprint.sampling_steps, "sampling_steps", most=DIFFUSION_STEPS),
        )

    def sequential_steps(self, tokens: float) -> float:
        return self.steps

    def _velocity(self, context: Context, noisy: Tensor, time: Tensor) -> Tensor:
        """Padded dimensions are not trained, so what drifts into them must not be read."""
        velocity: Tensor = self.network(context, noisy if context.real is None else noisy * context.real, time)
        return velocity

    def _start(self, noise: Tensor) -> Tensor:
        return noise.reshape(-1, *self.shape) * self.blueprint.temperature


class FlowHead(_DenoisingHead):
    """pi0's convention: `x = t * noise + (1 - t) * chunk`, the target `noise - chunk`, Euler steps from t = 1."""

    @staticmethod
    def draw_times(count: int) -> Tensor:
        """Beta(1.5, 1), kept off zero."""
        return 0.001 + 0.999 * torch.rand(count) ** (2 / 3)

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        time, noise = self.draw_times(len(chunk)).to(chunk.device), torch.randn_like(chunk)
        velocity = self._velocity(context, torch.lerp(chunk, noise, time[:, None, None]), time)
        return masked_mean((velocity - (noise - chunk)) ** 2, mask)

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        chunk = self._start(noise)
        for step in range(self.steps):
            chunk = (
                chunk - self._velocity(context, chunk, torch.full_like(noise[:, 0], 1 - step / self.steps)) / self.steps
            )
        return chunk


class DiffusionHead(_DenoisingHead):
    """DDPM training on the cosine schedule; DDIM sampling. It predicts v, so that samples need no clipping."""

    def __init__(self, blueprint: Blueprint, network: nn.Module) -> None:
        super().__init__(blueprint, network)
        curve = np.cos((np.linspace(0, 1, DIFFUSION_STEPS + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        kept = np.append(1, np.maximum(curve[1:] / curve[:-1], 0.001).cumprod())
        self.angles = np.arccos(np.sqrt(kept))
        """At level i, `x = cos(angles[i]) * chunk + sin(angles[i]) * noise`."""

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        levels, noise = (
            torch.randint(1, DIFFUSION_STEPS + 1, (len(chunk),), device=chunk.device),
            torch.randn_like(chunk),
        )
        angle = chunk.new_tensor(self.angles)[levels, None, None]
        velocity = self._velocity(context, angle.cos() * chunk + angle.sin() * noise, levels / DIFFUSION_STEPS)
        return masked_mean((velocity - (angle.cos() * noise - angle.sin() * chunk)) ** 2, mask)

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        chunk = self._start(noise)
        for level, lower in pairwise(np.linspace(DIFFUSION_STEPS, 0, self.steps + 1).round().astype(int).tolist()):
            velocity = self._velocity(context, chunk, torch.full_like(noise[:, 0], level / DIFFUSION_STEPS))
            turn = self.angles[level] - self.angles[lower]
            chunk = float(np.cos(turn)) * chunk - float(np.sin(turn)) * velocity
        return chunk
