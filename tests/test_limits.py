"""No command leaves any limit: examples, and random spaces, plans and delays."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import kinelex
from kinelex import ActionSpace, Dataset, Dimension, Executor, KinelexError, load_policy
from kinelex.actions import Unwrap
from kinelex.base.errors import LimitError
from kinelex.guard import Limits
from kinelex.guard.envelope import fit_envelopes
from kinelex.sim.tasks import find_task
from tests.conftest import TINY, waves

FPS = 10
WIDTHS = {"quat_xyzw": 4, "quat_wxyz": 4, "6d_rows": 6, "rotvec": 3, "extrinsic_xyz": 3}


class Constant:
    def __init__(self, action):
        self.action = action

    def infer(self, _):
        return {"actions": np.tile(self.action, (8, 1)).astype(float)}


def commands(dimensions, start, target, ticks):
    executor = Executor(Constant(target), fps=FPS, space=ActionSpace(dimensions))
    executor.reset(position=start)
    return np.array([executor.step({}) for _ in range(ticks)])


def quaternion(**fields):
    return [Dimension(axis, mode="absolute", rotation="r", convention="quat_xyzw", **fields) for axis in "xyzw"]


def test_an_arm_outside_its_limits_gets_no_command():
    space = ActionSpace(
        [Dimension(n, "rad", "absolute", low=-1.5, high=1.5, max_speed=1, state=i) for i, n in enumerate("ab")]
    )
    executor = Executor(Constant([0, 0]), fps=FPS, space=space)
    with pytest.raises(LimitError, match=r"'a' is at 17\.2.*-1\.5 to 1\.5"):
        executor.step({"state": [17.2, 11.5]})
    assert executor.step({"state": [1.55, 0.5]}) == pytest.approx([1.45, 0.4])


def test_a_joint_with_stops_goes_the_long_way_and_a_free_one_the_short_way():
    stopped = commands([Dimension("a", period=360, low=-170, high=170, max_speed=100)], [165], [-165], 34)
    assert stopped.ravel().tolist() == [*range(155, -166, -10), -165]
    free = commands([Dimension("a", period=360, low=-180, high=180, max_speed=100)], [165], [-165], 3)
    assert free.ravel().tolist() == [175, -175, -165]
    assert commands([Dimension("a", period=4096, max_speed=100)], [4090], [12], 2).ravel().tolist() == [4, 12]
    assert commands([Dimension("a", period=360, low=-720, high=720)], [0], [400], 1).item() == 400


def test_a_quaternion_stays_a_rotation_and_a_binary_gripper_switches():
    q = Rotation.from_rotvec([0.3, -1, 2]).as_quat()
    np.testing.assert_allclose(commands(quaternion(max_speed=1), q, -q, 5), [q] * 5)
    turning = commands(quaternion(max_speed=1), q, [0, 0, 0, 1], 15)
    np.testing.assert_allclose(np.linalg.norm(turning, axis=1), 1)
    np.testing.assert_allclose(turning[-1], [0, 0, 0, 1], atol=1e-9)
    jaw = Dimension("jaw", gripper="binary", open=0, closed=1, max_speed=2)
    assert commands([jaw], [0], [0.8], 2).ravel().tolist() == [1, 1]


def test_a_declared_speed_needs_a_known_start():
    executor = Executor(Constant([0.85]), fps=FPS, space=ActionSpace([Dimension("x", max_speed=0.1)]))
    with pytest.raises(LimitError, match=r"x declare a max_speed.*position="):
        executor.step({"state": [0.0]})
    executor.reset(position=[0])
    assert executor.step({}) == pytest.approx([0.01])


def random_space(rng):
    """Dimensions of every kind, each with a random choice of limits; and a pose that keeps them."""
    dimensions, pose = [], []

    def maybe(value):
        return float(value) if rng.random() < 0.7 else None

    for i, kind in enumerate(rng.choice(["line", "circle", "rate", "jaw", "rotation"], rng.integers(1, 6))):
        if kind == "line":
            low, high = np.sort(rng.normal(0, 3, 2))
            limits = {"low": maybe(low), "high": maybe(high), "max_speed": maybe(rng.uniform(0.1, 9))}
            dimensions.append(Dimension(f"d{i}", mode="absolute", **limits))
            pose.append(rng.uniform(low, high))
        elif kind == "circle":
            period = float(rng.choice([math.tau, 360, 4096]))
            low = period * rng.choice([-0.5, 0, rng.uniform(-1, 1)])
            high = low + period * rng.choice([1, rng.uniform(0.1, 0.99), 2.5])
            limits = {"low": low, "high": high} if rng.random() < 0.7 else {}
            dimensions.append(
                Dimension(f"d{i}", None, "absolute", period, max_speed=maybe(period * rng.uniform(0.05, 3)), **limits)
            )
            pose.append(rng.uniform(low, high))
        elif kind == "rate":
            limits = {"low": maybe(-rng.random()), "high": maybe(rng.random()), "max_speed": maybe(rng.uniform(0.1, 3))}
            gripper = "continuous" if rng.random() < 0.3 else None
            dimensions.append(
                Dimension(f"d{i}", mode=str(rng.choice(["delta", "velocity"])), gripper=gripper, **limits)
            )
            pose.append(0)
        elif kind == "jaw":
            dimensions.append(Dimension(f"d{i}", gripper="binary", open=-1, closed=0.5, max_speed=maybe(1)))
            pose.append(-1)
        else:
            convention = str(rng.choice(list(WIDTHS)))
            fields = {"unit": "rad", "mode": "absolute", "rotation": f"r{i}", "convention": convention}
            names = [f"d{i}_{k}" for k in range(WIDTHS[convention])]
            values = np.zeros(len(names))
            ActionSpace([Dimension(n, **fields) for n in names]).rotations()[f"r{i}"].write(
                Rotation.random(rng=rng), values
            )
            boxed, speed = rng.random() < 0.4, maybe(rng.uniform(0.2, 5))
            for name, value in zip(names, values, strict=True):
                box = {"low": value - rng.uniform(0.05, 0.6), "high": value + rng.uniform(0.05, 0.6)} if boxed else {}
                dimensions.append(Dimension(name, max_speed=speed, **fields, **box))
            pose += list(values)
    return ActionSpace(dimensions), np.array(pose, float)


class Wild:
    """Plans that jump about, in and far out of range."""

    def __init__(self, space, rng):
        self.sizes, self.rng = np.nan_to_num(space.values("period"), nan=2), rng

    def infer(self, _):
        steps = self.rng.normal(size=(12, len(self.sizes))) * self.rng.choice([0, 0.02, 1])
        return {"actions": self.sizes * (steps + self.rng.normal(size=len(self.sizes)))}


def assert_within_declared(space, path):
    """Checks `path`, the start and then every command, by rules written apart from the guard's own."""
    sent, moves = path[1:], np.diff(path, axis=0)
    for i, d in enumerate(space.dimensions):
        low, high = -np.inf if d.low is None else d.low, np.inf if d.high is None else d.high
        assert ((low <= sent[:, i]) & (sent[:, i] <= high)).all(), d
        if d.gripper == "binary":
            assert set(sent[:, i]) <= {d.open, d.closed}
        elif d.max_speed is not None and not (d.convention == "rotvec" and d.low is None):
            move = {"delta": sent[:, i], "velocity": sent[:, i] / FPS}.get(d.mode, moves[:, i])
            period = math.tau if d.convention == "extrinsic_xyz" else d.period
            if period and (d.low is None or math.isclose(high - low, period)):
                move = (move + period / 2) % period - period / 2
            if d.convention != "extrinsic_xyz" or d.low is not None:
                assert abs(move).max() <= d.max_speed / FPS * (1 + 1e-6), d
    for group in space.rotations().values():
        values, speed = sent[:, group.columns], space.dimensions[group.columns[0]].max_speed
        if len(group.columns) > 3:
            axes = values.reshape(len(values), -1, 4 if len(group.columns) == 4 else 3)
            np.testing.assert_allclose(axes @ axes.transpose(0, 2, 1) - np.eye(axes.shape[1]), 0, atol=1e-9)
        elif speed is not None:  # in either spelling, no turn is larger than its three numbers allow
            turns = group.read(path[1:]) * group.read(path[:-1]).inv()
            assert turns.magnitude().max() <= 3 * speed / FPS * (1 + 1e-6)


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.sampled_from([None, 0, 3, 20]), st.sampled_from(["wait", "hold"]), st.booleans())
def test_no_command_leaves_a_declared_limit(seed, delay, on_starved, ensemble):
    rng = np.random.default_rng(seed)
    space, start = random_space(rng)
    executor = Executor(
        Wild(space, rng),
        fps=FPS,
        space=space,
        execute_steps=int(rng.integers(1, 12)),
        simulated_delay=None if delay is None else lambda: rng.uniform(0, delay) / FPS,
        on_starved=on_starved,
        ensemble=0.01 if ensemble else None,
    )
    executor.reset(position=start)
    assert_within_declared(space, np.array([start, *(executor.step({}) for _ in range(40))]))


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_no_command_leaves_what_was_demonstrated(seed):
    """Lines and arcs, anywhere on the circle, and a quaternion whose sign flips."""
    rng = np.random.default_rng(seed)
    centre, size = rng.uniform(-180, 180, 2), rng.uniform(5, 170, 2)
    swing = waves(rng, 400, 3)
    smooth = centre + size * swing[:, :2]
    turns = Rotation.from_rotvec(0.5 * swing[:, 2:] * [1, 0, 0]) * Rotation.random(rng=rng)
    actions = np.column_stack([smooth[:, 0], (smooth[:, 1] + 180) % 360 - 180, turns.as_quat(canonical=True)])
    space = ActionSpace([Dimension("line"), Dimension("angle", period=360), *quaternion()])
    unwrap = Unwrap.fit(space, actions)
    envelopes = fit_envelopes(Dataset(actions, space=space), unwrap, [None] * 6, np.zeros(6, bool))
    limits, wild = Limits(space, FPS, envelopes, unwrap), Wild(space, rng)
    wild.sizes[0] = 300
    path = [actions[0]]
    for _ in range(8):
        path += list(limits.enforce(wild.infer({})["actions"], path[-1]).commands)
    path = np.array(path)
    assert abs(path[:, 1]).max() <= 180 or np.ptp(actions[:, 1]) < 180
    path[:, 1] = smooth[0, 1] + np.unwrap(path[:, 1], period=360) - path[0, 1]
    margin = 0.1 * np.ptp(smooth, axis=0) + 1e-6
    assert ((smooth.min(0) - margin <= path[:, :2]) & (path[:, :2] <= smooth.max(0) + margin)).all()
    assert (abs(np.diff(path[:, :2], axis=0)) <= 1.25 * abs(np.diff(smooth, axis=0)).max(0) + 1e-6).all()
    sent = Rotation.from_quat(path[:, 2:])
    np.testing.assert_allclose(np.linalg.norm(path[:, 2:], axis=1), 1)
    assert (sent[1:] * sent[:-1].inv()).magnitude().max() <= 2.6 * (turns[1:] * turns[:-1].inv()).magnitude().max()
    assert (sent * turns.mean().inv()).magnitude().max() < 1.2
    same = limits.enforce(actions[1:], actions[0])
    assert abs(space.difference(same.commands, actions[1:])).max() < 1e-9 and not same.changed.any()


