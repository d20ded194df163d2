"""Equal poses are one target, and answers lie in the range that the data used."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import kinelex
from kinelex import ActionSpace, Dataset, Dimension, fit_tokenizer
from kinelex.actions import Unwrap
from tests.conftest import TINY, waves

SPELLINGS = {"quat_xyzw": 4, "quat_wxyz": 4, "rotvec": 3, "extrinsic_xyz": 3, "intrinsic_zyz": 3}
SWING = waves(np.random.default_rng(0), 1201, 3)
ENDS = np.arange(60, 1201, 60)


def wrist(convention, tracked=False):
    fields = {"unit": "rad", "mode": "absolute", "rotation": "wrist", "convention": convention}
    return ActionSpace(
        [Dimension(f"r{i}", **fields, state=i if tracked else None) for i in range(SPELLINGS[convention])]
    )


def spelt(space, rotations):
    """In SciPy's standard spelling, which jumps."""
    values = np.empty((len(rotations), len(space)))
    space.rotations()["wrist"].write(Rotation.from_quat(rotations.as_quat(canonical=True)), values)
    return values


def pointing_down(space):
    return spelt(
        space,
        Rotation.from_rotvec(0.15 * SWING)
        * Rotation.from_euler("xyz", [np.pi, 0, 0.0])
        * Rotation.from_euler("y", 0.5),
    )


def angles(space, first, second):
    group = space.rotations()["wrist"]
    return (group.read(first) * group.read(second).inv()).magnitude()


@given(st.sampled_from(list(SPELLINGS)), st.integers(0, 9999))
def test_twins_are_the_same_rotation_and_unwrap_to_the_same_numbers(convention, seed):
    space, rng = wrist(convention), np.random.default_rng(seed)
    values = spelt(space, Rotation.from_rotvec(0.2 * SWING[:200]) * Rotation.random(rng=rng))
    mixed = np.where(rng.random((200, 1)) < 0.5, space.rotations()["wrist"].twin(values), values)
    assert angles(space, mixed, values).max() < 1e-7
    unwrap = Unwrap.fit(space, values)
    np.testing.assert_allclose(unwrap.apply(mixed), unwrap.apply(values), atol=1e-7)
    restored = unwrap.invert(unwrap.apply(mixed))
    assert angles(space, restored, values).max() < 1e-7
    assert len(space) == 4 or abs(restored - values).max() < 1e-7


@given(st.sampled_from([360, 4096]), st.sampled_from([0, -0.5]), st.floats(0, 1), st.floats(0.01, 0.9))
def test_angles_come_back_as_they_were_written(period, start, centre, size):
    values = period * ((centre + size * SWING[:, :1]) % 1 + start)
    unwrap = Unwrap.fit(ActionSpace([Dimension("a", period=period)]), values)
    assert abs(np.diff(unwrap.apply(values), axis=0)).max() < period / 4
    np.testing.assert_allclose(unwrap.invert(unwrap.apply(values)), values, atol=1e-6)


@pytest.mark.parametrize("name", ["bins", "fast", "bspline", "cascade"])
def test_a_tokenizer_errs_no_more_on_the_seam_than_off_it(name, tmp_path):
    space, worst = ActionSpace([Dimension("a", "deg", "absolute", period=360)]), []
    for centre in 0, 180:
        chunks = Dataset((centre + 20 * SWING[:, :1] + 180) % 360 - 180, space=space).chunks(16)
        fit_tokenizer(name, chunks).save(tmp_path / str(centre))
        tokenizer = kinelex.load_tokenizer(tmp_path / str(centre))
        decoded = tokenizer.decode(tokenizer.encode(chunks))
        assert abs(decoded).max() <= 180
        assert tokenizer.encode(chunks[:50] + 360).tolist() == tokenizer.encode(chunks[:50]).tolist()
        worst.append(abs(space.difference(decoded, np.asarray(chunks))).max())
    assert worst[1] <= 1.2 * worst[0] < 4


@pytest.mark.parametrize("name", ["bins", "fast", "bspline", "cascade"])
@pytest.mark.parametrize("convention", ["quat_xyzw", "rotvec", "extrinsic_xyz"])
def test_a_tokenizer_keeps_a_rotation_whose_spelling_jumps(name, convention):
    space = wrist(convention)
    chunks = Dataset(pointing_down(space), space=space).chunks(16)
    assert abs(np.diff(chunks.actions, axis=0)).max() > 1
    tokenizer = fit_tokenizer(name, chunks)
    assert angles(space, tokenizer.decode(tokenizer.encode(chunks)), np.asarray(chunks)).max() < 0.05


def test_a_joint_that_winds_keeps_its_turns():
    space = ActionSpace([Dimension("a", "deg", "absolute", period=360, state=0)])
    path = 500 + 400 * SWING[:, :1]
    data = Dataset(path[1:], ENDS, 10, path[:-1], space)
    tokenizer = fit_tokenizer("cascade", data.chunks(10), tolerance=1)
    assert abs(tokenizer.decode(tokenizer.encode(data.chunks(10))) - data.chunks(10)).max() <= 1
    assert abs(data.resample(20).actions[::2] - data.actions).max() < 1e-9
    policy = kinelex.train(data, steps=50, **TINY)
    assert policy.infer({"state": [800], "seed": 0})["actions"][0, 0] == pytest.approx(800, abs=100)


@pytest.mark.parametrize("state", [0, None])
def test_an_encoders_ticks_are_answered_as_ticks(state):
    path = 3000 + 267 * SWING[:, :1]
    space = ActionSpace([Dimension("a", mode="absolute", period=4096, state=state)])
    policy = kinelex.train(Dataset(path[1:], ENDS, 10, path[:-1], space), "regression", steps=200, **TINY)
    assert abs(policy.infer({"state": [3000]})["actions"] - 3000).max() < 200


@pytest.mark.parametrize("convention", ["quat_xyzw", "rotvec", "extrinsic_xyz"])
@pytest.mark.parametrize("tracked", [False, True])
def test_jumps_in_a_rotations_spelling_are_not_learnt(convention, tracked):
    space = wrist(convention, tracked)
    path = pointing_down(space)
    states = np.column_stack([path[:-1], np.diff(SWING, axis=0)] if tracked else [SWING[:-1], np.diff(SWING, axis=0)])
    data = Dataset(path[1:], ENDS, 10, states, space)
    policy, chunks = kinelex.train(data, "regression", steps=300, **TINY), data.chunks(10).sample(40)
    plans = np.array([policy.infer({"state": state})["actions"] for state in states[chunks.starts]])
    assert angles(space, plans[:, :3], chunks[:, :3]).max() < 0.05
    if len(space) == 4:
        assert ((plans[:, 1:] * plans[:, :-1]).sum(-1) > 0.99).all()
    else:
        assert abs(plans).max() <= np.pi + 1e-9


def test_resampling_keeps_the_datas_spelling():
    space = ActionSpace([Dimension("a", mode="absolute", period=360)])
    resampled = Dataset([[10.0], [20], [350], [4]], [2, 4], 10, space=space).resample(20)
    assert resampled.actions.ravel().tolist() == [10, 15, 20, 20, 350, 357, 4, 4]
    negative = -Rotation.from_rotvec(0.2 * SWING[:9]).as_quat()
    np.testing.assert_allclose(Dataset(negative, fps=10, space=wrist("quat_xyzw")).resample(20).actions[::2], negative)
