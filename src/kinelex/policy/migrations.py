"""Stored policies and exports, from each released version to the next."""

import msgspec
import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.storage import Tree
from kinelex.guard import Guard
from kinelex.guard.envelope import RANGE_MARGIN, Envelope
from kinelex.guard.state import Column, StateCheck
from kinelex.models.observation import Observation

DEVIATIONS = 10
"""Version 1 kept only each state column's mean and deviation. A rare switch lies about this many from its mean."""
PARTS = {
    "regression": ("small", "squared"),
    "l1": ("small", "l1"),
    "act": ("small", "l1"),  # an MLP, whose latent was zero at run time
    "bins": ("small", "softmax"),
    "fast": ("small", "softmax"),
    "tokens": ("small", "softmax"),
    "parallel": ("small", "parallel"),
    "cascade": ("small", "codewords"),
    "diffusion": ("small", "mlp-diffusion"),
    "flow": ("small", "flow"),
    "hybrid": ("small", "hybrid"),
    "rt1": ("film", "parallel"),
    "openvla": ("language", "next-token"),
    "oft": ("language", "placeholders"),
    "pi0": ("language", "expert"),
    "insulated": ("language", "insulated"),
}
"""The backbone and head that each recipe meant, up to version 2."""


def add_guard(tree: Tree) -> Tree:
    """Version 1 to 2: as much of a guard as the stored statistics give. They hold no speeds and no pictures."""
    pipeline, facts = tree["pipeline"], tree["facts"]
    space = msgspec.convert(pipeline["space"], ActionSpace)
    guard = Guard(
        envelopes=[_envelope(pipeline, space, i) for i in range(len(space))],
        spelling={"middle": _middles(pipeline, space, facts["example_state"])},
        states=_states(pipeline),
    )
    writes_tokens = tree["blueprint"]["recipe"] not in ("cascade", "hybrid", "insulated") and tree["tokenizer"]
    facts["representation"] = tree["tokenizer"]["name"] if writes_tokens else "continuous"
    facts["example_action"] = tree["check"]["actions"][0, 0].tolist()
    del facts["spells"]
    pipeline |= {"guard": guard.state(), "parked": None}
    return tree


def list_transforms(tree: Tree) -> Tree:
    """Version 2 to 3: the pipeline's fixed fields as a list of transforms, and the recipe as its parts."""
    pipeline, blueprint = tree["pipeline"], tree["blueprint"]
    transforms = _transforms(pipeline)
    if pipeline["slot"] is not None:  # prompts were padded together with the state
        robot, robots, features, dims = pipeline["slot"]
        own = len(pipeline["features"]["scale"])
        transforms.append({"kind": "pad", "state_width": own, "dims": dims})
        pipeline["slot"] = [robot, robots, features - own, dims]
    size = [pipeline["image_size"]] * 2
    for name in "image_size", "anchors", "goal", "features", "targets", "parked":
        del pipeline[name]
    pipeline["cameras"] = [[name, size] for name in pipeline["cameras"]]
    pipeline["history"] = [0, 1, False]
    pipeline["transforms"] = {str(i): transform for i, transform in enumerate(transforms)}
    recipe, cameras = blueprint["recipe"], blueprint.pop("cameras")
    blueprint["backbone"], blueprint["head"] = PARTS.get(recipe, ("small", f"registered {recipe}"))
    blueprint["sight"] = {"encoder": "frozen", "sizes": [size] * cameras} if cameras else None
    if "main" not in tree["backend"]:
        tree["backend"] = _weights(tree["backend"], blueprint)
    return tree


def packed_inputs(observation: Observation[Array]) -> dict[str, Array]:
    """What a graph exported up to version 2 takes. Changing the graph itself would need more than ONNX Runtime."""
    numbers = [values.reshape(len(values), -1) for values in observation.numbers().values()]
    pictures = {"pictures": np.concatenate(observation.images, 1)} if observation.images else {}
    return {"vector": np.concatenate(numbers, 1), **pictures}


def _transforms(pipeline: Tree) -> list[Tree]:
    space, guard = msgspec.convert(pipeline["space"], ActionSpace), Guard.restore(pipeline["guard"])
    transforms: list[Tree] = []
    if pipeline["parked"] is not None:
        transforms.append({"kind": "park", "values": pipeline["parked"]})
    if space.circles:
        measured = [envelope.state for envelope in guard.envelopes]
        transforms.append({"kind": "respell", "spelling": guard.spelling, "measured": measured})
    if any(column is not None for column in pipeline["anchors"]):
        transforms.append({"kind": "relative", "columns": pipeline["anchors"]})
    if pipeline["goal"] is not None:
        transforms.append({"kind": "object frame", "goal": pipeline["goal"]})
    for kind, name in ("normalize states", "features"), ("normalize actions", "targets"):
        transforms.append({"kind": kind, "offset": pipeline[name]["offset"], "scale": pipeline[name]["scale"]})
    return transforms


def _weights(old: Tree, blueprint: Tree) -> Tree:
    renamed = {"eyes.": "vision."}
    if blueprint["backbone"] == "small":
        renamed["backbone.patches."] = "backbone.summary."
    training_only = ("head.encoder.", "head.style.") if blueprint["recipe"] == "act" else ()
    weights = {name: values for name, values in old.items() if not name.startswith(training_only)}
    for before, after in renamed.items():
        weights = {after + n.removeprefix(before) if n.startswith(before) else n: v for n, v in weights.items()}
    if "vision.mean" in weights:
        cameras, _, channels = weights["vision.mean"].shape
        weights["vision.mean"] = weights["vision.mean"].transpose(0, 2, 1).reshape(cameras, channels, 4, 4).copy()
        weights["vision.spread"] = weights["vision.spread"].ravel()
    return weights


def _envelope(pipeline: Tree, space: ActionSpace, i: int) -> Envelope:
    """The targets' extremes bound a dimension that was learnt as it is recorded."""
    dimension, anchor = space.dimensions[i], pipeline["anchors"][i]
    if anchor is not None or dimension.period or dimension.rotation:
        return Envelope(state=anchor)
    offset, scale = pipeline["targets"]["offset"][i], pipeline["targets"]["scale"][i]
    low, high = (float(offset + scale * pipeline[edge][i]) for edge in ("low", "high"))
    if i in space.rates():
        low, high = min(low, 0), max(high, 0)
    return Envelope(low - RANGE_MARGIN * (high - low), high + RANGE_MARGIN * (high - low))


def _middles(pipeline: Tree, space: ActionSpace, example_state: list[float]) -> Array:
    """Angles were answered around zero. A usual value past half a period proves that the data starts at zero."""
    periods, usual = space.values("period"), pipeline["targets"]["offset"].copy()
    for i, anchor in enumerate(pipeline["anchors"]):
        if anchor is not None:
            usual[i] = max(
                example_state[anchor], 0 if pipeline["goal"] is not None else pipeline["features"]["offset"][anchor]
            )
    return np.where(usual > periods / 2, periods / 2, 0 * periods)


def _states(pipeline: Tree) -> StateCheck | None:
    if not pipeline["state_names"] or pipeline["goal"] is not None:  # a scene's statistics are in its object's frame
        return None
    means, reaches = pipeline["features"]["offset"], DEVIATIONS * pipeline["features"]["scale"]
    rows = zip(pipeline["state_names"], means.tolist(), reaches.tolist(), strict=True)
    return StateCheck([Column(name, mean - reach, mean + reach, reach) for name, mean, reach in rows])