def arm(space=None):
    """Two joints within ±0.9, whose state is the command before."""
    path = 0.9 * waves(np.random.default_rng(0), 1201, 2)
    return Dataset(path[1:], np.arange(60, 1201, 60), FPS, path[:-1], space)


def test_with_nothing_declared_infer_keeps_to_the_demonstrations(tmp_path):
    data = arm()
    step = abs(data.actions - data.states).max(0)
    policy = kinelex.train(data, "regression", steps=3, out=tmp_path, **TINY)
    for runner in policy, load_policy(tmp_path), kinelex.export_policy(policy, tmp_path / "export"):
        for state in data.states[::100]:
            answer = runner.infer({"state": state})
            assert (abs(np.diff([state, *answer["actions"]], axis=0)) <= 1.25 * step + 1e-9).all()
            assert abs(answer["actions"]).max() <= 0.9 * 1.2 and answer["limited"].any()
    wild = policy.infer({"state": [0, 0], "committed": [[9.0, 9.0]]})["actions"][0]
    assert wild == pytest.approx(1.25 * step)
    led_back = policy.infer({"state": [1.5, 0]})["actions"][:, 0]
    assert led_back[0] == pytest.approx(1.5 - 1.25 * step[0]) and led_back.max() < 1.5


def test_declared_limits_replace_demonstrated_ones_and_nothing_drops_them(tmp_path):
    declared = ActionSpace([Dimension("a", high=0.5, max_speed=0.1), Dimension("b")])
    with pytest.warns(UserWarning, match="held to those limits"):
        policy = kinelex.train(arm(declared), "regression", steps=3, out=tmp_path, **TINY)
    assert abs(policy.infer({"state": [0.2, 0]})["actions"][0, 0] - 0.2) <= 0.01 + 1e-12
    looser = ActionSpace([Dimension("a", high=5, max_speed=9), Dimension("b", low=-0.01, high=0.01)])
    for executor in Executor(policy, space=looser), Executor(load_policy(tmp_path, limits=looser)):
        sent = np.array([executor.step({"state": [0.49, 0]}) for _ in range(30)])
        assert sent[:, 0].max() <= 0.5 and abs(np.diff(sent[:, 0])).max() <= 0.01 + 1e-12
        assert abs(sent[:, 1]).max() <= 0.01 and executor.counts.speed_limited > 0
    with pytest.raises(KinelexError, match="declared limits"):
        policy.infer({"state": [0.8, 0]})


