"""From datasets and settings to untrained policies: their pipelines, and the tokenizer and network that they share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from kinelex.actions import ActionSpace
from kinelex.base.errors import KinelexError, lookup
from kinelex.data import Dataset
from kinelex.data.mixture import Mixture
from kinelex.models.backbones.pretrained import Pretrained, fetch
from kinelex.models.blueprint import Blueprint, Sight
from kinelex.models.network import Network
from kinelex.models.recipes import RECIPES, Recipe
from kinelex.policy import Policy
from kinelex.policy.facts import Facts
from kinelex.policy.pipeline import Slot
from kinelex.policy.torch_backend import TorchBackend
from kinelex.policy.transforms import NormalizeStates, Pad
from kinelex.tokenizers import TOKENIZERS, Tokenizer, fit_tokenizer
from kinelex.tokenizers.stored import TokenDataset
from kinelex.training.examples import Examples
from kinelex.training.inputs import ChosenInputs, Encoder, choose_inputs, reads_prompt, require_labels
from kinelex.training.prepare import FIT_VALUES, prepare_examples
from kinelex.training.repair import repaired
from kinelex.training.settings import READERS, VISION_MODEL, Settings
from kinelex.training.stored import StoredExamples

SHORT_EPISODE = 1.5
"""In seconds. A chunk of one second would play most of such an episode blind, so it takes a quarter of the episode."""
LEAST_HORIZON = 8


class Untrained(NamedTuple):
    policies: list[Policy]
    """One for each robot."""
    network: Network
    """The one inside them all."""
    robots: list[Examples]


def build_policies(
    data: Dataset | Mixture,
    settings: Settings,
    held_out: Sequence[Sequence[int]] = (),
    *,
    may_change_actions: bool = True,
) -> Untrained:
    """The policies, fitted to all but each robot's `held_out` episodes.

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
    for dataset in datasets:  # on all episodes, so that a message numbers them as the user does
        if reads_prompt(dataset, settings, recipe):
            require_labels(dataset)
    datasets = [
        training_part(dataset, held, settings)
        for dataset, held in zip(datasets, held_out or [()] * len(datasets), strict=True)
    ]
    fetched = _fetch_vision(settings, recipe)
    encoder = Encoder.of(fetched["vision"][0], settings.tune_vision) if fetched else Encoder()
    inputs = [choose_inputs(datasets[0], settings, recipe, encoder)]
    inputs += [choose_inputs(dataset, settings, recipe, encoder, like=inputs[0]) for dataset in datasets[1:]]
    if fetched and not inputs[0].cameras:
        raise KinelexError(
            f"Got the encoder {settings.vision or settings.backbone!r}, but no camera to read. "
            "Add --inputs state,images."
        )
    if recipe.reader is not None:
        layers = settings.layers if recipe.reader == "language" else None
        fetched[recipe.reader] = fetch(recipe.reader, settings.backbone or READERS[recipe.reader], layers)
    robots, tokenizer = _examples(datasets, inputs, mixture.shares, settings, recipe)
    blueprint = _blueprint(robots[0], settings, recipe, encoder, {role: pair[0] for role, pair in fetched.items()})
    torch.manual_seed(settings.seed)
    network = Network(blueprint, tokenizer)
    for part in network.modules():
        if isinstance(part, Pretrained):
            part.model.load_state_dict(fetched[part.role][1])
    if settings.tokens and (isinstance(data, Mixture) or network.head.representation == "continuous"):
        raise KinelexError(
            f"Stored ids train a plain token head on one dataset, not {settings.recipe!r}. "
            "Use the recipe `tokens` or `openvla`."
        )
    return Untrained([wrap(network, tokenizer, examples) for examples in robots], network, robots)


def training_part(data: Dataset, held_out: Sequence[int], settings: Settings) -> Dataset:
    """The episodes to learn from, at the rate to learn at."""
    kept = data.select(sorted(set(range(len(data.episode_ends))) - set(held_out)))
    return kept if settings.resample is None else kept.resample(settings.resample)


def wrap(network: Network, tokenizer: Tokenizer | None, examples: Examples) -> Policy:
    """The policy that runs `network` for the robot of these examples."""
    head, tokens = network.head, 0.0
    if tokenizer is not None and head.learns_ids:
        tokens = float(tokenizer.encode(examples.batch(1000, np.random.default_rng(0)).chunk).lengths.mean())
    facts = Facts(
        example_state=examples.moments.states[0].tolist(),
        example_action=examples.data.actions[0].tolist(),
        example_prompt=examples.data.tasks[0],
        representation=head.representation,
        tokens=tokens,
        sequential_steps=head.sequential_steps(tokens),
    )
    return Policy(examples.pipeline, head.blueprint, tokenizer, TorchBackend(network), facts)


