"""pi0's action expert: a narrow transformer with weights of its own, which meets the backbone only in attention."""

import torch
from torch import Tensor, nn

from kinelex.models.backbones.language import LanguageBackbone
from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context, mlp, time_features


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.split = (3, heads, head_size)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * heads * head_size))
        self.out, self.think = (
            nn.Linear(heads * head_size, width),
            nn.Sequential(nn.LayerNorm(width), mlp(width, 2 * width, width)),
        )

    def forward(self, hidden: Tensor, memory: tuple[Tensor, Tensor], visible: Tensor) -> Tensor:
        query, *own = self.project(hidden).unflatten(2, self.split).permute(2, 0, 3, 1, 4)
        cached = (nn.functional.rms_norm(part.float(), part.shape[-1:]).to(query.dtype) for part in memory)
        keys, values = (torch.cat(pair, 2) for pair in zip(cached, own, strict=True))
        hidden = hidden + self.out(
            nn.functional.scaled_dot_product_attention(query, keys, values, visible).transpose(1, 2).flatten(2)
        )
        result: Tensor = hidden + self.think(hidden)
        return result


class ActionExpert(nn.Module):
    """A denoiser with one token a step. They see the backbone's cache and each other; it never sees them."""

    def __init__(self, b: Blueprint, backbone: LanguageBackbone) -> None:
        super().__init__()
        config = backbone.language.model.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.entry, self.places = mlp(b.dims + 8, b.width, b.width), nn.Parameter(0.3 * torch.randn(b.horizon, b.width))
        self.layers = nn.ModuleList(
            _Layer(b.width, heads, head_size) for _ in range(min(b.depth, config.num_hidden_layers))
        )
        self.out = nn.Sequential(nn.LayerNorm(b.width), nn.Linear(b.width, b.dims))

    def forward(self, context: Context, noisy: Tensor, time: Tensor) -> Tensor:
        steps = noisy.shape[1]
        hidden = self.entry(torch.cat([noisy, time_features(time)[:, None].expand(-1, steps, -1)], 2)) + self.places
        visible = nn.functional.pad(torch.as_tensor(context.attention_mask), (0, steps), value=True)[:, None, None]
        for i, layer in enumerate(self.layers, 1):  # evenly spread over the backbone's layers, ending at its last
            hidden = layer(hidden, context.memory[i * len(context.memory) // len(self.layers) - 1], visible)
        velocity: Tensor = self.out(hidden)
        return velocity.float()
