"""A token head and a continuous head on one backbone."""

from dataclasses import replace

from torch import Tensor

from kinelex.models.heads.base import Head
from kinelex.models.layers import Context
from kinelex.tokenizers import Tokens


class HybridHead(Head):
    """Both losses train; the continuous head acts. If `insulated`, only the tokens' loss reaches the backbone."""

    learns_ids = True

    def __init__(self, tokens: Head, continuous: Head, *, insulated: bool = False) -> None:
        super().__init__(continuous.blueprint)
        self.tokens, self.continuous, self.insulated = tokens, continuous, insulated

    def loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        return self.tokens.loss(context, chunk, mask) + self.continuous_loss(context, chunk, mask)

    def token_loss(self, context: Context, chunk: Tensor, mask: Tensor, tokens: Tokens) -> Tensor:
        return self.tokens.token_loss(context, chunk, mask, tokens) + self.continuous_loss(context, chunk, mask)

    def continuous_loss(self, context: Context, chunk: Tensor, mask: Tensor) -> Tensor:
        if self.insulated:
            memory = tuple((keys.detach(), values.detach()) for keys, values in context.memory)
            context = replace(context, features=context.features.detach(), memory=memory)
        return self.continuous.loss(context, chunk, mask)

    def generate(self, context: Context, noise: Tensor) -> Tensor:
        return self.continuous.generate(context, noise)

    def sequential_steps(self, tokens: float) -> float:
        return self.continuous.sequential_steps(tokens)
