"""One action a tick, from a policy that gives chunks."""

import copy
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array, as_floats, require_finite
from kinelex.base.errors import KinelexError, Refusal, lookup, require_count, require_positive, same_rate
from kinelex.policy.pipeline import History
from kinelex.runtime.clock import Ticker
from kinelex.runtime.supervisor import Supervisor


class ChunkPolicy(Protocol):
    """Anything with `infer`. A `metadata` dictionary, if it has one, supplies the executor's defaults."""

    def infer(self, observation: Any, /) -> Mapping[str, Any]: ...


class StarvedError(Refusal):
    """The chunk ran out before the next one came."""


@dataclass
class Counts:
    ticks: int = 0
    chunks: int = 0
    starved: int = 0
    """Ticks on which no action was ready."""
    stalls: int = 0
    """Pauses after which the plan was dropped as stale."""
    position_limited: int = 0
    speed_limited: int = 0
    largest_jump: float = 0.0
    """At a change of chunk, the most that an action differed from what the old chunk planned, in robot units."""


class _Chunk(NamedTuple):
    tick: int
    """When its observation was made: `actions[i]` belongs to `tick + i`, however late the chunk arrives."""
    actions: Array
    limited: Array
    """(steps, 2), true where the policy's own position and speed limits changed a step."""


class _Pending(NamedTuple):
    asked: int
    due: int | None
    """The tick at which a simulated inference ends."""
    answer: Future[_Chunk]


