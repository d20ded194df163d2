"""The cameras' encoders, a backbone and a head, as a blueprint names them."""

from dataclasses import replace

from torch import Tensor, nn

from kinelex.base.errors import lookup
from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context
from kinelex.models.observation import Observation
from kinelex.models.recipes import BACKBONES, HEADS
from kinelex.models.vision import build_vision
from kinelex.tokenizers import Tokenizer, Tokens


class Network(nn.Module):
    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self.vision = build_vision(blueprint)
        channels = 0 if self.vision is None else self.vision.channels
        self.backbone = lookup("backbone", blueprint.backbone, BACKBONES)(blueprint, channels)
        build_head = lookup("head (register your own before loading it)", blueprint.head, HEADS)
        self.head = build_head(blueprint, tokenizer, self.backbone)

    def forward(
        self, observation: Observation[Tensor], chunk: Tensor, mask: Tensor, tokens: Tokens | None = None
    ) -> Tensor:
        """The loss on `chunk` (B, H, D) where `mask` is true; or on its `tokens`, where they are given."""
        context = self.perceive(observation)
        if tokens is not None:
            return self.head.token_loss(context, chunk, mask, tokens)
        return self.head.loss(context, chunk, mask)

    def perceive(self, observation: Observation[Tensor]) -> Context:
        maps = [] if self.vision is None else self.vision(observation)
        context: Context = self.backbone(observation, maps)
        return replace(context, dim_mask=observation.dim_mask[:, None]) if observation.dim_mask.shape[1] else context
