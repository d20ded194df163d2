"""A backbone and a head, with the frozen image encoder in front of them."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from kinelex.base.errors import lookup
from kinelex.models.backbones.pretrained import PATCHES, ImageEncoder
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads import Head, TokenHead
from kinelex.models.layers import Context, Inputs
from kinelex.models.recipes import RECIPES
from kinelex.tokenizers import Tokenizer, Tokens

IMAGE_NOISE = 1.0
"""Noise on the training features, in standard deviations: without it, a picture gives its episode away."""


class Eyes(nn.Module):
    """Pictures (B, cameras, size, size, 3) uint8 to features (B, cameras, PATCHES, channels), centred on the data's."""

    mean: Tensor
    spread: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.encoder = ImageEncoder(vision := blueprint.pretrained["vision"])
        self.register_buffer("mean", torch.zeros(blueprint.cameras, PATCHES, vision["channels"]))
        self.register_buffer("spread", torch.ones(blueprint.cameras, 1, 1))

    def calibrate(self, features: Tensor) -> None:
        """Centre on a sample of the encoder's features, (N, cameras, PATCHES, channels)."""
        self.mean.copy_(features.mean(0))
        self.spread.copy_((features - features.mean(0)).square().mean((0, 2, 3)).sqrt().clamp(min=0.05)[:, None, None])

    def forward(self, pictures: Tensor) -> Tensor:
        return self.standardize(self.encode(pictures))

    def encode(self, pictures: Tensor) -> Tensor:
        features: Tensor = self.encoder(pictures.flatten(0, 1))
        return torch.unflatten(features, 0, (-1, pictures.shape[1]))

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.spread


class Network(nn.Module):
    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self.eyes = Eyes(blueprint) if blueprint.cameras else None
        self.backbone: nn.Module
        self.head: Head
        self.backbone, self.head = lookup("recipe", blueprint.recipe, RECIPES).build(blueprint, tokenizer)

    def forward(self, inputs: Inputs, chunk: Tensor, mask: Tensor, tokens: Tokens | None = None) -> Tensor:
        """The loss, from the image encoder's cached features; and from the chunk's `tokens`, where they are stored."""
        if self.eyes is not None and inputs.images is not None:
            images = self.eyes.standardize(inputs.images)
            inputs = inputs._replace(images=images + IMAGE_NOISE * torch.randn_like(images))
        if tokens is not None and isinstance(self.head, TokenHead):
            return self.head.token_loss(self._context(inputs), tokens, mask)
        return self.head.loss(self._context(inputs), chunk, mask)

    def perceive(self, vector: Tensor, pictures: Tensor | None, prompts: list[str] | None = None) -> Context:
        return self._context(Inputs(vector, None if self.eyes is None else self.eyes(pictures), prompts))

    def _context(self, inputs: Inputs) -> Context:
        context: Context = self.backbone(inputs)
        b = self.head.blueprint
        return replace(context, real=inputs.vector[:, None, -b.dims :]) if b.mixed else context
