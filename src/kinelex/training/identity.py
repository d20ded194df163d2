"""What makes a training run the one it is. A checkpoint resumes only a run that agrees in all of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from kinelex.base.storage import fingerprint
from kinelex.training.examples import Examples
from kinelex.training.settings import Settings

WEIGHTS_SAMPLED = 4096


def identify(
    settings: Settings,
    robots: Sequence[Examples],
    shares: Sequence[float],
    network: nn.Module,
) -> dict[str, str]:
    """A digest of each part, by the name that a message gives it."""
    datasets = [examples.data for examples in robots]
    weights = [weight.detach().flatten() for weight in network.parameters()]
    checks = [check for examples in robots for check in examples.pipeline.guard.cameras.values()]
    parts: dict[str, list[Any]] = {
        "settings": [repr(replace(settings, tokenizer=None)), np.array(shares)],
        "actions": [data.actions for data in datasets],
        "action space or rate": [(repr(data.space), data.fps) for data in datasets],
        "episodes": [data.episode_ends for data in datasets],
        "states": [
            *(examples.moments.states for examples in robots),
            *(examples.pipeline.state_names for examples in robots),
        ],
        "prompts": [None if e.pipeline.prompts is None else e.data.frame_tasks.tolist() for e in robots],
        "pictures": [sample for check in checks for sample in (check.thumbnails, check.colours, check.example)],
        "starting weights": [weight[:: len(weight) // WEIGHTS_SAMPLED + 1].cpu().numpy() for weight in weights],
        "tokenizer": [examples.identity() for examples in robots],
    }
    return {name: fingerprint({str(i): item for i, item in enumerate(part)}) for name, part in parts.items()}
