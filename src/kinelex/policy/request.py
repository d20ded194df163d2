"""One observation, checked against what a policy reads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kinelex.base.arrays import Array, as_floats, require_finite
from kinelex.base.errors import KinelexError, listing, require_count
from kinelex.data.pictures import resize
from kinelex.policy.keys import own_keys
from kinelex.policy.pipeline import Pipeline

MAX_PROMPT = 2000


class Request(NamedTuple):
    """One observation in robot units, with its pictures at the network's size."""

    states: Array
    """(T, S): the present state, then earlier ones. Those that are not known repeat the earliest that is."""
    pictures: dict[str, Array]
    """By camera, (T, height, width, 3) uint8, in the same order."""
    remembered: int
    """How many of the earlier moments are known."""
    prompt: str
    committed: Array
    """(steps, D)."""
    noise: Array
    """(H * D,)."""
    previous: Array | None
    """(D,): the last command sent, with NaN where it is not known."""

    @property
    def state(self) -> Array:
        return np.asarray(self.states[0])


def checked(pipeline: Pipeline, observation: Mapping[str, Any], rng: np.random.Generator) -> Request:
    """See `Policy.infer` for what an observation holds."""
    dims = len(pipeline.space)
    moments = _moments(observation, pipeline)
    states = np.zeros((1 + pipeline.history.steps, len(pipeline.state_names)))
    for i, moment in enumerate(moments if pipeline.state_names else ()):
        states[i:] = _numbers(moment, "state", states.shape[1:])
    pictures = {}
    for name, size in pipeline.cameras.items():
        pictures[name] = np.empty((pipeline.history.frames, *size, 3), np.uint8)
        for i, moment in enumerate(moments[: pipeline.history.frames]):
            pictures[name][i:] = _picture(moment, name, pipeline)
    observation = moments[0]
    committed = np.zeros((0, dims))
    if observation.get("committed") is not None:
        steps = len(np.atleast_1d(as_floats(observation["committed"], "committed")))
        committed = _numbers(
            observation,
            "committed",
            (require_count(steps, "The number of committed steps", 0, pipeline.max_committed), dims),
        )
    if observation.get("noise") is not None:
        noise = _numbers(observation, "noise", pipeline.shape).ravel()
    else:
        seed = observation.get("seed")
        source = rng if seed is None else np.random.default_rng(require_count(seed, "The seed", 0))
        noise = source.standard_normal(pipeline.shape).ravel()
    previous = None
    if observation.get("previous") is not None:
        previous = as_floats(observation["previous"], "previous").astype(np.float64)
        if previous.shape != (dims,) or np.isinf(previous).any():
            raise KinelexError(f"`previous` must be the last command, {dims} numbers, not {str(previous)[:100]}.")
    prompt = "" if pipeline.prompts is None else _prompt(observation, pipeline.prompts)
    return Request(states, pictures, len(moments) - 1, prompt, committed, noise, previous)


def _moments(observation: Mapping[str, Any], pipeline: Pipeline) -> list[Mapping[str, Any]]:
    """The observation and as much of its history as the policy reads, under the policy's own keys."""
    if not isinstance(observation, Mapping):
        raise KinelexError(
            f"An observation must be a dictionary such as example_observation(), not {type(observation).__name__}."
        )
    history = observation.get("history")
    history = () if history is None else history
    if not isinstance(history, list | tuple) or not all(isinstance(moment, Mapping) for moment in history):
        raise KinelexError(f"`history` must be a list of earlier observations, newest first, not {str(history)[:100]}.")
    moments = [observation, *history[: pipeline.history.steps]]
    return [own_keys(moment, pipeline.state_names, pipeline.cameras) for moment in moments]


def _entry(mapping: Any, key: str, what: str) -> Any:
    if not isinstance(mapping, Mapping) or mapping.get(key) is None:
        has = listing(mapping) if isinstance(mapping, Mapping) else type(mapping).__name__
        raise KinelexError(f"{what} {key!r} is missing; it has: {has[:300]}. See example_observation().")
    return mapping[key]


def _numbers(observation: Mapping[str, Any], key: str, shape: tuple[int, ...]) -> Array:
    values = as_floats(_entry(observation, key, "The observation's"), f"The observation's {key}")
    if values.shape != shape:
        raise KinelexError(f"The observation's {key} must have shape {shape}, not {values.shape}.")
    return require_finite(values, f"The observation's {key}").astype(np.float64, copy=False)


def _picture(observation: Mapping[str, Any], camera: str, pipeline: Pipeline) -> Array:
    picture = _entry(observation.get("images", {}), camera, "In the observation's images, the camera")
    is_bytes = isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.ndim == 3 and picture.size
    if not is_bytes or 3 not in (picture.shape[0], picture.shape[2]):
        found = f"{picture.dtype} {picture.shape}" if isinstance(picture, np.ndarray) else type(picture).__name__
        raise KinelexError(
            f"The image {camera!r} must be a uint8 array in RGB, (height, width, 3) or (3, height, width), not {found}."
        )
    if picture.shape[2] != 3:
        picture = np.ascontiguousarray(picture.transpose(1, 2, 0))
    if (check := pipeline.guard.cameras.get(camera)) is None:
        return resize(picture, pipeline.cameras[camera])
    return check.frame(camera, picture, pipeline.cameras[camera])


def _prompt(observation: Mapping[str, Any], known: list[str]) -> str:
    prompt = _entry(observation, "prompt", "The observation's")
    if not isinstance(prompt, str) or not prompt.strip() or len(prompt) > MAX_PROMPT:
        raise KinelexError(f"The prompt must be text of 1 to {MAX_PROMPT} characters, not {str(prompt)[:60]!r}.")
    if known and prompt not in known:
        raise KinelexError(
            f"This policy knows only its training prompts, not {prompt[:200]!r}. They are: "
            f"{listing(map(repr, known), 5)}."
        )
    return prompt
