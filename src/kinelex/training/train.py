"""From a dataset and settings to a trained policy."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kinelex.base.errors import lookup, needs_extra
from kinelex.base.storage import PathLike, require_writable
from kinelex.data import Dataset
from kinelex.models.backbones.language import LanguageBackbone
from kinelex.models.layers import Inputs
from kinelex.models.recipes import RECIPES
from kinelex.policy import Policy
from kinelex.policy.store import save_policy
from kinelex.training.build import build_policy
from kinelex.training.features import FeatureCache
from kinelex.training.loop import CHECKPOINT, Loop, autocast, start_accelerator
from kinelex.training.settings import Settings

BATCH_SIZES = {None: 256, "text": 64, "language": 16}
BATCH_TOKENS = 1024
LEARNING_RATES = {None: 2e-3, "text": 1e-3, "language": 1e-3}


def train_policy(
    data: Dataset, settings: Settings, folder: PathLike | None = None, *, show_progress: bool = False
) -> Policy:
    """Train, and with a `folder`, save there; a killed run resumes from it."""
    recipe, out = lookup("recipe", settings.recipe, RECIPES), None if folder is None else Path(folder)
    if out is not None:
        require_writable(out)
    accelerator = start_accelerator(out)
    policy, network, examples = build_policy(data, settings)
    network.to(accelerator.device)
    cache = (
        None
        if network.eyes is None
        else FeatureCache(examples, network.eyes, autocast(accelerator.device), show_progress)
    )
    rows = 1 if recipe.spells else max(policy.facts["tokens"], 1)
    size = settings.batch_size or max(8, min(BATCH_SIZES[recipe.reader], int(BATCH_TOKENS / rows)))
    size += -size % accelerator.num_processes

    def loss(model: nn.Module, rng: np.random.Generator) -> Tensor:
        batch, own = examples.batch(size, rng), slice(accelerator.process_index, None, accelerator.num_processes)
        vector, chunk, mask = (
            torch.as_tensor(x[own], device=accelerator.device) for x in (batch.vector, batch.chunk, batch.mask)
        )
        images = None if cache is None else torch.as_tensor(cache[batch.rows[own]], device=accelerator.device)
        value: Tensor = model(Inputs(vector, images, batch.prompts[own]), chunk, mask)
        return value

    if isinstance(network.backbone, LanguageBackbone):
        with needs_extra("vla"):
            network.backbone.adapt()
    identity = hashlib.sha256(
        f"{replace(settings, minutes=None, steps=None, learning_rate=None)} {data.space} {data.fps}".encode()
    )
    identity.update(np.ascontiguousarray(data.actions))
    loop = Loop(
        accelerator,
        network,
        loss,
        settings,
        settings.learning_rate or LEARNING_RATES[recipe.reader],
        out,
        identity.hexdigest(),
    )
    recent = loop.run(show_progress)
    if isinstance(network.backbone, LanguageBackbone):
        network.backbone.merge()
    network.eval()
    policy.facts["training"] = {
        "steps": loop.step,
        "seconds": loop.seconds,
        "loss": recent,
        "seed": settings.seed,
        "batch_size": size,
    }
    if out is not None and accelerator.is_main_process:
        save_policy(policy, out)
        CHECKPOINT.path(out).unlink(missing_ok=True)
    return policy
