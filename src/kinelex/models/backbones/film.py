"""RT-1's backbone: image features scaled and shifted by the instruction, then a small transformer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kinelex.models.backbones.base import Backbone, flat_numbers
from kinelex.models.backbones.pretrained import Pretrained
from kinelex.models.blueprint import Blueprint
from kinelex.models.layers import Context, FeatureMap, mlp
from kinelex.models.observation import Observation
from kinelex.models.vision import GRID, grid_cells

WIDTH, LAYERS, HEADS = 96, 2, 4


class FilmBackbone(Backbone):
    exports = False

    def __init__(self, b: Blueprint, channels: int) -> None:
        super().__init__()
        self.text = Pretrained("text", b.pretrained["text"])
        self.patches = nn.Linear(channels, WIDTH)
        self.state = mlp(b.features, WIDTH, WIDTH)
        pictures = 0 if b.sight is None else len(b.sight.sizes) * b.sight.frames
        self.film = nn.Linear(self.text.model.config.hidden_size, 2 * WIDTH)
        self.places = nn.Parameter(0.3 * torch.randn(pictures * GRID**2, WIDTH))
        layers = (
            nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.layers, self.out = nn.Sequential(*layers), nn.Linear(2 * WIDTH, b.width)
        self._embedded: dict[str, Tensor] = {}

    def forward(self, observation: Observation[Tensor], maps: Sequence[FeatureMap]) -> Context:
        instructions = torch.stack([self._embed(prompt) for prompt in observation.prompts]).to(self.places.device)
        gain, shift = self.film(instructions)[:, None].chunk(2, -1)
        patches = self.patches(grid_cells(maps)).flatten(1, 2) * (1 + gain) + shift + self.places
        hidden = self.layers(torch.cat([self.state(flat_numbers(observation))[:, None].float(), patches], 1))
        return Context(self.out(torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)))

    def _embed(self, prompt: str) -> Tensor:
        if prompt not in self._embedded:
            if len(self._embedded) > 10_000:
                self._embedded.clear()
            ids, device = self.text.words.encode(prompt).ids, self.places.device
            self.text.require_fits(len(ids))
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                mean = self.text.model(torch.tensor([ids], device=device)).last_hidden_state[0].mean(0)
            self._embedded[prompt] = nn.functional.layer_norm(mean, mean.shape)
        return self._embedded[prompt]
