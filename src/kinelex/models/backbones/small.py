"""The small backbone: an MLP on the state and on frozen image features."""

import torch
from torch import nn

from kinelex.models.backbones.pretrained import PATCHES
from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context, Inputs, mlp

PATCH_SIZE = 16


class SmallBackbone(nn.Module):
    def __init__(self, b: Blueprint) -> None:
        super().__init__()
        self.patches = nn.Linear(b.pretrained["vision"]["channels"], PATCH_SIZE) if b.cameras else None
        size = b.features + b.cameras * PATCHES * PATCH_SIZE
        self.direct, self.deep = nn.Linear(size, b.width, bias=False), mlp(size, b.width, b.width)

    def forward(self, inputs: Inputs) -> Context:
        vector = inputs.vector
        if self.patches is not None:
            vector = torch.cat([vector, self.patches(inputs.images).flatten(1)], 1)
        return Context(self.direct(vector) + self.deep(vector))
