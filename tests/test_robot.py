"""Driving a robot: here a stand-in with the methods of LeRobot's; the plugin's tests use the real interface."""

import os
import signal
import time

import numpy as np
import pytest

import kinelex
from kinelex import ActionSpace, Dataset, KinelexError
from tests.conftest import TINY

NAMES = ["arm.pos", "wheel.vel"]


class Follower:
    """Reaches each target at once. `trouble` is called before each reading, with the count of commands so far."""

    def __init__(self, trouble=lambda count: None, names=NAMES):
        self.action_features = self.observation_features = dict.fromkeys(names[::-1], float)
        self.state = dict(zip(names, [0.0, 0.5], strict=True))
        self.trouble, self.sent, self.events = trouble, [], []

    def connect(self):
        self.events.append("connect")

    def disconnect(self):
        self.events.append("disconnect")

    def get_observation(self):
        return self.state | (self.trouble(len(self.sent)) or {})

    def send_action(self, action):
        self.sent.append(action)
        self.state = action


@pytest.fixture(scope="module")
def policy():
    path = np.column_stack([np.linspace(0, 1, 61), 0.5 + 0.2 * np.sin(np.linspace(0, 3, 61))])
    parts = np.tile(path[1:], (2, 1)), [60, 120], 20, np.tile(path[:-1], (2, 1)), ActionSpace.named(NAMES)
    return kinelex.train(Dataset(*parts, state_names=NAMES), "regression", steps=300, **TINY)


def assert_stopped(robot):
    assert robot.sent[-1] == {"arm.pos": robot.sent[-2]["arm.pos"], "wheel.vel": 0}
    assert robot.events == ["connect", "disconnect"]


def test_it_follows_the_demonstration_by_name_and_at_its_rate(policy):
    robot, began = Follower(), time.monotonic()
    assert kinelex.run_robot(policy, robot, seconds=1).ticks == 20
    assert time.monotonic() - began > 0.9
    assert robot.sent[-2] == pytest.approx({"arm.pos": 1 / 3, "wheel.vel": 0.5 + 0.2 * np.sin(1)}, abs=0.08)
    assert_stopped(robot)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_a_kill_stop_it(policy, number):
    robot = Follower(lambda count: os.kill(os.getpid(), number) if count == 3 else None)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        assert kinelex.run_robot(policy, robot, seconds=2).ticks == 3
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_stopped(robot)


@pytest.mark.parametrize(
    ("trouble", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: {"arm.pos": 900}, KinelexError)]
)
def test_any_error_stops_it(policy, trouble, error):
    robot = Follower(lambda count: trouble() if count == 3 else None)
    with pytest.raises(error):
        kinelex.run_robot(policy, robot)
    assert len(robot.sent) == 4
    assert_stopped(robot)


def test_another_robot_is_refused_before_it_is_connected_unless_its_names_are_mapped(policy):
    robot = Follower(names=["lift.pos", "wheel.vel"])
    with pytest.raises(KinelexError, match="--map ROBOT_NAME=POLICY_NAME"):
        kinelex.run_robot(policy, robot)
    assert robot.events == []
    kinelex.run_robot(policy, robot, seconds=0.2, names={"lift.pos": "arm.pos"})
    assert 0 < robot.sent[-1]["lift.pos"] < 0.15
