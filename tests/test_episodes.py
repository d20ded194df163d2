"""Episodes are found, never assumed."""

import numpy as np
import pytest

from kinelex import KinelexError, load_dataset
from tests import writers
from tests.writers import assert_holds, random_episodes

LENGTHS = [6, 9, 7]
EPISODES = random_episodes(LENGTHS)
ACTIONS, STATES, ENDS = writers.columns(EPISODES).values()
IDS = np.repeat(range(3), LENGTHS)
FRAMES = np.concatenate([np.arange(length) for length in LENGTHS])
LAST = np.isin(np.arange(22), ENDS - 1)


def log(**marks):
    return {"action": ACTIONS, "state": STATES} | marks


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_number": IDS},
        {"episode_num": IDS + 1},
        {"trial": 7 - IDS},
        {"demo_index": IDS},
        {"Episode": np.array(["pick", "place", "push"])[IDS]},
        {"dones": LAST},
        {"terminals": LAST & (IDS != 1), "timeouts": LAST & (IDS == 1)},
        {"episode_starts": FRAMES == 0},
        {"episode_starts": ENDS - LENGTHS},
        {"traj_lengths": LENGTHS},
        {"Episode_Ends": ENDS},
        {"step": FRAMES},
        {"episode": 0 * IDS, "time": FRAMES / 10},
        {"timestamp": 1.7e9 + np.arange(22) / 10 + 58 * IDS},
        {"episode": IDS % 2, "time": FRAMES / 10},
        {"episode": IDS % 2, "frame": FRAMES},
        {"episode": IDS % 2},
        {"episode_length": np.repeat(LENGTHS, LENGTHS)},
        {"elapsed": FRAMES / 10},
        {"recv_time": 1.7e9 + np.arange(22) / 10 + 58 * IDS},
        {"stamp": 17 * 10**17 + np.arange(22) * 10**8 + 58 * 10**9 * IDS},
        {"episode": 0 * IDS, "frame": np.arange(22), "time": FRAMES / 10},
    ],
    ids=lambda marks: "+".join(marks),
)
def test_whatever_marks_episodes_cuts_them(tmp_path, marks):
    np.savez(tmp_path / "log.npz", **log(**marks))
    assert_holds(load_dataset(tmp_path), EPISODES)


def test_flags_cut_an_hdf5_file(tmp_path):
    path = writers.hdf5(tmp_path / "d4rl.hdf5", {"actions": ACTIONS, "observations": STATES, "terminals": LAST})
    assert_holds(load_dataset(path), EPISODES)


@pytest.mark.parametrize("marks", [{"episode": IDS, "time": FRAMES / 10}, {"time": np.arange(22) / 10 + 58 * IDS}])
def test_rows_saved_newest_first_run_forwards(marks):
    assert_holds(load_dataset({name: values[::-1] for name, values in log(**marks).items()}), EPISODES)


def test_shuffled_rows_that_could_be_either_demonstrations_are_refused():
    order = np.random.default_rng(0).permutation(22)
    with pytest.raises(KinelexError, match="would mix several demonstrations"):
        load_dataset({name: values[order] for name, values in log(episode=IDS % 2, time=FRAMES / 10).items()})


@pytest.mark.parametrize(
    "marks",
    [
        {"take": IDS},
        {"batch": IDS},
        {"reset": FRAMES == 0},
        {"cuts": ENDS},
        {"ep_ranges": np.stack([ENDS - LENGTHS, ENDS], 1)},
    ],
)
def test_a_column_that_may_mark_episodes_is_asked_about(marks):
    (name,) = marks
    with pytest.raises(KinelexError, match=f"'{name}' looks as if it marks episodes.*--episode-column"):
        load_dataset(log(**marks))
    assert_holds(load_dataset(log(**marks), episode_column=name), EPISODES)
    assert load_dataset(log(**marks), episode_column="").episode_ends.tolist() == [22]


@pytest.mark.parametrize("other", [{"done": LAST}, {"session": IDS}])
def test_ids_that_another_column_contradicts_are_asked_about(other):
    arrays, both = log(episode=IDS // 2, **other), ",".join(["episode", *other])
    with pytest.raises(KinelexError, match=f"--episode-column '{both}' if it does, or --episode-column 'episode'"):
        load_dataset(arrays)
    assert_holds(load_dataset(arrays, episode_column=both), EPISODES)


@pytest.mark.parametrize("suffix", ["h5", "npz", "zarr"])
@pytest.mark.parametrize(
    "template", ["ep{i}/{role}", "pick/run_{i}/{role}", "ep{i}_{role}", "{role}/ep_{i}", "{role}/{i}"]
)
def test_groups_in_a_file_are_episodes(tmp_path, suffix, template):
    arrays = {
        template.format(i=i, role=role): values
        for i, episode in enumerate(EPISODES)
        for role, values in zip(["actions", "states"], episode, strict=True)
    }
    write = {"h5": writers.hdf5, "zarr": writers.zarr_arrays, "npz": lambda path, arrays: np.savez(path, **arrays)}
    write[suffix](tmp_path / f"log.{suffix}", arrays | {"calibration": np.ones(3)})
    assert_holds(data := load_dataset(tmp_path), EPISODES)
    assert "not used: calibration" in data.notes[0]


@pytest.mark.parametrize("names", [("actions/0", "actions/1"), ("left/action", "right/action")])
def test_groups_that_could_be_two_arms_are_not_taken_for_episodes(names):
    with pytest.raises(KinelexError, match="Cannot tell which column"):
        load_dataset(dict.fromkeys(names, ACTIONS))


def test_a_final_observation_has_no_action():
    states = np.insert(STATES, ENDS, 99, axis=0)
    assert_holds(load_dataset({"action": ACTIONS, "obs": states, "dones": LAST}), EPISODES)
    rows = {"action": np.insert(ACTIONS, ENDS, np.nan, 0), "obs": states, "episode": np.insert(IDS, ENDS, range(3))}
    assert_holds(load_dataset(rows), EPISODES)
    with pytest.raises(KinelexError, match="24 rows, for 22 actions in 3 episodes"):
        _ = load_dataset({"action": ACTIONS, "obs": states[1:], "dones": LAST}).states


def test_a_task_belongs_to_its_frame():
    tasks = np.where(FRAMES < 3, "reach", "lift")
    data = load_dataset(log(episode=IDS, task=tasks))
    assert data.frame_tasks.tolist() == tasks.tolist()
    assert data.select([2]).frame_tasks.tolist() == ["reach"] * 3 + ["lift"] * 4
