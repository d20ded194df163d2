"""A trained policy: observations in, chunks in robot units out."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, OutputError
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
    """`seconds` holds how long each stage of the last inference took."""

    def __init__(
        self, pipeline: Pipeline, blueprint: Blueprint, tokenizer: Tokenizer | None, backend: Backend, facts: Tree
    ) -> None:
        self.pipeline, self.blueprint, self.tokenizer, self.backend, self.facts = (
            pipeline,
            blueprint,
            tokenizer,
            backend,
            facts,
        )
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
        }

    def example_observation(self) -> dict[str, Any]:
        """The keys and shapes that this policy reads. Pictures of any size are resized."""
        p, example = self.pipeline, dict[str, Any]()
        if p.state_names:
            example["state"] = np.array(self.facts["example_state"])
        if p.cameras:
            example["images"] = {name: np.full((p.image_size, p.image_size, 3), 128, np.uint8) for name in p.cameras}
        if p.prompts is not None:
            example["prompt"] = self.facts["example_prompt"]
        return example

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Array]:
        """`{"actions": (H, D)}` in robot units.

        The observation may also hold a `seed` or `noise` (H, D), which fixes the sample; and `committed` (steps, D),
        the actions that will run meanwhile, with which the chunk then begins.
        """
        (result,) = self.infer_batch([self.prepare(observation)])
        if isinstance(result, KinelexError):
            raise result
        return {"actions": result}

    def prepare(self, observation: Mapping[str, Any]) -> Observation:
        """Check one observation, for `infer_batch`."""
        return checked(self.pipeline, observation, self._rng)

    def infer_batch(self, observations: Sequence[Observation]) -> list[Array | KinelexError]:
        """For each observation its chunk, or the reason that it has none."""
        outputs, states = self.sample(observations)
        began, slot = time.perf_counter(), self.pipeline.slot
        outputs = outputs[..., : len(self.space)]
        sound: Any = ((outputs >= self._least) & (outputs <= self._most)).all((1, 2))
        usable = outputs if sound.all() else np.where(sound[:, None, None], outputs, self.pipeline.high)
        if self.facts["spells"] and self.tokenizer is not None:
            usable = self.tokenizer.decode(self.tokenizer.encode(usable if slot is None else slot.pad(usable)))
        chunks = self.pipeline.to_robot(usable, states)
        for chunk, observation in zip(chunks, observations, strict=True):
            chunk[: len(observation.committed)] = observation.committed
        self.seconds["to robot units"] = time.perf_counter() - began
        return [
            chunk if ok else self._refusal(output) for chunk, ok, output in zip(chunks, sound, outputs, strict=True)
        ]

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
            "Check the observation's units."
        )
