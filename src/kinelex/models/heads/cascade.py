"""A head that draws codewords and regresses the rest, as VQ-BeT does."""

import torch
from torch import Tensor, nn

from kinelex.base.errors import KinelexError
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.layers import Context, Trunk, masked_mean, mlp
from kinelex.tokenizers import Tokenizer
from kinelex.tokenizers.cascade.precise import PreciseCascade

KEY_SIZE = 64
SOFTNESS = 2.0
"""Near misses count as targets out to about this many times the squared distance between neighbouring codewords."""


class CascadeHead(Head):
    """Draws one to three of cascade's codewords, then regresses the rest of the chunk. Its output is numbers, not ids.

    It reads the decoded prefix instead of its ids, takes its logits from the codewords, and trains on near misses too.
    """

    codes: Tensor
    directions: Tensor
    spacing: Tensor
    centre: Tensor
    unit: Tensor

    def __init__(self, b: Blueprint, tokenizer: Tokenizer) -> None:
        super().__init__(b)
        if not isinstance(tokenizer, PreciseCascade):
            raise KinelexError(
                f"The cascade head needs a cascade with a precision, but got {tokenizer!r}. Use the recipe `tokens`."
            )
        codes = torch.tensor(tokenizer.stages.codes, dtype=torch.float32)
        gaps = torch.cdist(codes, codes).topk(2, largest=False).values[..., 1] ** 2
        constants = {
            "codes": codes,
            "directions": torch.tensor(tokenizer.stages.directions),
            "spacing": gaps.median(1).values + 1e-3,
            "centre": torch.tensor(tokenizer.centre).repeat(b.horizon),
            "unit": torch.tensor(tokenizer.unit).repeat(b.horizon),
        }
        for name, value in constants.items():
            self.register_buffer(name, value.float(), persistent=False)
        self.stages, size = len(codes), b.horizon * b.dims
        self.keys = nn.ModuleList(mlp(codes.shape[2], 2 * KEY_SIZE, KEY_SIZE) for _ in codes)
        self.prefix, self.places = nn.Linear(size, b.width), nn.Parameter(0.3 * torch.randn(self.stages + 1, b.width))
        self.trunk = Trunk(b.width, b.depth, KEY_SIZE + size)

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        wanted, prefixes, targets = chunk.flatten(1), [self.centre.expand(len(chunk), -1)], []
        with torch.autocast(chunk.device.type, enabled=False):
            for stage, codes in enumerate(self.codes):
                left = (wanted - prefixes[-1]) / self.unit @ self.directions[stage].T
                targets.append(((2 * left @ codes.T - (codes**2).sum(1)) / (SOFTNESS * self.spacing[stage])).softmax(1))
                prefixes.append(prefixes[-1] + self._codeword(stage, targets[-1], torch.rand_like(wanted[:, 0])))
        outputs = self.trunk(context.features + self.prefix(torch.stack(prefixes)) + self.places[:, None])
        loss = 10 * masked_mean((prefixes[-1] + outputs[-1, :, KEY_SIZE:] - wanted).abs(), mask.flatten(1))
        for stage, target in enumerate(targets):
            loss = loss + nn.functional.cross_entropy(self._logits(stage, outputs[stage]), target) / self.stages
        return loss

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        prefix, draws = self.centre.expand(noise.shape[0], -1), 0.5 + 0.5 * torch.erf(noise / 2**0.5)
        for stage in range(self.stages):
            output = self.trunk(context.features + self.prefix(prefix) + self.places[stage])
            chances = (self._logits(stage, output) / max(self.blueprint.temperature, 1e-6)).softmax(1)
            prefix = prefix + self._codeword(stage, chances, draws[:, stage % draws.shape[1]])
        rest: Tensor = self.trunk(context.features + self.prefix(prefix) + self.places[-1])[:, KEY_SIZE:]
        return (prefix + rest).reshape(-1, *self.shape)

    def sequential_steps(self, tokens: float) -> float:
        return self.stages + 1

    def _logits(self, stage: int, output: Tensor) -> Tensor:
        codes = self.codes[stage]
        logits: Tensor = output[:, :KEY_SIZE] @ self.keys[stage](2 * codes / (codes.square().mean().sqrt() + 1e-6)).T
        return logits.float()

    def _codeword(self, stage: int, chances: Tensor, draws: Tensor) -> Tensor:
        """The correction (B, H * D) of the codewords that `draws` (B,), from 0 to 1, pick."""
        totals = chances.cumsum(1)
        ids = (totals < draws[:, None] * totals[:, -1:]).sum(1)
        return self.codes[stage][ids] @ self.directions[stage] * self.unit
