"""Numbers land in the right place, and every column is accounted for."""

import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from kinelex import KinelexError, load_dataset
from tests import writers
from tests.conftest import python
from tests.writers import assert_holds, random_episodes

EPISODES = random_episodes([4, 6])
ACTIONS, STATES, ENDS = writers.columns(EPISODES).values()


def save(path, columns):
    if path.suffix == ".csv":
        return writers.text(path, columns)
    pq.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_columns_are_matched_by_name_across_files(tmp_path, suffix):
    for i, (actions, states) in enumerate(EPISODES):
        names = ["action_x", "action_y", "action_z", "state_x", "state_y"]
        columns = list(zip(names, np.hstack([actions, states]).T, strict=True))
        save(tmp_path / f"{i}.{suffix}", dict(columns[::-1] if i else columns))
    assert_holds(data := load_dataset(tmp_path), EPISODES)
    assert list(data.state_names) == ["state_x", "state_y"]


@pytest.mark.parametrize("template", ["ep{i}/{role}.npy", "ep{i}_{role}.npy", "{role}_{i}.npy", "{role}/{i}.npy"])
def test_npy_files_of_states_are_not_more_actions(tmp_path, template):
    episodes = random_episodes([4, 6], dims=2)
    for i, episode in enumerate(episodes):
        for role, values in zip(["actions", "states"], episode, strict=True):
            (path := tmp_path / template.format(i=i, role=role)).parent.mkdir(exist_ok=True)
            np.save(path, values)
    assert_holds(load_dataset(tmp_path), episodes)


def test_an_actions_own_clock_is_no_dimension(tmp_path):
    columns = {"action_0": ACTIONS[:, 0], "action_1": ACTIONS[:, 1], "action_timestamp": np.arange(10) / 20}
    data = load_dataset(save(tmp_path / "log.csv", columns))
    np.testing.assert_array_equal(data.actions, ACTIONS[:, :2])
    assert (data.fps, data.columns["action_timestamp"]) == (20, "clock")


@pytest.mark.parametrize("other", ["gripper", "gripper_cmd", "base_action", "action_gripper", "torso_command"])
def test_what_could_be_part_of_the_action_is_never_left_out_silently(other):
    arrays = {"action": ACTIONS, other: STATES[:, 0]}
    with pytest.raises(KinelexError, match=f"{other}.*--action 'action,{other}'"):
        load_dataset(arrays)
    np.testing.assert_array_equal(load_dataset(arrays, action=f"action,{other}").actions[:, 3], STATES[:, 0])
    assert load_dataset(arrays, action="action").columns[other] == "not used"


def test_inspect_lists_every_column(tmp_path, cli):
    arrays = {"action": ACTIONS, "state": STATES, "episode_ends": ENDS, "time": np.arange(10) / 10, "torque": STATES}
    arrays |= {"wrist": np.zeros((10, 8, 8, 3), np.uint8), "depth": np.ones((10, 8, 8), np.uint16), "task": ["go"] * 10}
    np.savez(path := tmp_path / "log.npz", **arrays)
    assert load_dataset(path).columns == {
        "action": "action",
        "state": "state",
        "episode_ends": "episode mark",
        "time": "clock",
        "torque": "not used",
        "wrist": "camera",
        "depth": "not used: depth",
        "task": "task text",
    }
    assert ["not", "used", "torque"] in [line.split() for line in cli("inspect", path).splitlines()]


def test_a_lost_chunk_of_the_state_is_not_read_as_zeros(tmp_path):
    store = writers.zarr_store(tmp_path, random_episodes([40]))
    (store / "data/state/0.0").unlink()
    with pytest.raises(KinelexError, match=r"state/0\.0 has no file"):
        _ = load_dataset(store).states


