"""Training and `generate` with actions in your own Hugging Face causal language model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from kinelex.base.errors import KinelexError
from kinelex.models.vocabulary import VocabularyMap
from kinelex.tokenizers import Grammar

IGNORED = -100


@dataclass(frozen=True)
class ActionCollator:
    """Batches `{"prompt": text, "actions": (H, D)}` examples, or stored `"ids"`, with the loss on action tokens
    only.
    """

    vocabulary: VocabularyMap
    text_tokenizer: Any
    max_length: int | None = None
    """By default the text tokenizer's `model_max_length`. A longer sequence raises; nothing is cut."""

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
            rows = self.vocabulary.encode([example["actions"] for example in examples])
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
    """

    _prompt_length: int | None

    def __init__(self, vocabulary: VocabularyMap) -> None:
        self.vocabulary = vocabulary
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
                "Call model.resize_token_embeddings(vocabulary.stop)."
            )
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1]
        grammar = self._follow(input_ids)
        allowed = np.zeros(scores.shape, bool)
        allowed[:, self._columns] = grammar.allowed()[:, self.vocabulary.tokenizer.first_id :]
        allowed[grammar.complete, 0] = True  # padding
        return scores.clamp(min=-1e9).masked_fill(~torch.as_tensor(allowed, device=scores.device), -torch.inf)

    def is_complete(self, input_ids: Tensor, scores: Any = None, **_: Any) -> Tensor:
        """The stopping rule: (B,), true for the rows that spell a whole chunk."""
        return torch.tensor(self._follow(input_ids).complete, device=input_ids.device)

    def decode(self, sequences: Tensor) -> np.ndarray[Any, Any]:
        """What `generate` returned, prompts included, to chunks (B, H, D) in robot units."""
        return self.vocabulary.decode(sequences[:, self._prompt_length :])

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
