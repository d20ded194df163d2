"""Training batches, through PyTorch's `DataLoader`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from kinelex.models.observation import Observation, concatenate
from kinelex.tokenizers import Tokens
from kinelex.training.cache import PictureCache
from kinelex.training.examples import Examples

MOST_WORKERS = 6


class Step(NamedTuple):
    """The arguments of a network's loss."""

    observation: Observation[Tensor]
    chunk: Tensor
    mask: Tensor
    tokens: Tokens | None

    def to(self, device: torch.device) -> Step:
        observation = self.observation.map(lambda values: values.to(device))
        return Step(observation, self.chunk.to(device), self.mask.to(device), self.tokens)


@dataclass(frozen=True)
class Batches(Dataset[Step]):
    """One batch for each step. It hangs only on the seed and the step, so a resumed run goes on as it would have."""

    robots: Sequence[Examples]
    shares: Sequence[float]
    caches: Sequence[PictureCache]
    """One for each robot, if they have cameras."""
    encoded: bool
    """Whether the caches hold a frozen encoder's features."""
    size: int
    seed: int
    process: int
    processes: int
    """Each process takes its own rows of the same batch."""

    def __getitem__(self, step: int) -> Step:
        rng = np.random.default_rng([self.seed, step])
        observations, chunks, masks, tokens, drawn = [], [], [], [], 0
        for robot, size in enumerate(rng.multinomial(self.size, self.shares).tolist()):
            own = slice((self.process - drawn) % self.processes, None, self.processes)
            drawn += size
            if not size:
                continue
            batch = self.robots[robot].batch(size, rng)
            observation = batch.observation.map(itemgetter(own))
            pictures = self.caches[robot].read(batch.frames[own]) if self.caches else []
            seen = {"image_features" if self.encoded else "images": pictures}
            observations.append(replace(observation, prompts=observation.prompts[own], **seen))
            chunks.append(batch.chunk[own])
            masks.append(batch.mask[own])
            if (ids := self.robots[robot].tokens(batch.rows, batch.chunk, rng)) is not None:
                tokens.append(ids.take(own))
        chunk, mask = (torch.from_numpy(np.concatenate(parts)) for parts in (chunks, masks))
        observed = concatenate(observations).map(torch.from_numpy)
        return Step(observed, chunk, mask, Tokens.join(tokens) if tokens else None)

    def load(self, first_step: int, device: torch.device) -> Iterator[Step]:
        """The batches from `first_step` on. Workers prepare them for a GPU; a CPU's cores are better spent training."""
        workers = 0
        if device.type == "cuda" and sys.platform == "linux":  # elsewhere they would have to pickle the dataset
            workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) // self.processes - 1)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=count(first_step),
            collate_fn=lambda step: step,
            num_workers=max(workers, 0),
            multiprocessing_context="fork" if workers > 0 else None,
        )
        return (step.to(device) for step in loader)
