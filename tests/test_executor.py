"""Timing runs on a simulated clock."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinelex import ActionSpace, Dimension, Executor, KinelexError, load_policy
from kinelex.runtime.executor import StarvedError
from tests.conftest import ENOUGH


class Ramp:
    """The action for tick t is t, and its second number says when it was planned."""

    def infer(self, observation):
        return {"actions": np.column_stack([observation["tick"] + np.arange(16.0), np.full(16, observation["tick"])])}


class Script:
    def __init__(self, *chunks):
        self.chunks = iter(chunks)

    def infer(self, _):
        return {"actions": np.array(next(self.chunks), float)}


def drive(executor, ticks, first=0):
    return np.array([executor.step({"tick": tick}) for tick in range(first, first + ticks)])


def test_synchronous_replans_every_execute_steps():
    assert drive(Executor(Ramp(), execute_steps=3), 7)[:, 1].tolist() == [0, 0, 0, 3, 3, 3, 6]


def test_a_late_chunk_starts_at_the_right_index():
    executor = Executor(Ramp(), fps=25, simulated_delay=0.2)
    actions = drive(executor, 60)
    assert actions[:, 0].tolist() == list(range(60))
    assert {int(tick - actions[tick, 1]) for tick in np.flatnonzero(np.diff(actions[:, 1])) + 1} == {5}
    assert (executor.counts.starved, executor.counts.largest_jump > 0) == (0, True)


@given(st.lists(st.integers(0, 7), min_size=100, max_size=100))
def test_jitter_within_half_a_chunk_never_starves(delays):
    executor = Executor(Ramp(), fps=1, simulated_delay=iter(delays).__next__)
    assert drive(executor, 80)[:, 0].tolist() == list(range(80))


def test_too_much_delay_raises_or_does_what_was_chosen():
    options = {
        "fps": 25,
        "simulated_delay": 24 / 25,
        "space": ActionSpace([Dimension("x", mode="absolute"), Dimension("dx", mode="delta")]),
    }
    with pytest.raises(StarvedError, match="tick 16"):
        drive(Executor(Ramp(), **options), 40)
    assert drive(Executor(Ramp(), on_starved="wait", **options), 40)[:, 0].tolist() == list(range(40))
    assert drive(Executor(Ramp(), on_starved="hold", **options), 60, first=100)[16:].tolist() == [[115, 0]] * 44
    with pytest.raises(KinelexError, match="Declare `mode`"):
        Executor(Ramp(), on_starved="hold")


def test_a_cold_start_does_not_inflate_the_delay_estimate():
    executor = Executor(Ramp(), fps=10, simulated_delay=iter([20, 0.1, 0.1]).__next__, on_starved="wait")
    while len(executor._delays) < 3:
        executor.step({"tick": 0})
    assert executor.expected_delay == 1


def test_ensembling_is_opt_in_and_favours_the_oldest():
    chunks = [[1], [1]], [[-1], [-1]]
    assert drive(Executor(Script(*chunks), execute_steps=1), 2)[1] == -1
    assert drive(Executor(Script(*chunks), execute_steps=1, ensemble=0.01), 2)[1] == pytest.approx(0.005, abs=1e-6)


def test_limits_are_enforced_and_counted():
    dimensions = [
        Dimension("x", mode="absolute", high=1, max_speed=5),
        Dimension("d", mode="delta", max_speed=1),
        Dimension("a", period=360, low=0, max_speed=50),
    ]
    executor = Executor(
        Script([[0, 0, 358], [3, 0.05, 1], [3, -4, 341], [1, 0, 356]]), fps=10, space=ActionSpace(dimensions)
    )
    executor.reset(position=[0, 0, 358])
    np.testing.assert_allclose(drive(executor, 4), [[0, 0, 358], [0.5, 0.05, 1], [1, -0.1, 356], [1, 0, 356]])
    assert (executor.counts.position_limited, executor.counts.speed_limited) == (2, 2)


@pytest.mark.parametrize("realtime", [False, True])
def test_a_failed_inference_raises_and_nothing_old_is_played(realtime):
    executor = Executor(
        Script(np.ones((8, 1)), [[np.nan]], np.zeros((8, 1))),
        fps=10,
        execute_steps=2,
        simulated_delay=0.1 if realtime else None,
    )
    with pytest.raises(KinelexError, match="NaN"):
        drive(executor, 8)
    assert executor.step({}) == 0


def test_in_the_background_ticks_go_on_and_a_reset_drops_the_pending_chunk():
    gate, started = threading.Event(), threading.Event()

    class Gated(Ramp):
        def infer(self, observation):
            if observation["tick"] == 4:
                started.set()
                assert gate.wait(30)
            return super().infer(observation)

    executor = Executor(Gated(), realtime=True, execute_steps=4)
    assert drive(executor, 10).T.tolist() == [list(range(10)), [0] * 10]
    assert started.wait(30)
    executor.reset()
    gate.set()
    assert drive(executor, 3, first=50)[:, 0].tolist() == [50, 51, 52]


def test_a_relative_chunk_keeps_its_anchor(trained):
    policy = load_policy(trained("regression"))
    executor, start = Executor(policy), {"state": np.array([-0.5, 0.0])}
    played = [executor.step(start), executor.step({"state": np.array([0.3, 0.3])})]
    np.testing.assert_array_equal(played, policy.infer(start)["actions"][:2])


@pytest.mark.parametrize(("recipe", "share"), [("flow", 0.85), ("cascade", 0.85), ("tokens", 0.7)])
def test_a_new_chunk_continues_the_committed_steps(trained, recipe, share):
    policy, start = load_policy(trained(recipe, ENOUGH[recipe])), {"state": np.array([-0.5, 0.0])}
    same = []
    for seed in range(40):
        old = policy.infer(start | {"seed": seed})["actions"]
        new = policy.infer(start | {"seed": seed + 100, "committed": old[:5]})["actions"]
        np.testing.assert_array_equal(new[:5], old[:5])
        same.append(new[-1, 1] * old[-1, 1] > 0)
    assert np.mean(same) >= share


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class Follower:
    """Plans to move on from the state by 0.01 a tick."""

    metadata = {"fps": 10, "state_names": ["x"]}  # noqa: RUF012

    def infer(self, observation):
        return {"actions": observation["state"] + 0.01 * np.arange(1, 17)[:, None]}


@pytest.mark.parametrize("realtime", [False, True])
def test_a_stall_makes_the_plan_stale(realtime):
    clock, space = Clock(), ActionSpace([Dimension("x", mode="absolute", max_speed=0.2)])
    executor = Executor(Follower(), realtime=realtime, space=space, clock=clock)
    for tick in range(10):
        clock.now += 0.25 if tick == 4 else 0.1
        assert executor.step({"state": np.array([0.01 * tick])}) == pytest.approx(0.01 * tick + 0.01)
    assert executor.counts.stalls == 0
    clock.now += 3
    assert (executor.step({"state": np.array([5.0])}), executor.counts.stalls) == (pytest.approx(5.01), 1)


def test_another_rate_is_refused_and_a_fast_loop_is_paced(monkeypatch):
    with pytest.raises(KinelexError, match="runs at 10 Hz, but fps=100"):
        Executor(Follower(), fps=100)
    clock, observation = Clock(), {"state": np.zeros(1)}
    monkeypatch.setattr("time.sleep", lambda seconds: setattr(clock, "now", clock.now + seconds))
    executor = Executor(Follower(), realtime=True, clock=clock, on_starved="wait")
    for _ in range(31):
        executor.step(observation)
    assert clock.now == pytest.approx(3, abs=0.11)
    with pytest.raises(KinelexError, match="about 5 Hz, but the policy runs at 10 Hz"):
        for _ in range(9):
            clock.now += 0.2
            executor.step(observation)


def test_holding_stops_a_gripper_that_is_driven_by_its_velocity():
    space = ActionSpace([Dimension("x", mode="absolute"), Dimension("jaw", mode="velocity", gripper="continuous")])
    executor = Executor(Ramp(), fps=25, space=space, simulated_delay=9, on_starved="hold")
    assert drive(executor, 18, first=100)[15:].tolist() == [[115, 100], [115, 0], [115, 0]]
