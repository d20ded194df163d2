"""Drive a LeRobot robot with a policy, through the executor."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from kinelex.actions import ActionSpace
from kinelex.analysis.guess import named_mode
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, require_positive
from kinelex.policy.keys import CAMERA_PREFIX
from kinelex.runtime.executor import Counts, Executor


class Robot(Protocol):
    """The part of LeRobot's `Robot` that is used."""

    @property
    def observation_features(self) -> Mapping[str, Any]: ...
    @property
    def action_features(self) -> Mapping[str, Any]: ...
    def connect(self) -> None: ...
    def get_observation(self) -> Mapping[str, Any]: ...
    def send_action(self, action: dict[str, float], /) -> Any: ...
    def disconnect(self) -> None: ...


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Treat a kill and a closed terminal as Ctrl-C, so that they too stop the robot."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@_interrupted_by_signals()
def run_robot(
    policy: Any,
    robot: Robot,
    *,
    seconds: float | None = None,
    prompt: str | None = None,
    names: Mapping[str, str] | None = None,
) -> Counts:
    """Connect, act in real time, and then stop and disconnect the robot, also after any error or Ctrl-C.

    Args:
        policy: A Kinelex policy or export, or a `RemotePolicy` for one.
        seconds: How long to act; by default until Ctrl-C.
        prompt: The instruction, for a policy that reads one.
        names: The policy's name for each joint or camera that the robot calls otherwise.
    """
    names = dict(names or {})
    executor = Executor(policy, realtime=True)
    if executor.space is None or executor.fps is None:
        raise KinelexError("This policy states no action space and rate, so nothing would guard it. Use a Kinelex one.")
    joints = _joints(policy.metadata, executor.space, robot, names)
    ticks = math.inf if seconds is None else round(require_positive(seconds, "seconds") * executor.fps)
    told = {} if policy.metadata["prompts"] is None else {"prompt": prompt}
    policy.infer(policy.example_observation() | told)  # warm, and sure of the prompt, before anything can move
    command = None
    robot.connect()
    try:
        due = time.monotonic()
        while executor.counts.ticks < ticks:
            time.sleep(max(due - time.monotonic(), 0))
            due = max(due, time.monotonic() - 0.5 / executor.fps) + 1 / executor.fps
            observation = {names.get(key, key): value for key, value in robot.get_observation().items()}
            command = executor.step(observation | told)
            robot.send_action(dict(zip(joints, command.tolist(), strict=True)))
    except KeyboardInterrupt:
        pass
    finally:
        try:
            if command is not None:
                robot.send_action(dict(zip(joints, _stopped(executor.space, command).tolist(), strict=True)))
        finally:
            robot.disconnect()
    return executor.counts


def _joints(metadata: Mapping[str, Any], space: ActionSpace, robot: Robot, names: Mapping[str, str]) -> list[str]:
    """The robot's key for each of the policy's dimensions. Nothing is matched by position."""
    joints = {names.get(key, key): key for key in robot.action_features}
    if sorted(joints) != sorted(space.names) or len(joints) != len(robot.action_features):
        raise KinelexError(
            f"The policy commands {listing(space.names, 30)}, but the robot takes "
            f"{listing(robot.action_features, 30)}. If only the names differ, add --map ROBOT_NAME=POLICY_NAME."
        )
    sensed = [names.get(key, key) for key in robot.observation_features]
    spellings = {*sensed, *(CAMERA_PREFIX + key for key in sensed)}
    if missing := [name for name in (*metadata["state_names"], *metadata["cameras"]) if name not in spellings]:
        raise KinelexError(
            f"The policy reads {listing(missing)}, but the robot gives only {listing(sensed, 30)}. Add its cameras "
            "with --robot.cameras, or rename with --map ROBOT_NAME=POLICY_NAME."
        )
    return [joints[name] for name in space.names]


def _stopped(space: ActionSpace, last: Array) -> Array:
    """The last targets, so that a gripper keeps its hold; and zero for each delta or velocity, declared or so named."""
    command = space.at_rest(last)
    for i, dimension in enumerate(space.dimensions):
        if dimension.mode is None and named_mode(dimension.name) in ("delta", "velocity"):
            command[i] = 0
    return command
