"""Training and `generate` with actions in your own Hugging Face causal language model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import LogitsProcessor

from kinelex.base.errors import KinelexError
from kinelex.models.layers import seeded_rng
from kinelex.models.vocabulary import VocabularyMap
from kinelex.tokenizers import Grammar

IGNORED = -100


@dataclass(frozen=True)
class ActionCollator:
    """Batches `{"prompt": text, "actions": (H, D)}` examples, with the loss on action tokens only.

    An example may hold stored `"ids"` in place of actions. For a relative tokenizer it also holds the `"state"` (S,).
    """

    vocabulary: VocabularyMap
    text_tokenizer: Any
    max_length: int | None = None
    """By default the text tokenizer's `model_max_length`. A longer sequence raises; nothing is cut."""
    dither: bool = True
    """Spell each chunk in a nearby way each time, which teaches a model to correct its own ids."""

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """`input_ids`, `attention_mask` and `labels`, each (B, L), padded on the right."""
        if not all("prompt" in example and ("actions" in example or "ids" in example) for example in examples):
            raise KinelexError(
                f"Each example needs 'prompt', and 'actions' or 'ids', but the first has {list(examples[0])}."
            )
        prompts = self._tokenize([example["prompt"] for example in examples])
        if all("ids" in example for example in examples):
            rows = [self.vocabulary.to_model(example["ids"]).tolist() for example in examples]
        else:
            state = [example["state"] for example in examples] if all("state" in e for e in examples) else None
            rng = seeded_rng() if self.dither else None
            rows = self.vocabulary.encode([example["actions"] for example in examples], state=state, rng=rng)
        pairs = list(zip(prompts, rows, strict=True))
        batch = self._pad([prompt + actions for prompt, actions in pairs], "right")
        labels = [torch.tensor([IGNORED] * len(prompt) + actions) for prompt, actions in pairs]
        return batch | {"labels": torch.nn.utils.rnn.pad_sequence(labels, True, IGNORED)}

    def prompts(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """The same prompts as in training, padded on the left for `generate`."""
        return self._pad(self._tokenize(texts), "left")

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        rows: list[list[int]] = self.text_tokenizer(list(texts))["input_ids"]
        for text, row in zip(texts, rows, strict=True):
            if not row:
                raise KinelexError(
                    f"The prompt {text!r} has no tokens, so nothing could predict the first action id. Give text."
                )
            self.vocabulary.require_free(row)
        return rows

    def _pad(self, rows: list[list[int]], side: str) -> dict[str, Tensor]:
        if (longest := max(map(len, rows))) > (most := self.max_length or self.text_tokenizer.model_max_length):
            raise KinelexError(
                f"A sequence of {longest} tokens is past the length of {most}. Shorten the prompt, "
                "or fit more coarsely."
            )
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1, padding_side=side)
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


class ActionConstraint(LogitsProcessor):
    """Keeps `generate` to the tokenizer's grammar: `model.generate(**prompts, **constraint.options)`, then `decode`.

    It follows greedy search, sampling and beam search, and can be used again for the next call.

    Args:
        settle: Let the grammar move each mode's probability to its centre, which acts far better than a plain draw.
    """

    _prompt_length: int | None

    def __init__(self, vocabulary: VocabularyMap, *, settle: bool = True) -> None:
        self.vocabulary = vocabulary
        self.settle = settle
        self._columns = vocabulary.to_model(np.arange(vocabulary.tokenizer.first_id, vocabulary.tokenizer.vocab_size))
        self._restart()

    @property
    def options(self) -> dict[str, Any]:
        """The arguments for one call of `generate`."""
        self._restart()
        tokenizer = self.vocabulary.tokenizer
        most = tokenizer.length or 4 * tokenizer.horizon * tokenizer.dims + 64
        return {
            "logits_processor": [self],
            "stopping_criteria": [self.is_complete],
            "max_new_tokens": most,
            "pad_token_id": 0,
        }

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if scores.shape[1] < self.vocabulary.stop:
            raise KinelexError(
                f"The model has {scores.shape[1]:,} ids, too few for action ids up to {self.vocabulary.stop - 1:,}. "
                "Call vocabulary.install(model)."
            )
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
        grammar = self._follow(input_ids)
        first = self.vocabulary.tokenizer.first_id
        own = np.pad(scores[:, self._columns].float().clamp(min=-1e9).cpu().numpy(), ((0, 0), (first, 0)))
        own = np.where(grammar.allowed(), grammar.settle(own) if self.settle else own, -np.inf)
        constrained = torch.full_like(scores, -torch.inf)
        constrained[:, self._columns] = torch.as_tensor(own[:, first:]).to(scores)
        constrained[torch.as_tensor(grammar.complete), 0] = 0  # padding
        return constrained

    def is_complete(self, input_ids: Tensor, scores: Any = None, **_: Any) -> Tensor:
        """The stopping rule: (B,), true for the rows that spell a whole chunk."""
        return torch.tensor(self._follow(input_ids).complete, device=input_ids.device)

    def decode(self, sequences: Tensor, *, state: ArrayLike | None = None) -> np.ndarray[Any, Any]:
        """What `generate` returned, prompts included, to chunks (B, H, D) in robot units.

        A relative tokenizer needs the `state` (B, S).
        """
        return self.vocabulary.decode(sequences[:, self._prompt_length :], state=state)

    def _restart(self) -> None:
        self._prompt_length = None
        self._ids, self._grammar = np.zeros((0, 0), np.int64), self.vocabulary.tokenizer.grammar(0)

    def _follow(self, input_ids: Tensor) -> Grammar:
        """The grammar after the generated ids. It is replayed from the start only if beams have changed places."""
        ids = input_ids[:, self._prompt_length :].cpu().numpy()
        known = self._ids.shape[1]
        if not np.array_equal(ids[:, :known], self._ids):
            self._grammar, known = self.vocabulary.tokenizer.grammar(len(ids)), 0
        for column in ids[:, known:].T:
            self._grammar.push(
                self.vocabulary.from_model(np.where(self._grammar.complete, self.vocabulary.start, column))
            )
        self._ids = ids.copy()
        return self._grammar
