"""From a dataset and settings to an untrained policy: its pipeline, tokenizer and network."""

from typing import Any

import numpy as np
import torch

from kinelex.actions import ActionSpace
from kinelex.base.errors import KinelexError, lookup
from kinelex.data import Dataset
from kinelex.models.backbones.pretrained import Pretrained, fetch
from kinelex.models.blueprint import Blueprint
from kinelex.models.network import Network
from kinelex.models.recipes import RECIPES, Recipe
from kinelex.policy import Policy
from kinelex.policy.torch_backend import TorchBackend
from kinelex.tokenizers import Tokenizer, fit_tokenizer
from kinelex.training.examples import Examples, prepare_examples
from kinelex.training.settings import READERS, VISION_MODEL, Settings


def build_policy(data: Dataset, settings: Settings) -> tuple[Policy, Network, Examples]:
    """The policy, the network inside it, and the examples to train that on."""
    recipe = lookup("recipe", settings.recipe, RECIPES)
    if settings.tokenizer and not recipe.tokenizer:
        raise KinelexError(
            f"The recipe {settings.recipe!r} uses no tokenizer, but got {settings.tokenizer!r}. Try the recipe `tokens`."
        )
    horizon = settings.horizon or (data.default_horizon() if is_chunked(settings) else 1)
    examples = prepare_examples(data, settings, horizon, reads_text=recipe.reader is not None)
    tokenizer, tokens = _fit_tokenizer(examples, settings.tokenizer or recipe.tokenizer)
    network, blueprint = _build(examples, settings, recipe, tokenizer)
    facts = {
        "example_state": examples.states[0].tolist(),
        "example_prompt": data.tasks[0],
        "spells": recipe.spells,
        "tokens": tokens,
        "sequential_steps": network.head.sequential_steps(tokens),
    }
    return Policy(examples.pipeline, blueprint, tokenizer, TorchBackend(network), facts), network, examples


def is_chunked(settings: Settings) -> bool:
    """False where the published system predicts one step."""
    recipe = lookup("recipe", settings.recipe, RECIPES)
    return recipe.chunked or settings.tokenizer not in (None, recipe.tokenizer)


def _fit_tokenizer(examples: Examples, name: str | None) -> tuple[Tokenizer | None, float]:
    """The tokenizer, fitted to the network's normalised targets, and its mean length on them."""
    if name is None:
        return None, 0.0
    p = examples.pipeline
    targets = examples.sample(8_000_000 // (p.horizon * len(p.space)) + 1)[1].astype(np.float32)
    whole: dict[str, Any] = {"low": np.minimum(p.low, -1), "high": np.maximum(p.high, 1)} if name == "bins" else {}
    tokenizer = fit_tokenizer(name, targets, normalize="none", space=ActionSpace.named(p.space.names), **whole)
    return tokenizer, float(tokenizer.encode(targets[:: len(targets) // 2000 + 1]).lengths.mean())


def _build(
    examples: Examples, settings: Settings, recipe: Recipe, tokenizer: Tokenizer | None
) -> tuple[Network, Blueprint]:
    p, names = examples.pipeline, {}
    if p.cameras:
        names["vision"] = settings.vision or (recipe.reader is None and settings.backbone) or VISION_MODEL
    elif settings.vision or settings.backbone not in (None, "small"):
        raise KinelexError(
            f"Got the encoder {settings.vision or settings.backbone!r}, but no camera to read. Add --inputs state,images."
        )
    if recipe.reader is not None:
        names[recipe.reader] = settings.backbone or READERS[recipe.reader]
    fetched = {role: fetch(role, name, settings.layers if role == "language" else None) for role, name in names.items()}
    blueprint = Blueprint(
        recipe=settings.recipe,
        horizon=p.horizon,
        dims=len(p.space),
        features=examples.batch(1, np.random.default_rng(0)).vector.shape[1],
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
