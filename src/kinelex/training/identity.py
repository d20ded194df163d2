"""What makes a training run the one it is. A checkpoint resumes only a run that agrees in all of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from kinelex.base.storage import fingerprint
from kinelex.training.examples import Examples
from kinelex.training.features import FeatureCache
from kinelex.training.settings import Settings
from kinelex.training.stored import StoredExamples

WEIGHTS_SAMPLED = 4096


def identify(
    settings: Settings,
    robots: Sequence[Examples],
    shares: Sequence[float],
    caches: Sequence[FeatureCache],
    network: nn.Module,
) -> dict[str, str]:
    """A digest of each part, by the name that a message gives it."""
    datasets = [examples.data for examples in robots]
    frozen = [weight.detach().flatten() for weight in network.parameters() if not weight.requires_grad]
    parts: dict[str, list[Any]] = {
        "settings": [repr(settings), np.array(shares)],
        "actions": [data.actions for data in datasets],
        "action space or rate": [(repr(data.space), data.fps) for data in datasets],
        "episodes": [data.episode_ends for data in datasets],
        "states": [*(examples.states for examples in robots), *(examples.pipeline.state_names for examples in robots)],
        "prompts": [None if e.pipeline.prompts is None else e.data.frame_tasks.tolist() for e in robots],
        "pictures": [cache.digest for cache in caches],
        "pretrained weights": [weight[:: len(weight) // WEIGHTS_SAMPLED + 1].cpu().numpy() for weight in frozen],
        "token ids": [e.stored.tokenizer.state() for e in robots if isinstance(e, StoredExamples)],
    }
    return {name: fingerprint({str(i): item for i, item in enumerate(part)}) for name, part in parts.items()}