class Executor:
    """Call `step(observation)` once a control tick. Every command that it returns keeps the policy's guard.

    Args:
        realtime: Infer in the background, and keep to the policy's rate. Only a step without a plan waits.
        execute_steps: Ticks between inferences; by default the policy's saved setting.
        ensemble: Average all chunks that cover a tick, weighted `exp(-ensemble * i)` from the oldest. ACT uses 0.01.
            It can land between modes.
        on_starved: If no action is ready: "raise"; "wait" for the chunk; or "hold" targets and stop deltas.
        smooth: In real time, make each chunk continue the steps that run while it is inferred.
        simulated_delay: Real time on a simulated clock: each inference takes this many seconds.
        fps: The rate of the loop, in Hz. It must be the policy's, if the policy states one.
        space: What the actions mean. Its limits hold beside the policy's own.
        clock: Gives the time in seconds, to notice stalls. Use `None` with a simulator, which waits for each step.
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
        clock: Callable[[], float] | None = lambda: time.monotonic(),
    ) -> None:
        metadata = getattr(policy, "metadata", {})
        self.policy = policy
        self.realtime = realtime or simulated_delay is not None
        self.ensemble = ensemble
        self.on_starved = lookup("on_starved", on_starved, {choice: choice for choice in ("raise", "wait", "hold")})
        self.execute_steps = metadata.get("execute_steps")
        if execute_steps is not None:
            self.execute_steps = require_count(execute_steps, "execute_steps", most=metadata.get("horizon", math.inf))
        self.space = _agreed_space(metadata, space)
        self.fps = _agreed_rate(metadata, fps)
        if self.fps is None and (simulated_delay is not None or self.space is not None):
            raise KinelexError("This policy does not state its control rate. Give fps=.")
        if on_starved == "hold" and (self.space is None or self.space.columns(None)):
            raise KinelexError(
                "on_starved='hold' must know which dimensions are deltas. Declare `mode` in the action space."
            )
        if ensemble is not None and not 0 <= ensemble < math.inf:
            raise KinelexError(f"ensemble must be a weight decay of 0 or more, such as 0.01, not {ensemble!r}.")
        self._supervisor = None if self.space is None else Supervisor(self.space, self.fps or 1, metadata)
        self._history = History.of(metadata)
        self._takes_seed = "max_committed" in metadata
        self._max_committed: int = metadata.get("max_committed", 0) if smooth and self.realtime else 0
        self._simulated = simulated_delay
        self._clock = clock if simulated_delay is None else None
        self._delays: deque[int] = deque(maxlen=7)
        self._busy = threading.Lock()
        self.reset()

    def reset(self, seed: int | None = None, *, position: ArrayLike | None = None) -> None:
        """Start an episode: forget every chunk, also one under way.

        Args:
            seed: Fixes the policy's noise.
            position: Where the arm is, (D,), as an action. Needed if the state does not measure a dimension that
                declares a `max_speed`.
        """
        self.counts = Counts()
        self._rng = None if seed is None else np.random.default_rng(seed)
        self._chunks: list[_Chunk] = []
        self._pending: _Pending | None = None
        self._last: Array | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=self._history.steps * self._history.stride + 1)
        self._ticker = Ticker(self._clock, self.fps, realtime=self.realtime)
        if self._supervisor is not None:
            self._supervisor.reset(position)

    def step(self, observation: Mapping[str, Any]) -> Array:
        """The action (D,) for this tick, in robot units. It raises rather than invent one or play a stale one."""
        try:
            if self._ticker.begin():
                self.counts.stalls += 1
                self._drop_plans()
            action = self._command(observation)
        except StarvedError:
            raise  # the chunk under way may still come in time
        except BaseException:
            self._drop_plans()
            raise
        self._last = action.copy()
        self.counts.ticks += 1
        self._ticker.end()
        return action

    @property
    def expected_delay(self) -> int | None:
        """Ticks that an inference takes: the median of the last few, so that a cold start does not count."""
        return statistics.median_low(self._delays) if self._delays else None

    def _command(self, observation: Mapping[str, Any]) -> Array:
        read = self._as_read(observation)
        if self._supervisor is not None:
            self._supervisor.observe(read)
        if self._history.steps:
            self._remember(read)
        self._collect()
        if self._pending is None and self._is_due():
            if self.realtime and self._chunks:
                self._request(observation)
                self._collect()
            else:
                self._plan_now(observation)
        if not self._left():
            self._starve(observation)
        action, limited = self._planned()
        if self._supervisor is not None:
            commands, changed = self._supervisor.limit(action)
            action, limited = commands[0], limited | changed[0]
        by_position, by_speed = limited.tolist()
        self.counts.position_limited += by_position
        self.counts.speed_limited += by_speed
        return action

    def _remember(self, observation: Mapping[str, Any]) -> None:
        """Keep copies, since the caller may reuse its buffers."""
        moment = {"state": copy.copy(observation.get("state"))}
        if self._history.images and isinstance(images := observation.get("images"), Mapping):
            moment["images"] = {name: copy.copy(picture) for name, picture in images.items()}
        self._recent.appendleft(moment)

    def _planned(self) -> tuple[Array, Array]:
        """This tick's action (D,), and which limits (2,) have changed it already."""
        if not self._left() and self._supervisor is not None and self._last is not None:
            return self._supervisor.rest(self._last), np.zeros(2, bool)
        chunk = self._chunks[-1]
        index = self.counts.ticks - chunk.tick
        action = chunk.actions[index].copy() if self.ensemble is None else self._blend()
        return action, chunk.limited[index]

    def _drop_plans(self) -> None:
        """After a stall or a failure, nothing planned before it is played, and the arm may be anywhere."""
        self._chunks.clear()
        self._recent.clear()
        self._pending = None
        if self._supervisor is not None:
            self._supervisor.lose_track()

    def _as_read(self, observation: Mapping[str, Any]) -> Mapping[str, Any]:
        """The observation under the keys that the policy reads, which a client or a server may rename."""
        if not isinstance(observation, Mapping):
            raise KinelexError(f"An observation must be a dictionary, not {type(observation).__name__}.")
        rename = getattr(self.policy, "as_read", None)
        return observation if rename is None else rename(observation)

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

    def _question(self, observation: Mapping[str, Any]) -> Mapping[str, Any]:
        """The observation, with what a Kinelex policy also takes: a seed, the history and the last command."""
        extras: dict[str, Any] = {}
        if isinstance(images := observation.get("images"), Mapping) and not isinstance(images, dict):
            extras["images"] = dict(images)  # a simulator renders them only now
        if self._history.steps:
            extras["history"] = list(self._recent)[self._history.stride :: self._history.stride]
        if self._rng is not None and self._takes_seed:
            extras["seed"] = int(self._rng.integers(1 << 62))
        if self._supervisor is not None and self._supervisor.guard is not None:
            self._supervisor.watch(self._as_read(observation), self.counts.ticks / (self.fps or 1))
            extras["previous"] = self._supervisor.previous
        return {**observation, **extras} if extras else observation

    def _infer(self, tick: int, question: Mapping[str, Any]) -> _Chunk:
        with self._busy:  # an inference from before a reset may still be running
            result = self.policy.infer(question)
        return _Chunk(tick, *checked_chunk(result, None if self.space is None else len(self.space)))

    def _plan_now(self, observation: Mapping[str, Any]) -> None:
        self._adopt(self._infer(self.counts.ticks, self._question(observation)))

    def _request(self, observation: Mapping[str, Any]) -> None:
        now, chunk = self.counts.ticks, self._chunks[-1]
        question = copy.deepcopy(dict(self._question(observation)))  # the caller may reuse its buffers
        delay = self._max_committed if self.expected_delay is None else self.expected_delay
        if count := min(delay, self._max_committed):
            question["committed"] = chunk.actions[now - chunk.tick :][:count]
        answer: Future[_Chunk] = Future()

        def work() -> None:
            try:
                answer.set_result(self._infer(now, question))
            except Exception as error:
                answer.set_exception(error)

        if self._simulated is None:
            self._pending = _Pending(now, None, answer)
            threading.Thread(target=work).start()  # not a daemon: exiting in mid-inference would abort PyTorch
        else:
            seconds = self._simulated() if callable(self._simulated) else self._simulated
            self._pending = _Pending(now, now + math.ceil(seconds * (self.fps or 0) - 1e-9), answer)
            work()

    def _collect(self, wait: bool = False) -> None:
        if self._pending is None:
            return
        asked, due, answer = self._pending
        if wait or (answer.done() if due is None else due <= self.counts.ticks):
            self._pending = None
            self._delays.append((self.counts.ticks if due is None else due) - asked)
            self._adopt(answer.result())

    def _adopt(self, chunk: _Chunk) -> None:
        now = self.counts.ticks
        if self._left() and now - chunk.tick < len(chunk.actions):
            new, old = (c.actions[now - c.tick] for c in (chunk, self._chunks[-1]))
            jump = abs(new - old if self.space is None else self.space.difference(new, old)).max()
            self.counts.largest_jump = max(self.counts.largest_jump, float(jump))
        overlapping = [c for c in self._chunks if self.ensemble is not None and c.tick + len(c.actions) > now]
        self._chunks = [*overlapping, chunk]
        self.counts.chunks += 1

    def _blend(self) -> Array:
        now = self.counts.ticks
        plans = np.array([c.actions[now - c.tick] for c in self._chunks if now - c.tick < len(c.actions)])
        weights = np.exp(-(self.ensemble or 0) * np.arange(len(plans)))
        if self.space is None:
            return np.asarray(np.average(plans, 0, weights))
        return self.space.mean(plans, weights)

    def _starve(self, observation: Mapping[str, Any]) -> None:
        """No action is at hand: hold, raise, or wait for one."""
        self.counts.starved += 1
        if self.on_starved == "hold":
            return
        if self.on_starved == "raise" and self._pending is not None:
            raise StarvedError(
                f"The chunk ran out at tick {self.counts.ticks}, and inference has been running for "
                f"{self.counts.ticks - self._pending.asked} ticks. "
                f"It must take under half of the {len(self._chunks[-1].actions)} "
                "in a chunk: use a faster policy or a longer horizon, or choose on_starved='wait' or 'hold'."
            )
        began = self._ticker.now()
        self._collect(wait=True)
        if not self._left() or self._ticker.is_stall(self._ticker.now() - began):
            self._chunks.clear()
            self._plan_now(observation)


