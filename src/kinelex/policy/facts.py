"""What a policy knows of itself, beside what it needs in order to act."""

import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from kinelex.data import Dataset

DIGEST_LETTERS = 8


class Run(Struct, frozen=True, kw_only=True):
    """How the training went."""

    loss: float
    steps: int
    seconds: float
    """Spent on optimising."""
    seed: int
    batch_size: int
    waiting_share: float | None = None
    """The share of those seconds in which the network waited for its batches."""


class Split(Struct, frozen=True, kw_only=True):
    """Which episodes a policy learnt from. Each is known by a digest of its actions, in whatever set it turns up."""

    held_out: list[int]
    """Positions in the data that `train` was given."""
    given: str
    """The digests of that data's episodes, end to end."""
    earlier: str = ""
    """The same for the episodes that it had learnt from before it was fine-tuned."""

    @classmethod
    def of(cls, data: Dataset, held_out: Sequence[int], earlier: Self | None = None) -> Self:
        learnt = "" if earlier is None else "".join(sorted(earlier._learnt()))
        return cls(held_out=list(held_out), given="".join(_digests(data)), earlier=learnt)

    def unseen(self, data: Dataset) -> list[int]:
        """The positions of the episodes of `data` that the policy did not learn from."""
        digests = _digests(data)
        if "".join(digests) == self.given:
            return self.held_out
        learnt = self._learnt()
        return [i for i, digest in enumerate(digests) if digest not in learnt]

    def _learnt(self) -> set[str]:
        held = set(self.held_out)
        return {digest for i, digest in enumerate(_cut(self.given)) if i not in held} | set(_cut(self.earlier))


class Facts(Struct, kw_only=True):
    example_state: list[float]
    example_action: list[float]
    example_prompt: str | None
    """One training frame."""
    representation: str
    """The tokenizer in which the head writes every id, or else `continuous`."""
    tokens: float
    """The mean number of ids that it learns a chunk as."""
    sequential_steps: float
    training: Run | None = None
    split: Split | None = None
    energy_ratio: float | None = None
    error_ratio: float | None = None
    """Its score on the held-out episodes, where there were some."""


def _digests(data: Dataset) -> list[str]:
    episodes = np.split(data.actions, data.episode_ends[:-1])
    return [f"{zlib.crc32(actions.astype(np.float32).tobytes()):0{DIGEST_LETTERS}x}" for actions in episodes]


def _cut(digests: str) -> list[str]:
    return [digests[i : i + DIGEST_LETTERS] for i in range(0, len(digests), DIGEST_LETTERS)]
