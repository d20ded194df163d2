"""ACT: a transformer encoder and decoder, trained as a conditional VAE."""

from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.layers import Context, masked_mean

LATENT, KL_WEIGHT = 32, 10
ATTENTION_HEADS = 8


def _layer_options(width: int) -> dict[str, Any]:
    sizes = {"d_model": width, "nhead": gcd(ATTENTION_HEADS, width), "dim_feedforward": 2 * width}
    return sizes | {"dropout": 0.0, "batch_first": True, "norm_first": True}


class _Encoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(**_layer_options(width)) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, padding: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            tokens = layer(tokens, src_key_padding_mask=padding)
        result: Tensor = self.norm(tokens)
        return result


class ACTHead(Head):
    """The encoder reads a style and the context's tokens; the decoder turns one query a step into the chunk.

    In training the style is drawn from a second encoder, which sees the state and the chunk. At run time it is zero.
    The decoder has one layer: the published one has seven, but reads its answer from the first.
    """

    def __init__(self, b: Blueprint) -> None:
        super().__init__(b)
        self.steps_in = nn.Linear(b.dims, b.width)
        self.style_places = nn.Parameter(0.3 * torch.randn(2 + b.horizon, b.width))
        self.style_encoder = _Encoder(b.width, b.depth)
        self.style_out = nn.Linear(b.width, 2 * LATENT)
        self.style_in = nn.Linear(LATENT, b.width)
        self.encoder = _Encoder(b.width, b.depth)
        self.queries = nn.Parameter(0.3 * torch.randn(b.horizon, b.width))
        self.decoder = nn.TransformerDecoderLayer(**_layer_options(b.width))
        self.out = nn.Sequential(nn.LayerNorm(b.width), nn.Linear(b.width, b.dims))

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        mean, log_variance = self._style(context, chunk, mask)
        style = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(1).mean()
        return masked_mean((self._predict(context, style) - chunk).abs(), mask) + KL_WEIGHT * divergence

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        return self._predict(context, noise.new_zeros(noise.shape[0], LATENT))

    def _style(self, context: Context, chunk: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log variance, each (B, LATENT), from the tokens [summary, state, steps...]."""
        state = context.features[:, None]
        tokens = torch.cat([torch.zeros_like(state), state, self.steps_in(chunk * mask)], 1) + self.style_places
        padding = nn.functional.pad(~mask.any(2), (2, 0))
        mean, log_variance = self.style_out(self.style_encoder(tokens, padding)[:, 0]).float().chunk(2, 1)
        return mean, log_variance

    def _predict(self, context: Context, style: Tensor) -> Tensor:
        memory = self.encoder(torch.cat([self.style_in(style)[:, None], torch.as_tensor(context.tokens)], 1))
        chunk: Tensor = self.out(self.decoder(self.queries.expand(style.shape[0], -1, -1), memory))
        return chunk.float()