def checked_chunk(result: Mapping[str, Any], dims: int | None) -> tuple[Array, Array]:
    """From what any policy's `infer` returns: its actions (steps, D), and where its limits changed them (steps, 2)."""
    actions = require_finite(as_floats(result.get("actions", ()), "The policy's actions"), "The policy's actions")
    if actions.ndim != 2 or not actions.size or dims not in (None, actions.shape[1]):
        raise KinelexError(f"The policy must return 'actions' of shape (steps, {dims or 'dims'}), not {actions.shape}.")
    limited = np.asarray(result.get("limited", ()))
    if limited.shape != (len(actions), 2):
        limited = np.zeros((len(actions), 2))
    return actions.astype(np.float64), limited.astype(bool)


def _agreed_space(metadata: Mapping[str, Any], given: ActionSpace | None) -> ActionSpace | None:
    if "action_space" not in metadata:
        return given
    own = msgspec.convert(metadata["action_space"], ActionSpace)
    return own if given is None else own.merged(given, "The policy", "the given space")


def _agreed_rate(metadata: Mapping[str, Any], given: float | None) -> float | None:
    own: float | None = metadata.get("fps")
    if given is not None and not same_rate(require_positive(given, "fps"), own or given):
        raise KinelexError(
            f"The policy runs at {own:g} Hz, but fps={given:g} was given: every motion would have the wrong "
            "speed. Run the loop at the policy's rate, or train on data resampled to yours."
        )
    return own or given
