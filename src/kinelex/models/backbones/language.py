"""A pretrained language model as the backbone, and the two ways in which it can itself write a chunk."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kinelex.base.errors import needs_extra
from kinelex.models.backbones.base import Backbone, flat_numbers
from kinelex.models.backbones.pretrained import Pretrained
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads.decoders import Decoder, Lexicon
from kinelex.models.layers import Context, FeatureMap, Trunk, mlp
from kinelex.models.observation import Observation
from kinelex.models.vision import GRID, grid_cells
from kinelex.models.vocabulary import VocabularyMap
from kinelex.tokenizers import Tokenizer

IMAGE_TOKENS = 4
LORA_RANK = 16


class LanguageBackbone(Backbone):
    """Reads the prompt, four tokens a camera, and one token for the state; and keeps its keys and values."""

    exports = False

    def __init__(self, b: Blueprint, channels: int) -> None:
        super().__init__()
        self.language = Pretrained("language", b.pretrained["language"])
        self.size: int = self.language.model.config.hidden_size
        self.patches = mlp(channels * GRID**2 // IMAGE_TOKENS, b.width, self.size)
        self.state = mlp(b.features, b.width, self.size)
        self.vocabulary: VocabularyMap | None = None

    def adapt(self) -> None:
        """Add LoRA weights for training."""
        with needs_extra("vla"):
            from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
        self.language.model = get_peft_model(self.language.model, config)

    def merge(self) -> None:
        """Fold the LoRA weights in, so that the saved model is a plain one."""
        self.language.model = self.language.model.merge_and_unload()

    def forward(self, observation: Observation[Tensor], maps: Sequence[FeatureMap]) -> Context:
        rows = [encoding.ids for encoding in self.language.words.encode_batch(observation.prompts)]
        for row in rows if self.vocabulary is not None else ():
            self.vocabulary.require_free(row)  # type: ignore[union-attr]
        longest, device = max(map(len, rows)), observation.state.device
        ids = torch.tensor([[-1] * (longest - len(row)) + row for row in rows], dtype=torch.int64, device=device)
        images = self.patches(grid_cells(maps).flatten(2).unflatten(2, (IMAGE_TOKENS, -1))).flatten(1, 2)
        words = self.language.model.get_input_embeddings()(ids.clamp(min=0))
        embeddings = torch.cat([words, images.float(), self.state(flat_numbers(observation))[:, None].float()], 1)
        seen = nn.functional.pad(ids >= 0, (0, embeddings.shape[1] - longest), value=True)
        self.language.require_fits(seen.shape[1])
        output = self.language.model(
            inputs_embeds=embeddings,
            attention_mask=seen,
            position_ids=(seen.cumsum(1) - 1).clamp(min=0),
            use_cache=True,
        )
        return Context(output.last_hidden_state[:, -1], memory=_memory(output.cache), attention_mask=seen)

    def extend(self, context: Context, embeddings: Tensor, *, causal: bool) -> tuple[Tensor, Context]:
        """The hidden states (B, L, size) of `embeddings` placed after the context, and the context with them."""
        from transformers import DynamicCache

        (count, length, _), seen = embeddings.shape, torch.as_tensor(context.attention_mask)
        self.language.require_fits(seen.shape[1] + length)
        among = torch.ones(length, length, dtype=torch.bool, device=seen.device)
        visible = torch.cat(
            [seen[:, None].expand(-1, length, -1), (among.tril() if causal else among).expand(count, -1, -1)], 2
        )
        output = self.language.model(
            inputs_embeds=embeddings,
            attention_mask=torch.where(visible, 0.0, -torch.inf)[:, None],
            position_ids=seen.sum(1, keepdim=True) + torch.arange(length, device=seen.device),
            cache=DynamicCache(context.memory),
            use_cache=True,
        )
        hidden = output.last_hidden_state
        longer = nn.functional.pad(seen, (0, length), value=True)
        return hidden, Context(hidden[:, -1], memory=_memory(output.cache), attention_mask=longer)


def _memory(cache: Any) -> tuple[tuple[Tensor, Tensor], ...]:
    return tuple((layer.keys, layer.values) for layer in cache.layers)


class LanguageDecoder(Decoder):
    """Next-token prediction over the overwritten text tokens, whose rows start afresh and train in full."""

    def __init__(self, backbone: LanguageBackbone, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._extend = backbone.extend
        backbone.vocabulary = VocabularyMap.overwriting(tokenizer, backbone.language.words.get_vocab_size(False))
        self.words, self.out = Lexicon(tokenizer, backbone.size, 0.1), Lexicon(tokenizer, backbone.size, 0.01)

    def forward(self, context: Context, ids: Tensor, real: Tensor) -> Tensor:
        hidden = context.features[:, None]
        if ids.shape[1] > 1:
            hidden = torch.cat([hidden, self._extend(context, self.words.embed(ids[:, :-1]), causal=True)[0]], 1)
        return self._score(hidden[real])

    def start(self, context: Context) -> Context:
        return context

    def step(self, cache: Context, previous: Tensor, position: Tensor) -> tuple[Tensor, Context]:
        if position:
            cache = self._extend(cache, self.words.embed(previous)[:, None], causal=True)[1]
        return self._score(cache.features), cache

    def _score(self, hidden: Tensor) -> Tensor:
        return self.out.score(nn.functional.rms_norm(hidden, hidden.shape[-1:]))


class LanguageRegressor(nn.Module):
    """OpenVLA-OFT: one placeholder a step, all of which see each other, and a small network on each one's state."""

    def __init__(self, b: Blueprint, backbone: LanguageBackbone) -> None:
        super().__init__()
        self._extend, self.placeholders = backbone.extend, nn.Parameter(0.1 * torch.randn(b.horizon, backbone.size))
        self.out = nn.Sequential(
            nn.LayerNorm(backbone.size), nn.Linear(backbone.size, b.width), Trunk(b.width, 2, b.dims)
        )

    def forward(self, context: Context) -> Tensor:
        chunk: Tensor = self.out(
            self._extend(context, self.placeholders.expand(len(context.features), -1, -1), causal=False)[0]
        )
        return chunk