@pytest.mark.parametrize(
    "text",
    [
        "# arm, left, day 2, run 7, good\naction_0,action_1\n0.5,1\n1.5,0\n",
        "label,action_0,action_1\n#1,0.5,1\n#2,1.5,0\n",
        "action_0,action_1\n0.5,True\n1.5,FALSE\n",
        "action_0,action_1\nrad,m/s\n0.5,1\n1.5,0\n",
        ',action\n0,"[0.5, 1.0]"\n1,"[1.5, 0.0]"\n',
        "action\n[0.5 1. ]\n[1.5 0. ]\n",
        'action\n"[np.float32(0.5), np.float32(1.0)]"\n"[np.float32(1.5), np.float32(0.0)]"\n',
        "# action_0 action_1\n5.0e-01 1.0e+00\n1.5e+00 0.0e+00\n",
        "# action_0,action_1\n5.0e-01,1.0e+00\n1.5e+00,0.0e+00\n",
    ],
)
def test_text_as_programs_write_it(tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    assert load_dataset(tmp_path).actions.tolist() == [[0.5, 1], [1.5, 0]]


@pytest.mark.parametrize(
    "template", ["2024-03-01T10:00:00.{}-05:00", "2024-03-01 10:00:00.{}", "2024-03-01T10:00:00.{}Z", "10:00:00.{}"]
)
def test_times_as_programs_write_them(tmp_path, template):
    times = [template.format(f"{50 * i:03}") for i in range(10)]
    assert load_dataset(save(tmp_path / "log.csv", {"time": times, "action_0": ACTIONS[:, 0]})).fps == 20


def test_text_in_an_old_encoding(tmp_path):
    (tmp_path / "log.csv").write_bytes("task,action_0\nsaisir le café,1\nsaisir le café,2\n".encode("cp1252"))
    with pytest.raises(KinelexError, match="--encoding"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, encoding="cp1252").tasks == ["saisir le café"]


def test_arrow_tensor_columns(tmp_path):
    tensors = {"action": ACTIONS, "state": STATES}
    path = save(tmp_path / "a.parquet", {k: pa.FixedShapeTensorArray.from_numpy_ndarray(v) for k, v in tensors.items()})
    assert_holds(load_dataset(path), [(ACTIONS, STATES)])


def test_episodes_stacked_in_one_array(tmp_path):
    episodes = random_episodes([5, 5, 5])
    actions, states = map(np.stack, zip(*episodes, strict=True))
    assert_holds(load_dataset(writers.hdf5(tmp_path / "a.h5", {"actions": actions, "states": states})), episodes)
    padded = load_dataset({"actions": actions, "states": states, "lengths": [5, 2, 4]})
    assert_holds(padded, [(a[:n], s[:n]) for (a, s), n in zip(episodes, [5, 2, 4], strict=True)])


def test_whole_hdf5_files_are_not_called_damaged(tmp_path):
    path = writers.robomimic(tmp_path, EPISODES)
    with h5py.File(path, "a") as file:
        file["data/metadata/robot"], file.attrs["fps"] = "panda", [10]
        file.flush()
        assert_holds(data := load_dataset(path), EPISODES)  # while it is open elsewhere
    assert data.fps == 10
    assert "metadata" in data.notes[0]


@pytest.mark.parametrize("inside", [".", "replay.zarr"])
def test_a_zipped_zarr_store_or_folder(tmp_path, inside):
    store = writers.zarr_store(tmp_path, EPISODES)
    archive = shutil.make_archive(tmp_path / "copy", "zip", store if inside == "." else tmp_path, inside)
    assert_holds(load_dataset(archive), EPISODES)


def test_a_stated_total_is_checked_against_the_rows(tmp_path):
    with h5py.File(path := writers.robomimic(tmp_path, EPISODES), "a") as file:
        file["data"].attrs["total"] = 25
    assert "claims 25 frames, but the rows hold 10" in load_dataset(path).notes[0]


def test_limits_are_checked_from_the_metadata_under_a_cap_on_memory(tmp_path):
    rows = pa.table({"action": pa.FixedSizeListArray.from_arrays(np.zeros(5_600_000, np.float32), 14)})
    with pq.ParquetWriter(tmp_path / "long.parquet", rows.schema) as writer:
        for _ in range(100):
            writer.write_table(rows)
    with h5py.File(tmp_path / "wide.h5", "w") as file:
        file.create_dataset("action", (100_000, 5000), "f8", chunks=(10, 5000))
    store = zarr.open_group(tmp_path / "long.zarr", mode="w", zarr_format=2)
    store.create_array("data/action", shape=(10**9, 14), dtype="f4")
    code = f"""
import json, pathlib, resource, kinelex
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for file in sorted(pathlib.Path({json.dumps(str(tmp_path))}).iterdir()):
    try:
        kinelex.load_dataset(file)
    except kinelex.KinelexError as error:
        print(error)
"""
    assert ["past the limit" in line for line in python(code).splitlines()] == [True] * 3
