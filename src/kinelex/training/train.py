"""From a dataset and settings to a trained policy."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from kinelex.base.arrays import Array
from kinelex.base.errors import lookup, needs_extra
from kinelex.base.files import exclusive, require_writable
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.data.mixture import Mixture
from kinelex.models.backbones.language import LanguageBackbone
from kinelex.models.layers import Inputs
from kinelex.models.network import Network
from kinelex.models.recipes import RECIPES
from kinelex.policy import Policy
from kinelex.policy.store import save_policy
from kinelex.training.build import build_policies
from kinelex.training.examples import Examples
from kinelex.training.features import cache_features
from kinelex.training.identity import identify
from kinelex.training.loop import CHECKPOINT, Loop, autocast, start_accelerator
from kinelex.training.settings import Settings
from kinelex.training.stored import StoredExamples

BATCH_SIZES = {None: 256, "text": 64, "language": 16}
BATCH_TOKENS = 1024
LEARNING_RATES = {None: 2e-3, "text": 1e-3, "language": 1e-3}


def train_policies(
    data: Dataset | Mixture, settings: Settings, folder: PathLike | None, *, show_progress: bool
) -> list[Policy]:
    """Train one network, and give a policy for each robot. With a `folder` they are saved, and a killed run resumes."""
    out = None if folder is None else Path(folder)
    if out is not None:
        require_writable(out)
    accelerator = start_accelerator()
    policies, network, robots = build_policies(data, settings)
    if out is None or not accelerator.is_main_process:
        _optimize(accelerator, data, settings, out, policies, network, robots, show_progress)
        return policies
    with exclusive(out / "run"):
        for draft in out.glob(".*.draft.safetensors"):  # left by a kill
            draft.unlink()
        _optimize(accelerator, data, settings, out, policies, network, robots, show_progress)
        for policy, name in zip(policies, data.datasets if isinstance(data, Mixture) else ["."], strict=True):
            save_policy(policy, out / name)
        CHECKPOINT.path(out).unlink(missing_ok=True)
    return policies


def _optimize(
    accelerator: Accelerator,
    data: Dataset | Mixture,
    settings: Settings,
    out: Path | None,
    policies: list[Policy],
    network: Network,
    robots: list[Examples],
    show_progress: bool,
) -> None:
    recipe = lookup("recipe", settings.recipe, RECIPES)
    network.to(accelerator.device)
    caches = (
        []
        if network.eyes is None
        else cache_features(robots, network.eyes, autocast(accelerator.device), show_progress)
    )
    rows = max(1, *(policy.facts["tokens"] for policy in policies))
    size = settings.batch_size or max(8, min(BATCH_SIZES[recipe.reader], int(BATCH_TOKENS / rows)))
    size += -size % accelerator.num_processes
    shares, own = (
        data.shares if isinstance(data, Mixture) else [1.0],
        slice(accelerator.process_index, None, accelerator.num_processes),
    )

    def tensor(parts: Iterable[Array]) -> Tensor:
        return torch.as_tensor(np.concatenate(list(parts))[own], device=accelerator.device)

    def loss(model: nn.Module, rng: np.random.Generator) -> Tensor:
        batches = {i: robots[i].batch(count, rng) for i, count in enumerate(rng.multinomial(size, shares)) if count}
        vectors, _, prompts, chunks, masks = zip(*batches.values(), strict=True)
        images = tensor(caches[i][batch.rows] for i, batch in batches.items()) if caches else None
        tokens = robots[0].tokens(batches[0].rows[own]) if isinstance(robots[0], StoredExamples) else None
        value: Tensor = model(
            Inputs(tensor(vectors), images, list(chain(*prompts))[own]), tensor(chunks), tensor(masks), tokens
        )
        return value

    if isinstance(network.backbone, LanguageBackbone):
        with needs_extra("vla"):
            network.backbone.adapt()
    identity = identify(settings, robots, list(shares), caches, network)
    rate = settings.learning_rate or LEARNING_RATES[recipe.reader]
    loop = Loop(accelerator, network, loss, settings, rate, out, identity)
    run = {
        "loss": loop.run(show_progress),
        "steps": loop.step,
        "seconds": loop.seconds,
        "seed": settings.seed,
        "batch_size": size,
    }
    if isinstance(network.backbone, LanguageBackbone):
        network.backbone.merge()
    network.eval()
    for policy in policies:
        policy.facts["training"] = run
