"""From datasets and settings to untrained policies: their pipelines, and the tokenizer and network that they share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kinelex.base.errors import KinelexError, lookup
from kinelex.data import Dataset
from kinelex.data.mixture import Mixture
from kinelex.models.backbones.pretrained import Pretrained, fetch
from kinelex.models.blueprint import Blueprint, Sight
from kinelex.models.network import Network
from kinelex.models.recipes import RECIPES, Recipe
from kinelex.policy import Policy
from kinelex.policy.facts import Facts
from kinelex.policy.pipeline import Pipeline, Slot
from kinelex.policy.torch_backend import TorchBackend
from kinelex.policy.transforms import NormalizeStates, Pad
from kinelex.tokenizers import TOKENIZERS, Tokenizer, load_tokenizer
from kinelex.tokenizers.registry import serves_any_shape
from kinelex.tokenizers.stored import TokenDataset
from kinelex.training.examples import Examples
from kinelex.training.inputs import ChosenInputs, Encoder, choose_inputs, reads_prompt, require_labels
from kinelex.training.prepare import prepare_examples
from kinelex.training.repair import repaired
from kinelex.training.settings import READERS, VISION_MODEL, Settings
from kinelex.training.stored import SpeltExamples, StoredExamples
from kinelex.training.tokenizers import anchors_of, in_network_units, require_spellable, require_suited, tokenizers_for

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
    robots, tokenizers = _examples(datasets, inputs, mixture.shares, settings, recipe)
    blueprint = _blueprint(robots[0], settings, recipe, encoder, {role: pair[0] for role, pair in fetched.items()})
    torch.manual_seed(settings.seed)
    network = Network(blueprint, tokenizers[0])
    for part in network.modules():
        if isinstance(part, Pretrained):
            part.model.load_state_dict(fetched[part.role][1])
    if settings.tokens and network.head.representation == "continuous":
        raise KinelexError(
            f"Stored ids train a plain token head, not {settings.recipe!r}. Use the recipe `tokens` or `openvla`."
        )
    policies = [wrap(network, own, examples) for own, examples in zip(tokenizers, robots, strict=True)]
    return Untrained(policies, network, robots)


def training_part(data: Dataset, held_out: Sequence[int], settings: Settings) -> Dataset:
    """The episodes to learn from, at the rate to learn at."""
    kept = data.select(sorted(set(range(len(data.episode_ends))) - set(held_out)))
    return kept if settings.resample is None else kept.resample(settings.resample)


def wrap(network: Network, tokenizer: Tokenizer | None, examples: Examples) -> Policy:
    """The policy that runs `network` for the robot of these examples."""
    head, tokens = network.head, 0.0
    if tokenizer is not None and head.learns_ids:
        chunks = examples.batch(1000, np.random.default_rng(0)).chunk[:, : tokenizer.horizon, : tokenizer.dims]
        tokens = float(tokenizer.encode(chunks).lengths.mean())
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
) -> tuple[list[Examples], Sequence[Tokenizer | None]]:
    """Each robot's examples, and the tokenizer of its normalised targets."""
    name = settings.tokenizer or recipe.tokenizer
    if settings.tokens or is_fitted(name):
        if len(datasets) > 1:
            raise KinelexError(f"{settings.tokens or name} serves one robot. For a mixture, name a kind of tokenizer.")
        examples, tokenizer = _examples_as_fitted(datasets[0], inputs[0], settings)
        return [examples], [tokenizer]
    robots = [
        prepare_examples(data, settings, chosen, settings.horizon or _default_horizon(data, settings))
        for data, chosen in zip(datasets, inputs, strict=True)
    ]
    robots = _assign_slots(robots) if len(robots) > 1 else robots
    if name is None:
        return robots, [None] * len(robots)
    tokenizers = tokenizers_for(name, robots, shares, recipe.rmse)
    spelt = [SpeltExamples(e.moments, e.pipeline, own) for e, own in zip(robots, tokenizers, strict=True)]
    return robots if recipe.rmse else [*spelt], tokenizers


def is_fitted(name: str | None) -> bool:
    """Whether `name` is the folder of a tokenizer that was fitted to a robot. An unknown name is refused."""
    if name is None or name in TOKENIZERS or serves_any_shape(name):
        return False
    if not Path(name).exists():
        lookup("tokenizer (or folder)", name, TOKENIZERS)
    return True


def _examples_as_fitted(data: Dataset, inputs: ChosenInputs, settings: Settings) -> tuple[Examples, Tokenizer]:
    """Examples with the horizon and the anchors of the user's tokenizer, or of their stored ids."""
    stored = TokenDataset(settings.tokens) if settings.tokens else None
    given = load_tokenizer(str(settings.tokenizer), horizon=settings.horizon) if stored is None else stored.tokenizer
    require_suited(given, data, data.name)
    if given.anchors is not None and not inputs.state_names:
        raise KinelexError(
            "The tokenizer codes relative to the state, which the policy would not read. Add it to --inputs."
        )
    chunks = None if stored is None else data.chunks(given.horizon)
    plain = prepare_examples(data, settings, inputs, given.horizon, chunks=chunks, anchors=anchors_of(given))
    tokenizer = in_network_units(given, plain.pipeline)
    if stored is not None:
        return StoredExamples(plain.moments, plain.pipeline, stored), tokenizer
    require_spellable(tokenizer, plain, "Fit it to this data, or name a kind of tokenizer.")
    return SpeltExamples(plain.moments, plain.pipeline, tokenizer), tokenizer


def _default_horizon(data: Dataset, settings: Settings) -> int:
    if not is_chunked(settings):
        return 1
    second, typical = data.default_horizon(), int(np.median(data.episode_lengths))
    return second if typical >= SHORT_EPISODE * second else min(second, max(typical // 4, LEAST_HORIZON))


def _assign_slots(robots: list[Examples]) -> list[Examples]:
    """Give each robot its place in a network as wide as the widest."""
    pipelines = [examples.pipeline for examples in robots]
    state_width = max(len(p.find(NormalizeStates).scale) for p in pipelines)
    prompts = max(len(p.prompts or ()) for p in pipelines)
    dims = max(len(p.space) for p in pipelines)
    horizon = max(p.horizon for p in pipelines)

    def placed(robot: int, p: Pipeline) -> Pipeline:
        transforms = [*p.transforms, Pad(p.space, state_width, dims, horizon - p.horizon)]
        return replace(p, slot=Slot(robot, len(robots), prompts, dims, horizon), transforms=transforms)

    return [replace(examples, pipeline=placed(i, examples.pipeline)) for i, examples in enumerate(robots)]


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
        horizon=p.shape[0],
        dims=p.width,
        features=sum(values.size for values in numbers.values()),
        sight=sight if p.cameras else None,
        width=settings.width or recipe.width,
        depth=settings.depth or recipe.depth,
        sampling_steps=settings.sampling_steps,
        temperature=recipe.temperature if settings.temperature is None else settings.temperature,
        pretrained=pretrained,
    )