def is_chunked(settings: Settings) -> bool:
    """False where the published system predicts one step."""
    recipe = lookup("recipe", settings.recipe, RECIPES)
    return recipe.chunked or settings.tokenizer not in (None, recipe.tokenizer)


def _fetch_vision(settings: Settings, recipe: Recipe) -> dict[str, Any]:
    """The pretrained image encoder's description and weights under its role, or nothing for the small one."""
    name = settings.vision
    if name is None and recipe.reader is None:
        name = settings.backbone
    if name is None and (recipe.reader is not None or settings.tune_vision):
        name = VISION_MODEL
    return {} if name in (None, "small") else {"vision": fetch("vision", str(name))}


def _examples(
    datasets: list[Dataset], inputs: list[ChosenInputs], shares: Any, settings: Settings, recipe: Recipe
) -> tuple[list[Examples], Tokenizer | None]:
    if settings.tokens:
        stored = TokenDataset(settings.tokens)
        chunks = datasets[0].chunks(stored.tokenizer.horizon)
        plain = prepare_examples(datasets[0], settings, inputs[0], chunks.horizon, chunks=chunks)
        read = StoredExamples(plain.moments, plain.pipeline, stored)
        return [read], read.tokenizer()
    horizon = settings.horizon or (_default_horizon(datasets[0]) if is_chunked(settings) else 1)
    robots = [prepare_examples(data, settings, chosen, horizon) for data, chosen in zip(datasets, inputs, strict=True)]
    robots = _assign_slots(robots) if len(robots) > 1 else robots
    name = settings.tokenizer or recipe.tokenizer
    return robots, None if name is None else _fit_tokenizer(name, robots, shares)


def _default_horizon(data: Dataset) -> int:
    second, typical = data.default_horizon(), int(np.median(data.episode_lengths))
    return second if typical >= SHORT_EPISODE * second else min(second, max(typical // 4, LEAST_HORIZON))


def _assign_slots(robots: list[Examples]) -> list[Examples]:
    """Give each robot its place in a network as wide as the widest."""
    pipelines = [examples.pipeline for examples in robots]
    state_width = max(len(p.find(NormalizeStates).scale) for p in pipelines)
    prompts = max(len(p.prompts or ()) for p in pipelines)
    dims = max(len(p.space) for p in pipelines)
    placed = [
        replace(
            p, slot=Slot(i, len(robots), prompts, dims), transforms=[*p.transforms, Pad(p.space, state_width, dims)]
        )
        for i, p in enumerate(pipelines)
    ]
    return [replace(examples, pipeline=p) for examples, p in zip(robots, placed, strict=True)]


def _fit_tokenizer(name: str, robots: list[Examples], shares: Any) -> Tokenizer:
    """Fitted to the network's normalised targets."""
    p = robots[0].pipeline
    parts = [
        e.pipeline.to_network(e.moments.sample(int(share * FIT_VALUES / (p.horizon * p.width)) + 1)).actions
        for e, share in zip(robots, shares, strict=True)
    ]
    targets = np.concatenate(parts, dtype=np.float32)
    options = lookup("tokenizer", name, TOKENIZERS).covering(targets)
    space = None if p.slot else ActionSpace.named(p.space.names)
    return fit_tokenizer(name, targets, normalize="none", space=space, **options)


def _blueprint(
    examples: Examples, settings: Settings, recipe: Recipe, encoder: Encoder, pretrained: dict[str, Any]
) -> Blueprint:
    p = examples.pipeline
    numbers = examples.batch(1, np.random.default_rng(0)).observation.numbers()
    sight = Sight(encoder=encoder.kind, sizes=list(p.cameras.values()), frames=p.history.frames)
    return Blueprint(
        recipe=settings.recipe,
        backbone=recipe.backbone,
        head=recipe.head,
        horizon=p.horizon,
        dims=p.width,
        features=sum(values.size for values in numbers.values()),
        sight=sight if p.cameras else None,
        width=settings.width or recipe.width,
        depth=settings.depth,
        sampling_steps=settings.sampling_steps,
        temperature=1.0 if settings.temperature is None else settings.temperature,
        pretrained=pretrained,
    )
