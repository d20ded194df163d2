"""A trained policy: observations in, chunks in robot units out."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

from kinelex.actions import ActionSpace
from kinelex.analysis.prediction import Score
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, LimitError, OutputError
from kinelex.base.storage import Tree
from kinelex.models.blueprint import Blueprint
from kinelex.models.observation import Observation
from kinelex.policy.facts import Facts
from kinelex.policy.keys import own_keys
from kinelex.policy.pipeline import Pipeline
from kinelex.policy.request import Request, checked
from kinelex.policy.transforms import Window
from kinelex.tokenizers import Tokenizer

REACH = 2.0
"""An output this many training ranges beyond the training range is an error, not an action."""


class Backend(Protocol):
    def sample(self, observation: Observation[Array], noise: Array) -> Array:
        """Normalised chunks (B, H, D)."""

    def tune_threads(self) -> None:
        """Set the process's threads for serving this network. Only call it where the process does nothing else."""

    def state(self) -> Tree:
        """The weights or graphs to store."""


class Policy:
    """A trained network with its transforms and its guard: observations in, commands in robot units out.

    Attributes:
        facts: How it was trained, on which episodes, and how it scored.
        score: Its whole score, if it was trained just now. `evaluate` gives it again.
        limits: What every chunk is held to.
        seconds: How long each stage of the last inference took.
    """

    def __init__(
        self, pipeline: Pipeline, blueprint: Blueprint, tokenizer: Tokenizer | None, backend: Backend, facts: Facts
    ) -> None:
        self.pipeline = pipeline
        self.blueprint = blueprint
        self.tokenizer = tokenizer
        self.backend = backend
        self.facts = facts
        self.score: Score | None = None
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
            "cameras": list(p.cameras),
            "history": p.history._asdict(),
            "prompts": p.prompts,
            "noise_shape": list(p.shape),
            "guard": p.guard.describe(),
            "split": msgspec.to_builtins(self.facts.split),
        }

    def example_observation(self) -> dict[str, Any]:
        """A training frame, under the keys that this policy reads. Real pictures may have any size."""
        p, example = self.pipeline, dict[str, Any]()
        if p.state_names:
            example["state"] = np.array(self.facts.example_state)
        if p.cameras:
            grey = {name: np.full((*size, 3), 128, np.uint8) for name, size in p.cameras.items()}
            kept = {name: check.example.copy() for name, check in p.guard.cameras.items()}  # version 1 kept none
            example["images"] = grey | kept
        if self.limits.needs_previous:
            example["previous"] = np.array(self.facts.example_action)
        if p.prompts is not None:
            example["prompt"] = self.facts.example_prompt
        return example

    def as_read(self, observation: Mapping[str, Any]) -> Mapping[str, Any]:
        """`observation`, with what it holds under LeRobot's keys also under the policy's own."""
        return own_keys(observation, self.pipeline.state_names, self.pipeline.cameras)

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Array]:
        """The next chunk, within every limit.

        Args:
            observation: What `example_observation()` shows: `state` (S,), `images` by camera and `prompt`; or the
                same under LeRobot's keys. It may also hold `history`, earlier observations from the newest back,
                spaced as `metadata["history"]` says; `previous` (D,), the last command sent, from which the chunk
                then starts in place of the state; `committed` (steps, D), the actions that will run meanwhile, with
                which it begins; and a `seed` or `noise` (H, D), which fixes the sample.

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

    def prepare(self, observation: Mapping[str, Any]) -> Request:
        """Check one observation, for `infer_batch`."""
        request = checked(self.pipeline, observation, self._rng)
        for i in range(1 + request.remembered):
            pictures = {name: frames[i] for name, frames in request.pictures.items() if i < len(frames)}
            self.pipeline.guard.check(request.states[i], pictures)
        return request

    def infer_batch(self, requests: Sequence[Request]) -> list[dict[str, Array] | KinelexError]:
        """For each request what `infer` returns, or the reason that there is no chunk."""
        outputs, states = self.sample(requests)
        began = time.perf_counter()
        outputs = outputs[:, : self.pipeline.horizon, : len(self.space)]
        sound: Any = ((outputs >= self._least) & (outputs <= self._most)).all((1, 2))
        usable = outputs if sound.all() else np.where(sound[:, None, None], outputs, self.pipeline.high)
        chunks = self.pipeline.to_robot(usable, states)
        results = [
            self._limited(chunks[row], request) if sound[row] else self._refusal(outputs[row])
            for row, request in enumerate(requests)
        ]
        self.seconds["to robot units"] = time.perf_counter() - began
        return results

    def _limited(self, chunk: Array, request: Request) -> dict[str, Array] | KinelexError:
        chunk[: len(request.committed)] = request.committed
        try:
            commands, changed = self.limits.enforce(chunk, request.previous, request.state)
        except LimitError as error:
            return error
        return {"actions": commands, "limited": changed}

    def sample(self, requests: Sequence[Request]) -> tuple[Array, Array]:
        """The network's raw outputs (B, H, D), and the states (B, S)."""
        began = time.perf_counter()
        observation = self.observe(requests)
        prepared = time.perf_counter()
        outputs = self.backend.sample(observation, np.array([request.noise for request in requests], np.float32))
        self.seconds = {"to features": prepared - began, "network": time.perf_counter() - prepared}
        return outputs, np.array([request.state for request in requests])

    def observe(self, requests: Sequence[Request]) -> Observation[Array]:
        """What the network is shown of these requests."""
        p = self.pipeline
        states = np.array([request.states for request in requests])
        counts = np.array([len(request.committed) for request in requests])
        committed = np.tile(p.space.identity(), (len(requests), counts.max(), 1))
        for row, request in enumerate(requests):
            committed[row, : counts[row]] = request.committed
        with np.errstate(over="ignore"):
            return p.observe(
                p.to_network(Window(states[:, 0], states, committed, np.ones(committed.shape[:2], bool))),
                remembered=np.array([request.remembered for request in requests]),
                committed=counts,
                prompts=[request.prompt for request in requests],
                images=[np.array([request.pictures[name] for request in requests]) for name in p.cameras],
            )

    def _refusal(self, output: Array) -> KinelexError:
        step, dim = np.argwhere(~((output >= self._least) & (output <= self._most)))[0]
        return OutputError(
            f"The policy's output for {self.space.names[dim]!r} is {output[step, dim]:.3g} normalised, far outside the "
            f"{self.pipeline.low[dim]:.3g} to {self.pipeline.high[dim]:.3g} of its training. "
            "Check the observation, or train for longer."
        )
