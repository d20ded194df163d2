"""A trained policy: observations in, chunks in robot units out."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, LimitError, OutputError
from kinelex.base.storage import Tree
from kinelex.models.blueprint import Blueprint
from kinelex.policy.observation import Observation, checked
from kinelex.policy.pipeline import Pipeline
from kinelex.tokenizers import Tokenizer

REACH = 2.0
"""An output this many training ranges beyond the training range is an error, not an action."""


class Backend(Protocol):
    def sample(self, vector: Array, pictures: Array | None, prompts: list[str], noise: Array) -> Array:
        """Normalised chunks (B, H, D)."""

    def tune_threads(self) -> None:
        """Set the process's threads for serving this network. Only call it where the process does nothing else."""

    def state(self) -> Tree:
        """The weights or graphs to store."""


class Policy:
    """A trained network with its transforms and its guard: observations in, commands in robot units out.

    Attributes:
        limits: What every chunk is held to.
        seconds: How long each stage of the last inference took.
    """

    def __init__(
        self, pipeline: Pipeline, blueprint: Blueprint, tokenizer: Tokenizer | None, backend: Backend, facts: Tree
    ) -> None:
        self.pipeline = pipeline
        self.blueprint = blueprint
        self.tokenizer = tokenizer
        self.backend = backend
        self.facts = facts
        self.limits = pipeline.guard.limits(pipeline.space, pipeline.fps, pipeline.state_names)
        self.seconds: dict[str, float] = {}
        self._rng = np.random.default_rng()
        reach = np.where(pipeline.low == pipeline.high, np.inf, REACH * (pipeline.high - pipeline.low))
        self._least, self._most = pipeline.low - reach, pipeline.high + reach

    @property
    def space(self) -> ActionSpace:
        return self.pipeline.space

    @property
    def metadata(self) -> dict[str, Any]:
        """What an executor or a client needs to know, as plain data."""
        p = self.pipeline
        return {
            "recipe": self.blueprint.recipe,
            "fps": p.fps,
            "horizon": p.horizon,
            "execute_steps": p.execute_steps,
            "max_committed": p.max_committed,
            "action_space": msgspec.to_builtins(p.space),
            "state_names": p.state_names,
            "cameras": p.cameras,
            "prompts": p.prompts,
            "guard": p.guard.describe(),
        }

    def example_observation(self) -> dict[str, Any]:
        """A training frame, under the keys that this policy reads. Real pictures may have any size."""
        p, example = self.pipeline, dict[str, Any]()
        if p.state_names:
            example["state"] = np.array(self.facts["example_state"])
        if p.cameras:
            grey = np.full((p.image_size, p.image_size, 3), 128, np.uint8)  # version 1 kept no pictures
            seen = {name: check.example for name, check in p.guard.cameras.items()}
            example["images"] = {name: seen.get(name, grey).copy() for name in p.cameras}
        if self.limits.needs_previous:
            example["previous"] = np.array(self.facts["example_action"])
        if p.prompts is not None:
            example["prompt"] = self.facts["example_prompt"]
        return example

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Array]:
        """The next chunk, within every limit.

        Args:
            observation: What `example_observation()` shows: `state` (S,), `images` by camera and `prompt`. It may
                also hold `previous` (D,), the last command sent, from which the chunk then starts in place of the
                state; `committed` (steps, D), the actions that will run meanwhile, with which it begins; and a
                `seed` or `noise` (H, D), which fixes the sample.

        Returns:
            `actions` (H, D) in robot units; and `limited` (H, 2), true where a position limit, and where a speed
            limit, changed a step.

        Raises:
            KinelexError: If the training data rules the observation out, or no command keeps the limits.
        """
        (result,) = self.infer_batch([self.prepare(observation)])
        if isinstance(result, KinelexError):
            raise result
        return result

    def prepare(self, observation: Mapping[str, Any]) -> Observation:
        """Check one observation, for `infer_batch`."""
        result = checked(self.pipeline, observation, self._rng)
        pictures = {} if result.pictures is None else dict(zip(self.pipeline.cameras, result.pictures, strict=True))
        self.pipeline.guard.check(result.state, pictures)
        return result

    def infer_batch(self, observations: Sequence[Observation]) -> list[dict[str, Array] | KinelexError]:
        """For each observation what `infer` returns, or the reason that there is no chunk."""
        outputs, states = self.sample(observations)
        began = time.perf_counter()
        outputs = outputs[..., : len(self.space)]
        sound: Any = ((outputs >= self._least) & (outputs <= self._most)).all((1, 2))
        usable = outputs if sound.all() else np.where(sound[:, None, None], outputs, self.pipeline.high)
        chunks = self.pipeline.to_robot(usable, states)
        results = [
            self._limited(chunks[row], observation) if sound[row] else self._refusal(outputs[row])
            for row, observation in enumerate(observations)
        ]
        self.seconds["to robot units"] = time.perf_counter() - began
        return results

    def _limited(self, chunk: Array, observation: Observation) -> dict[str, Array] | KinelexError:
        chunk[: len(observation.committed)] = observation.committed
        try:
            commands, changed = self.limits.enforce(chunk, observation.previous, observation.state)
        except LimitError as error:
            return error
        return {"actions": commands, "limited": changed}

    def sample(self, observations: Sequence[Observation]) -> tuple[Array, Array]:
        """The network's raw outputs (B, H, D), and the states (B, S)."""
        began, p = time.perf_counter(), self.pipeline
        states, noise = np.array([o.state for o in observations]), np.array([o.noise for o in observations], np.float32)
        prompts, counts = [o.prompt for o in observations], np.array([len(o.committed) for o in observations])
        committed = np.zeros((len(counts), p.max_committed, p.width))
        for row, observation in enumerate(observations):
            if len(observation.committed):
                committed[row, : counts[row]] = p.to_network(observation.committed[None], states[row, None])
        with np.errstate(over="ignore"):
            vector = p.vector(p.describe(states), prompts, committed, counts)
        pictures = np.stack([np.asarray(o.pictures) for o in observations]) if p.cameras else None
        prepared = time.perf_counter()
        outputs = self.backend.sample(vector, pictures, prompts, noise)
        self.seconds = {"to features": prepared - began, "network": time.perf_counter() - prepared}
        return outputs, states

    def _refusal(self, output: Array) -> KinelexError:
        step, dim = np.argwhere(~((output >= self._least) & (output <= self._most)))[0]
        return OutputError(
            f"The policy's output for {self.space.names[dim]!r} is {output[step, dim]:.3g} normalised, far outside the "
            f"{self.pipeline.low[dim]:.3g} to {self.pipeline.high[dim]:.3g} of its training. "
            "Check the observation, or train for longer."
        )
