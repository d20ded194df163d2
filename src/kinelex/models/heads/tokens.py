"""The plain softmax head over any tokenizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kinelex.base.arrays import Array
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.base import Head
from kinelex.models.heads.decoders import Decoder
from kinelex.models.layers import Context, seeded_rng
from kinelex.tokenizers import Tokenizer, Tokens


def pad_count_to_multiple(mask: Tensor, multiple: int = 128) -> Tensor:
    """`mask`, with more entries set until their count is a multiple. Each new matrix size costs a CPU a fresh plan."""
    missing = -mask.sum() % multiple
    unset_so_far = (~mask).flatten().cumsum(0).view_as(mask)
    return mask | (unset_so_far <= missing)


class TokenHead(Head):
    """Cross-entropy on the tokenizer's ids; sampling follows its grammar, and stops when every row is complete.

    A transform mixes steps, so a padded chunk is encoded whole: its padding holds targets and stops deltas.
    """

    learns_ids = True

    def __init__(self, blueprint: Blueprint, tokenizer: Tokenizer, decoder: Decoder) -> None:
        super().__init__(blueprint)
        self.tokenizer, self.decoder = tokenizer, decoder

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        return self.token_loss(context, chunk, mask, self.tokenizer.encode(chunk.cpu().numpy(), rng=seeded_rng()))

    def token_loss(self, context: Context, chunk: Tensor, mask: Tensor, tokens: Tokens) -> Tensor:
        ids, real = (
            torch.as_tensor(x, device=mask.device) for x in (tokens.ids - self.tokenizer.first_id, tokens.mask)
        )
        if self.tokenizer.stepwise:  # padded dimensions are read back, so they train
            real = real & mask.any(2, keepdim=True).expand_as(mask).flatten(1)
        scored = pad_count_to_multiple(real)
        logits = self.decoder(context, ids.clamp(min=0), scored)
        return nn.functional.cross_entropy(logits, ids.masked_fill(~real, -1)[scored], ignore_index=-1)

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        cache, device = self.decoder.start(context), noise.device

        def logits(previous: Array, position: int) -> Array:
            nonlocal cache
            scores, cache = self.decoder.step(
                cache, torch.as_tensor(previous, device=device), torch.tensor(position, device=device)
            )
            return scores.detach().float().cpu().numpy()

        chunks = self.tokenizer.sample(logits, noise.cpu().numpy(), self.blueprint.temperature)
        return torch.as_tensor(chunks, dtype=noise.dtype, device=device)

    def graphs(self) -> tuple[Callable[[Context, Tensor], Any], Callable[..., Any] | None]:
        return lambda context, _: self.decoder.start(context), self.decoder.step

    @property
    def representation(self) -> str:
        return self.tokenizer.name

    def sequential_steps(self, tokens: float) -> float:
        return 1 if self.decoder.parallel else tokens
