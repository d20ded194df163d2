import io

import numpy as np
import pytest
from PIL import Image

import kinelex
from kinelex import ActionSpace, Dataset, Dimension
from kinelex.analysis.ambiguity import measure_ambiguity
from tests.motions import fork, from_paths, out_and_back


def choices(targets, states, steps=4, **options):
    """One episode for each target, which it holds."""
    states = np.reshape(states, (len(targets), -1)).repeat(steps, 0)
    return Dataset(np.repeat(targets, steps)[:, None], steps * np.arange(1, len(targets) + 1), 4, states, **options)


def measured(data, horizon=10):
    return measure_ambiguity(data, horizon, np.ones(len(data.space)))


def share(data):
    return measured(data, 2).share


@pytest.mark.parametrize("seed", range(4))
def test_modes_are_told_from_noise_and_from_what_the_state_decides(seed):
    rng = np.random.default_rng(seed)
    sides, noise, cue = rng.permutation(np.repeat([-1.0, 1.0], 50)), rng.normal(size=(100, 3)), rng.normal(size=100)
    assert share(choices(sides, np.zeros(100))) > 0.9
    assert share(choices(sides + 0.1 * cue, noise)) > 0.8
    assert share(choices(sides, sides)) == 0
    assert share(choices(np.sign(cue), cue)) == 0
    assert share(choices(sides, np.column_stack([1e-3 * sides, noise]))) == 0
    assert share(choices(sides, noise, tasks=[f"go {side}" for side in sides])) == 0
    for one_mode in cue, rng.uniform(-1, 1, 100), rng.standard_t(3, 100):
        assert share(choices(one_mode, noise)) <= 0.1


def test_the_average_of_two_modes_is_a_chunk_nobody_demonstrated():
    moment = measured(choices(np.resize([-1.0, 1.0], 20), np.zeros(20)), 2).moments[0]
    assert abs(moment.average[0]) < 0.06
    assert {abs(chunk[0]) for chunk in moment.chunks} == {1}


def test_one_episode_is_never_ambiguous_with_itself():
    actions = np.tile(np.resize([-1.0, -1, 1, 1], 40), 20)[:, None]
    assert share(Dataset(actions, 40 * np.arange(1, 21), 10, np.tile(np.arange(40.0), 20)[:, None])) == 0


@pytest.mark.parametrize("seed", range(2))
def test_recent_motion_resolves_out_and_back(seed):
    result = measured(out_and_back(seed))
    assert (result.has_forks, result.moments) == (False, [])
    assert result.share <= 0.01 < 0.15 < result.by_inputs["the state"]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("delay", ["speed", "pause"])
def test_one_path_at_two_timings_is_no_fork(seed, delay):
    rng = np.random.default_rng(seed)
    steps = np.arange(41)

    def path(late):
        phase = (steps / (20 + 20 * late) if delay == "speed" else (steps - 3 - 6 * late) / 20).clip(0, 1)
        return np.column_stack([np.cos(3 * phase), np.sin(3 * phase)])

    result = measured(from_paths([path(late) for late in rng.integers(2, size=60)], rng))
    assert result.has_forks is False
    assert result.timing_share > 0.02
    assert "only in timing" in result.explanation


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("cue", [None, "camera", "prompt"])
def test_a_fork_is_ambiguous_unless_a_camera_or_the_prompt_gives_the_side(seed, cue):
    result = measured(fork(seed, cue))
    assert result.by_inputs["the state"] > 0.15
    assert result.has_forks is (cue is None)
    assert result.share > 0.15 if cue is None else result.share <= 0.01
    if cue == "camera":
        assert result.by_inputs["and the camera front alone"] <= 0.01
        assert result.by_inputs["and the camera wall alone"] > 0.15


def test_a_fork_shows_the_frames_from_which_each_path_was_taken():
    data = fork(0)
    data.cameras["wall"] = lambda rows: (np.full((20, 30, 3), 200, np.uint8) for _ in rows)
    moment = measured(data).moments[0]
    pictures = [np.asarray(Image.open(io.BytesIO(file))) for file in moment.pictures["wall"]]
    assert [(picture.shape, picture.mean()) for picture in pictures] == [((20, 30, 3), 200)] * 2
    assert (moment.dimension, moment.frame <= 10) == ("action_1", True)
    assert np.ptp([chunk[0] for chunk in moment.chunks]) < 0.3


def test_deltas_are_compared_by_where_they_lead():
    data = fork(0)
    space = ActionSpace([Dimension(name, mode="delta") for name in "xy"])
    deltas = Dataset(data.actions - data.states, data.episode_ends, 10, data.states, space)
    assert measure_ambiguity(deltas, 10, kinelex.Normalizer.fit(deltas.actions).scale).has_forks


def test_it_says_when_the_data_cannot_tell():
    sides, rng = np.resize([-1.0, 1.0], 40), np.random.default_rng(0)
    cases = {
        "no states": Dataset(sides.repeat(2)[:, None], np.arange(2, 82, 2)),
        "too few": choices(sides[:6], np.zeros(6)),
        "come near": from_paths(rng.normal(size=(40, 1, 6)) + rng.normal(0, 0.05, (40, 30, 6)).cumsum(1), rng),
    }
    for reason, data in cases.items():
        result = measured(data, 2)
        assert (result.share, result.has_forks) == (None, None)
        assert reason in result.explanation
    assert "unread camera (wrist)" in measured(choices(sides, 0 * sides, absent_cameras=["wrist"]), 2).explanation
