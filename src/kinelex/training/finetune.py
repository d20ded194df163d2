"""A saved policy as the start of a new run."""

from collections.abc import Sequence
from dataclasses import replace

from kinelex.base.errors import KinelexError, listing, lookup, same_rate
from kinelex.data import Dataset
from kinelex.guard.camera import CameraCheck
from kinelex.policy import Policy
from kinelex.policy.pipeline import Pipeline
from kinelex.policy.torch_backend import TorchBackend
from kinelex.training.build import Untrained, training_part, wrap
from kinelex.training.inputs import ChosenInputs, Encoder, require_labels
from kinelex.training.prepare import prepare_examples
from kinelex.training.repair import repaired
from kinelex.training.settings import Settings
from kinelex.training.tokenizers import require_spellable

KEPT = (
    *("recipe", "tokenizer", "tokens", "backbone", "vision", "tune_vision", "inputs", "history", "image_history"),
    *("horizon", "sampling_steps", "temperature", "width", "depth", "image_size", "layers"),
)
"""The settings that the saved policy decides."""


def continue_policy(saved: Policy, data: Dataset, settings: Settings, held_out: Sequence[int]) -> Untrained:
    """`saved`'s network, with a guard fitted to `data`. Declared limits are kept."""
    p, defaults = saved.pipeline, Settings()
    if not isinstance(saved.backend, TorchBackend) or p.slot is not None:
        raise KinelexError(f"{settings.init} is an export or part of a mixture. Fine-tune one robot's own policy.")
    changed = [name for name in KEPT if getattr(settings, name) != getattr(defaults, name)]
    if changed := [name for name in changed if getattr(settings, name) != getattr(saved.blueprint, name, None)]:
        raise KinelexError(f"A fine-tuned policy keeps its {listing(changed)}. Leave those options out, or --init.")
    data = repaired(data, settings.ignore)
    if p.prompts is not None:
        require_labels(data)
    data = training_part(data, held_out, settings)
    data.space = p.space.merged(data.space, f"The policy in {settings.init}", data.name)
    _require_same_robot(p, data)
    b = saved.blueprint
    encoder = Encoder()
    if b.sight is not None and "vision" in b.pretrained:
        encoder = Encoder.of(b.pretrained["vision"], b.sight.encoder == "tuned")
    checks = {name: CameraCheck.fit(data, name, size) for name, size in p.cameras.items()}
    inputs = ChosenInputs(p.state_names, checks, p.prompts, p.history, encoder)
    settings = replace(settings, execute_steps=settings.execute_steps or p.execute_steps)
    examples = prepare_examples(data, settings, inputs, p.horizon, earlier=p)
    if saved.tokenizer is not None:
        require_spellable(saved.tokenizer, examples, "Train without --init.")
    return Untrained([wrap(saved.backend.network, saved.tokenizer, examples)], saved.backend.network, [examples])


def _require_same_robot(p: Pipeline, data: Dataset) -> None:
    if not same_rate(p.fps, data.rate()):
        raise KinelexError(
            f"The policy runs at {p.fps:g} Hz, but {data.name} at {data.fps:g}. Add --resample {p.fps:g}."
        )
    if p.state_names and p.state_names != data.state_names:
        raise KinelexError(
            f"The policy reads the state {listing(p.state_names)}, but {data.name} has {listing(data.state_names)}. "
            "Choose the same columns with --state."
        )
    if data.space.scene != p.space.scene:
        raise KinelexError(f"{data.name} declares a scene that the policy was not trained in. Train without --init.")
    for camera in p.cameras:
        lookup(f"camera of {data.name}", camera, data.cameras)
    known = p.prompts or data.distinct_tasks[: 1 if p.prompts is None else None]
    if new := [task for task in data.distinct_tasks if task not in known]:
        raise KinelexError(
            f"The policy cannot tell apart these prompts of {data.name}: {listing(map(repr, new), 3)}. Train without "
            "--init, or fine-tune a recipe that reads text."
        )
