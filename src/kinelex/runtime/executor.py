"""One action a tick, from a policy that gives chunks."""

import copy
import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
import numpy as np

from kinelex.actions import ActionSpace
from kinelex.actions.relative import state_columns
from kinelex.base.arrays import Array, as_floats, require_finite
from kinelex.base.errors import KinelexError, lookup, require_count, require_positive
from kinelex.runtime.limits import Limits


class ChunkPolicy(Protocol):
    """Anything with `infer`. A `metadata` dictionary, if it has one, supplies the executor's defaults."""

    def infer(self, observation: Any, /) -> Mapping[str, Any]: ...


class StarvedError(KinelexError):
    """The chunk ran out before the next one came."""


@dataclass
class Counts:
    ticks: int = 0
    chunks: int = 0
    starved: int = 0
    """Ticks on which no action was ready."""
    position_limited: int = 0
    speed_limited: int = 0
    largest_jump: float = 0.0
    """At a change of chunk, the most that an action differed from what the old chunk planned, in robot units."""


class _Chunk(NamedTuple):
    tick: int
    """When its observation was made: `actions[i]` belongs to `tick + i`, however late the chunk arrives."""
    actions: Array


class Executor:
    """Call `step(observation)` once a control tick.

    Args:
        realtime: Infer in the background. Only the first step after a reset waits.
        execute_steps: Ticks between inferences; by default the policy's saved setting.
        ensemble: Average all chunks that cover a tick, weighted `exp(-ensemble * i)` from the oldest. ACT uses 0.01.
            It can land between modes.
        on_starved: If no action is ready: "raise"; "wait" for the chunk; or "hold" targets and stop deltas.
        smooth: In real time, make each chunk continue the steps that run while it is inferred.
        simulated_delay: Real time on a simulated clock: each inference takes this many seconds.
        fps, space: For a policy that does not state its own.
    """

    def __init__(
        self,
        policy: ChunkPolicy,
        *,
        realtime: bool = False,
        execute_steps: int | None = None,
        ensemble: float | None = None,
        on_starved: Literal["raise", "wait", "hold"] = "raise",
        smooth: bool = True,
        simulated_delay: float | Callable[[], float] | None = None,
        fps: float | None = None,
        space: ActionSpace | None = None,
    ) -> None:
        self.policy, self.realtime, self.ensemble = policy, realtime or simulated_delay is not None, ensemble
        self._metadata = known = getattr(policy, "metadata", {})
        self.on_starved = lookup("on_starved", on_starved, {choice: choice for choice in ("raise", "wait", "hold")})
        self.execute_steps = (
            known.get("execute_steps")
            if execute_steps is None
            else require_count(execute_steps, "execute_steps", most=known.get("horizon", math.inf))
        )
        self.space = (
            msgspec.convert(known["action_space"], ActionSpace) if space is None and "action_space" in known else space
        )
        self.fps = known.get("fps") if fps is None else require_positive(fps, "fps")
        if self.fps is None and (simulated_delay is not None or self.space is not None):
            raise KinelexError("This policy does not state its control rate. Give fps=.")
        if on_starved == "hold" and (self.space is None or self.space.columns(None)):
            raise KinelexError(
                "on_starved='hold' must know which dimensions are deltas. Declare `mode` in the action space."
            )
        if ensemble is not None and not 0 <= ensemble < math.inf:
            raise KinelexError(f"ensemble must be a weight decay of 0 or more, such as 0.01, not {ensemble!r}.")
        self._max_committed: int = known.get("max_committed", 0) if smooth and self.realtime else 0
        self._simulated = simulated_delay
        self._delays: deque[int] = deque(maxlen=7)
        self._busy = threading.Lock()
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Start an episode: forget every chunk, also one under way. `seed` fixes the policy's noise."""
        self.counts, self._rng = Counts(), None if seed is None else np.random.default_rng(seed)
        self._chunks: list[_Chunk] = []
        self._pending: tuple[int, int | None, Future[Array]] | None = None  # asked at, due at (if simulated), answer
        self._previous: Array | None = None
        self._limits = None if self.space is None else Limits(self.space, self.fps or 1)

    def step(self, observation: Mapping[str, Any]) -> Array:
        """The action (D,) for this tick, in robot units. It raises rather than invent one or play a stale one."""
        now = self.counts.ticks
        self._collect()
        if self._pending is None and self._is_due():
            if self.realtime and self._chunks:
                self._request(observation)
                self._collect()
            else:
                self._adopt(_Chunk(now, self._infer(self._with_seed(observation))))
        if not self._left():
            action = self._starve(observation)
        elif self.ensemble is None:
            action = self._chunks[-1].actions[now - self._chunks[-1].tick].copy()
        else:
            action = self._blend()
        if self._limits is not None:
            action = self._limits.enforce(
                action, self._measured(observation) if self._previous is None else self._previous
            )
            self.counts.position_limited, self.counts.speed_limited = self._limits.position, self._limits.speed
        self._previous, self.counts.ticks = action.copy(), now + 1
        return action

    @property
    def expected_delay(self) -> int | None:
        """Ticks that an inference takes: the median of the last few, so that a cold start does not count."""
        return statistics.median_low(self._delays) if self._delays else None

    def _left(self) -> int:
        """The actions at hand, this tick's included."""
        return max(self._chunks[-1].tick + len(self._chunks[-1].actions) - self.counts.ticks, 0) if self._chunks else 0

    def _is_due(self) -> bool:
        if not self._left():
            return True
        age, horizon = self.counts.ticks - self._chunks[-1].tick, len(self._chunks[-1].actions)
        if not self.realtime:
            return age >= (self.execute_steps or horizon)
        delay = horizon // 2 if self.expected_delay is None else self.expected_delay + 1
        return age >= max(1, min(self.execute_steps or horizon // 2, horizon - delay - 1))

    def _with_seed(self, observation: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._rng is None or "max_committed" not in self._metadata:
            return observation
        return {**observation, "seed": int(self._rng.integers(1 << 62))}

    def _infer(self, observation: Mapping[str, Any]) -> Array:
        with self._busy:  # an inference from before a reset may still be running
            result = self.policy.infer(observation)
        actions = require_finite(as_floats(result.get("actions", ()), "The policy's actions"), "The policy's actions")
        dims = actions.shape[-1] if self.space is None else len(self.space)
        if actions.ndim != 2 or not actions.size or actions.shape[1] != dims:
            raise KinelexError(
                f"The policy must return 'actions' of shape (steps, {dims or 'dims'}), not {actions.shape}."
            )
        return actions.astype(np.float64)

    def _request(self, observation: Mapping[str, Any]) -> None:
        now, chunk = self.counts.ticks, self._chunks[-1]
        asked = copy.deepcopy(dict(self._with_seed(observation)))  # the caller may reuse its buffers
        if count := min(
            self._max_committed if self.expected_delay is None else self.expected_delay, self._max_committed
        ):
            asked["committed"] = chunk.actions[now - chunk.tick :][:count]
        answer: Future[Array] = Future()

        def work() -> None:
            try:
                answer.set_result(self._infer(asked))
            except Exception as error:
                answer.set_exception(error)

        if self._simulated is None:
            self._pending = now, None, answer
            threading.Thread(target=work).start()  # not a daemon: exiting in mid-inference would abort PyTorch
        else:
            seconds = self._simulated() if callable(self._simulated) else self._simulated
            self._pending = now, now + math.ceil(seconds * (self.fps or 0) - 1e-9), answer
            work()

    def _collect(self, wait: bool = False) -> None:
        if self._pending is None:
            return
        asked, due, answer = self._pending
        if wait or (answer.done() if due is None else due <= self.counts.ticks):
            self._pending = None
            self._delays.append((self.counts.ticks if due is None else due) - asked)
            try:
                self._adopt(_Chunk(asked, answer.result()))
            except Exception:
                self._chunks.clear()  # after a failure, nothing planned before it is played
                raise

    def _adopt(self, chunk: _Chunk) -> None:
        now = self.counts.ticks
        if self._left() and now - chunk.tick < len(chunk.actions):
            new, old = (c.actions[now - c.tick] for c in (chunk, self._chunks[-1]))
            jump = abs(new - old if self.space is None else self.space.difference(new, old)).max()
            self.counts.largest_jump = max(self.counts.largest_jump, float(jump))
        self._chunks = [c for c in self._chunks if self.ensemble is not None and c.tick + len(c.actions) > now] + [
            chunk
        ]
        self.counts.chunks += 1

    def _blend(self) -> Array:
        now = self.counts.ticks
        plans = np.array([c.actions[now - c.tick] for c in self._chunks if now - c.tick < len(c.actions)])
        weights = np.exp(-(self.ensemble or 0) * np.arange(len(plans)))
        if self.space is None:
            return np.asarray(np.average(plans, 0, weights))
        return self.space.project(self.space.mean(plans, weights))

    def _starve(self, observation: Mapping[str, Any]) -> Array:
        self.counts.starved += 1
        if self.on_starved == "hold" and self.space is not None and self._previous is not None:
            return self.space.at_rest(self._previous)
        if self.on_starved == "raise" and self._pending is not None:
            raise StarvedError(
                f"The chunk ran out at tick {self.counts.ticks}, and inference has been running for "
                f"{self.counts.ticks - self._pending[0]} ticks. "
                f"It must take under half of the {len(self._chunks[-1].actions)} "
                "in a chunk: use a faster policy or a longer horizon, or choose on_starved='wait' or 'hold'."
            )
        self._collect(wait=True)
        if not self._left():
            self._adopt(_Chunk(self.counts.ticks, self._infer(self._with_seed(observation))))
        return np.array(self._chunks[-1].actions[self.counts.ticks - self._chunks[-1].tick])

    def _measured(self, observation: Mapping[str, Any]) -> Array | None:
        """Where the state puts each dimension, so that an episode's first action keeps the speed limit too."""
        if self.space is None or not self._metadata.get("state_names") or "state" not in observation:
            return None
        columns = state_columns(self.space, self._metadata["state_names"])
        return np.array([np.nan if column is None else observation["state"][column] for column in columns])
