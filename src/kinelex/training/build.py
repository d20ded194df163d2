"""From datasets and settings to untrained policies: their pipelines, and the tokenizer and network that they share."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kinelex.actions import ActionSpace
from kinelex.base.errors import KinelexError, listing, lookup
from kinelex.data import Dataset
from kinelex.data.mixture import Mixture
from kinelex.models.backbones.pretrained import Pretrained, fetch
from kinelex.models.blueprint import Blueprint
from kinelex.models.heads import TokenHead
from kinelex.models.network import Network
from kinelex.models.recipes import RECIPES, Recipe
from kinelex.policy import Policy
from kinelex.policy.slot import Slot
from kinelex.policy.torch_backend import TorchBackend
from kinelex.tokenizers import Tokenizer, fit_tokenizer
from kinelex.tokenizers.stored import TokenDataset
from kinelex.training.examples import Examples, prepare_examples
from kinelex.training.repair import repaired
from kinelex.training.settings import READERS, VISION_MODEL, Settings
from kinelex.training.stored import StoredExamples

FIT_VALUES = 8_000_000


def build_policies(
    data: Dataset | Mixture, settings: Settings, *, may_change_actions: bool = True
) -> tuple[list[Policy], Network, list[Examples]]:
    """For each robot a policy; the network inside them all; and for each robot the examples to train that on.

    A caller that brings its own batches cannot have their actions repaired, and says so with `may_change_actions`.
    """
    recipe = lookup("recipe", settings.recipe, RECIPES)
    mixture = data if isinstance(data, Mixture) else Mixture({"robot": data})
    datasets = [
        repaired(dataset, settings.ignore, may_change_actions=may_change_actions and not settings.tokens)
        for dataset in mixture.datasets.values()
    ]
    if (given := settings.tokenizer or settings.tokens) and not recipe.tokenizer:
        raise KinelexError(
            f"The recipe {settings.recipe!r} uses no tokenizer, but got {given!r}. Try the recipe `tokens`."
        )
    first, reads_text = datasets[0], recipe.reader is not None
    tokenizer: Tokenizer | None
    if settings.tokens:
        stored = TokenDataset(settings.tokens)
        plain = prepare_examples(first, settings, stored.tokenizer.horizon, reads_text, relative=False)
        read = StoredExamples(first, plain.pipeline, plain.state_noise, stored)
        robots, tokenizer = list[Examples]([read]), read.tokenizer()
    else:
        horizon = settings.horizon or (first.default_horizon() if is_chunked(settings) else 1)
        robots = _seated([prepare_examples(d, settings, horizon, reads_text) for d in datasets])
        tokenizer = _fit_tokenizer(robots, mixture, settings.tokenizer or recipe.tokenizer)
    network, blueprint = _build(robots, settings, recipe, tokenizer)
    if settings.tokens and (isinstance(data, Mixture) or not isinstance(network.head, TokenHead)):
        raise KinelexError(
            f"Stored ids train a plain token head on one dataset, not {settings.recipe!r}. "
            "Use the recipe `tokens` or `openvla`."
        )
    policies = []
    trains_ids = any(isinstance(part, TokenHead) for part in network.head.modules())
    for examples in robots:
        tokens = 0.0
        if tokenizer is not None and trains_ids:
            tokens = float(tokenizer.encode(examples.batch(1000, np.random.default_rng(0)).chunk).lengths.mean())
        facts = {
            "example_state": examples.states[0].tolist(),
            "example_prompt": examples.data.tasks[0],
            "example_action": examples.data.actions[0].tolist(),
            "representation": network.head.representation,
            "tokens": tokens,
            "sequential_steps": network.head.sequential_steps(tokens),
        }
        policies.append(Policy(examples.pipeline, blueprint, tokenizer, TorchBackend(network), facts))
    return policies, network, robots


def is_chunked(settings: Settings) -> bool:
    """False where the published system predicts one step."""
    recipe = lookup("recipe", settings.recipe, RECIPES)
    return recipe.chunked or settings.tokenizer not in (None, recipe.tokenizer)


def _seated(robots: list[Examples]) -> list[Examples]:
    """Give each of several robots its slot in a network as wide as the widest."""
    pipelines = [examples.pipeline for examples in robots]
    if len(robots) == 1:
        return robots
    if len(counts := {len(p.cameras) for p in pipelines}) > 1:
        raise KinelexError(
            f"The robots of a mixture must read equally many cameras, not {listing(counts)}. Choose them with inputs=."
        )
    widths = max(len(p.features.scale) + len(p.prompts or ()) for p in pipelines), max(len(p.space) for p in pipelines)
    return [replace(e, pipeline=replace(e.pipeline, slot=Slot(i, len(robots), *widths))) for i, e in enumerate(robots)]


def _fit_tokenizer(robots: list[Examples], mixture: Mixture, name: str | None) -> Tokenizer | None:
    """Fitted to the network's normalised targets."""
    if name is None:
        return None
    p = robots[0].pipeline
    parts = [
        e.sample(int(share * FIT_VALUES / (p.horizon * p.width)) + 1)[1]
        for e, share in zip(robots, mixture.shares, strict=True)
    ]
    targets = np.concatenate(parts, dtype=np.float32)
    whole: dict[str, Any] = (
        {"low": np.minimum(targets.min((0, 1)), -1), "high": np.maximum(targets.max((0, 1)), 1)}
        if name == "bins"
        else {}
    )
    return fit_tokenizer(
        name, targets, normalize="none", space=None if p.slot else ActionSpace.named(p.space.names), **whole
    )


def _build(
    robots: list[Examples], settings: Settings, recipe: Recipe, tokenizer: Tokenizer | None
) -> tuple[Network, Blueprint]:
    p, names = robots[0].pipeline, {}
    if p.cameras:
        names["vision"] = settings.vision or (recipe.reader is None and settings.backbone) or VISION_MODEL
    elif settings.vision or settings.backbone not in (None, "small"):
        raise KinelexError(
            f"Got the encoder {settings.vision or settings.backbone!r}, but no camera to read. "
            "Add --inputs state,images."
        )
    if recipe.reader is not None:
        names[recipe.reader] = settings.backbone or READERS[recipe.reader]
    fetched = {role: fetch(role, name, settings.layers if role == "language" else None) for role, name in names.items()}
    blueprint = Blueprint(
        recipe=settings.recipe,
        horizon=p.horizon,
        dims=p.width,
        mixed=p.slot is not None,
        features=robots[0].batch(1, np.random.default_rng(0)).vector.shape[1],
        cameras=len(p.cameras),
        width=settings.width,
        depth=settings.depth,
        sampling_steps=settings.sampling_steps,
        temperature=1.0 if settings.temperature is None else settings.temperature,
        pretrained={role: description for role, (description, _) in fetched.items()},
    )
    torch.manual_seed(settings.seed)
    network = Network(blueprint, tokenizer)
    for part in network.modules():
        if isinstance(part, Pretrained):
            part.model.load_state_dict(fetched[part.role][1])
    return network, blueprint
