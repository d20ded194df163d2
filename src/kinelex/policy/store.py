"""Policies and their ONNX exports on disk, each with known inputs and outputs that are checked on load."""

import msgspec
import numpy as np

from kinelex.actions import ActionSpace, load_space
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, needs_extra, reading
from kinelex.base.storage import Format, PathLike
from kinelex.models.blueprint import Blueprint
from kinelex.policy.facts import Facts
from kinelex.policy.migrations import add_guard, list_transforms
from kinelex.policy.pipeline import Pipeline
from kinelex.policy.policy import Backend, Policy
from kinelex.policy.request import checked
from kinelex.policy.transforms import NormalizeActions
from kinelex.tokenizers import restore_tokenizer

POLICY = Format("policy", [add_guard, list_transforms])
EXPORT = Format("export", POLICY.migrations)
CHECKS = 3
CHECK_TOLERANCE = 2e-3


def save_policy(policy: Policy, folder: PathLike, form: Format = POLICY) -> None:
    """Write one file with the whole pipeline. Another that was there is kept as `*.previous.safetensors`."""
    noise = np.random.default_rng(0).standard_normal((CHECKS, *policy.pipeline.shape))
    tree = {
        "pipeline": policy.pipeline.state(),
        "blueprint": msgspec.to_builtins(policy.blueprint),
        "tokenizer": None if policy.tokenizer is None else policy.tokenizer.state(),
        "facts": msgspec.to_builtins(policy.facts),
        "backend": policy.backend.state(),
        "check": {"noise": noise, "actions": answers(policy, noise)},
    }
    form.save(folder, tree)


def load_policy(
    folder: PathLike,
    *,
    device: str | None = None,
    sampling_steps: int | None = None,
    temperature: float | None = None,
    limits: ActionSpace | PathLike | None = None,
) -> Policy:
    """Load a policy, or an export, which needs no PyTorch. `device` is by default a GPU where there is one.

    `sampling_steps` and `temperature` replace the saved ones; an export's are fixed. `limits` is an action space,
    or its file, whose `low`, `high` and `max_speed` replace the demonstrated limits and tighten the declared ones.
    """
    form = EXPORT if EXPORT.path(folder).exists() and not POLICY.path(folder).exists() else POLICY
    tree = form.load(folder)
    changes = {
        key: value
        for key, value in {"sampling_steps": sampling_steps, "temperature": temperature}.items()
        if value is not None
    }
    if changes and form is EXPORT:
        raise KinelexError(f"An export's sampling is fixed, but got {changes}. Export again with those settings.")
    with reading(form.path(folder)):
        if limits is not None:
            limited = _with_limits(msgspec.convert(tree["pipeline"]["space"], ActionSpace), limits)
            tree["pipeline"]["space"] = msgspec.to_builtins(limited)
        pipeline = Pipeline.restore(tree["pipeline"])
        tokenizer = tree["tokenizer"] and restore_tokenizer(tree["tokenizer"])

        def build(blueprint: Blueprint) -> Policy:
            backend: Backend
            if form is EXPORT:
                with needs_extra("onnx"):
                    from kinelex.policy.onnx_backend import OnnxBackend
                backend = OnnxBackend(tree["backend"], blueprint, tokenizer)
            else:
                with needs_extra("train"):
                    from kinelex.policy.torch_backend import TorchBackend
                backend = TorchBackend.restore(tree["backend"], blueprint, tokenizer, device)
            return Policy(pipeline, blueprint, tokenizer, backend, msgspec.convert(tree["facts"], Facts))

        policy = build(msgspec.convert(tree["blueprint"], Blueprint))
        require_same(policy, tree["check"]["noise"], tree["check"]["actions"], f"The policy in {folder}")
    return build(msgspec.structs.replace(policy.blueprint, **changes)) if changes else policy


def _with_limits(space: ActionSpace, limits: ActionSpace | PathLike) -> ActionSpace:
    """`space` with further limits. What it means stays as it was trained."""
    given = limits if isinstance(limits, ActionSpace) else load_space(limits)
    merged = space.merged(given, "The policy", "the given limits")
    dimensions = [
        msgspec.structs.replace(own, low=new.low, high=new.high, max_speed=new.max_speed)
        for own, new in zip(space.dimensions, merged.dimensions, strict=True)
    ]
    return ActionSpace(dimensions, space.scene)


def require_same(policy: Policy, noise: Array, actions: Array, what: str) -> None:
    """Most answers must match: on another processor, rounding may tip one sampled token."""
    found = answers(policy, noise)
    gaps = (abs(policy.space.difference(found, actions)) / policy.pipeline.find(NormalizeActions).scale).max((1, 2))
    if not np.median(gaps) <= CHECK_TOLERANCE:
        raise KinelexError(
            f"{what} no longer gives its known outputs: they are off by {np.median(gaps):.3g} of a half range. Do not "
            "run it; check the versions of Kinelex and its back end."
        )


def answers(policy: Policy, noise: Array) -> Array:
    """The network's own chunks for the example, before any limit."""
    example, unused = policy.example_observation(), np.random.default_rng(0)
    observations = [checked(policy.pipeline, example | {"noise": draw}, unused) for draw in noise]
    return policy.pipeline.to_robot(*policy.sample(observations))