def test_a_task_adds_to_the_users_limits():
    data = find_task("obstacle").demonstrate()
    data.space = ActionSpace([Dimension("x", high=0.6, max_speed=0.3), Dimension("y", low=-0.5)])
    x, y = kinelex.train(data, task="obstacle", steps=1, **TINY).space.dimensions
    assert (x.high, x.max_speed, y.low, x.unit) == (0.6, 0.3, -0.5, "m")


@pytest.mark.parametrize("where", ["in the store", "beside the store", "beside the file"])
def test_a_space_file_is_found_near_data_that_is_named_directly(tmp_path, where):
    from tests import writers

    write = writers.npz if where == "beside the file" else writers.zarr_store
    path = write(tmp_path, writers.random_episodes([5, 5]))
    folder = path if where == "in the store" else path.parent
    (folder / "action_space.csv").write_text("name,high\na,1\nb,2\nc,3\n")
    assert kinelex.load_dataset(path).space.values("high").tolist() == [1, 2, 3]


def test_a_briefly_trained_arm_does_not_jump(shared):
    training, held = kinelex.load_dataset(shared / "data/koch_screwdriver").split()
    policy = kinelex.train(training, "regression", steps=20, **TINY)
    executor, fastest = Executor(policy), abs(np.diff(training.actions, axis=0))[training.inner_rows()].max(0)
    sent = np.array([executor.step({"state": state}) for state in held.states])
    assert (abs(np.diff(sent, axis=0)) <= 1.2501 * fastest).all()
