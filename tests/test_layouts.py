"""Published layouts, each written here as its own writer's source does."""

import json
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinelex import KinelexError, load_dataset
from tests import writers
from tests.writers import assert_holds, random_episodes

EPISODES = random_episodes([4, 6], dims=7)
ACTIONS, STATES, ENDS = writers.columns(EPISODES).values()


def test_maniskill(tmp_path):
    arrays = {}
    for i, (actions, states) in enumerate(EPISODES):
        observed = np.vstack([states, [9, 9]])
        arrays |= {f"traj_{i}/actions": actions, f"traj_{i}/terminated": np.arange(len(actions)) > 1}
        arrays |= {f"traj_{i}/obs/agent/qpos": observed[:, :1], f"traj_{i}/obs/extra/goal": observed[:, 1:]}
        arrays[f"traj_{i}/obs/sensor_param/base_camera/intrinsic_cv"] = np.ones((len(observed), 3, 3))
        arrays[f"traj_{i}/obs/sensor_data/base_camera/rgb"] = np.full((len(observed), 4, 4, 3), i, np.uint8)
    settings = {"env_id": "PickCube-v1", "env_kwargs": {"sim_config": {"control_freq": 20}}}
    (tmp_path / "trajectory.json").write_text(json.dumps({"env_info": settings, "episodes": []}))
    assert_holds(data := load_dataset(writers.hdf5(tmp_path / "trajectory.h5", arrays)), EPISODES)
    assert (data.fps, data.tasks) == (20, ["PickCube-v1"] * 2)
    np.testing.assert_array_equal(data.frames("obs/sensor_data/base_camera/rgb", 1), np.ones((6, 4, 4, 3)))


def test_robotwin(tmp_path):
    for folder in "data", "instructions":
        (tmp_path / folder).mkdir()
    for i, (actions, _) in enumerate(EPISODES):
        arrays = {"joint_action/vector": actions, "joint_action/left_arm": actions[:, :6]}
        arrays["observation/head_camera/intrinsic_cv"] = np.ones((len(actions), 3, 3))
        writers.hdf5(tmp_path / f"data/episode{i}.hdf5", arrays)
        (tmp_path / f"instructions/episode{i}.json").write_text(json.dumps({"seen": [f"lift block {i}"]}))
    assert_holds(data := load_dataset(tmp_path), [(actions, actions) for actions, _ in EPISODES])
    assert data.tasks == ["lift block 0", "lift block 1"]


def test_mobile_aloha_keeps_its_base(tmp_path):
    for i, (actions, states) in enumerate(EPISODES):
        arrays = {"base_action": actions[:, 5:], "action": actions[:, :5], "observations/qpos": states}
        writers.hdf5(tmp_path / f"episode_{i}.hdf5", arrays)
    assert_holds(load_dataset(tmp_path), EPISODES)


def test_umi(tmp_path):
    parts = {"eef_pos": ACTIONS[:, :3], "eef_rot_axis_angle": ACTIONS[:, 3:6], "gripper_width": ACTIONS[:, 6:]}
    arrays = {f"data/robot0_{name}": values for name, values in parts.items()}
    arrays |= {"data/robot0_demo_start_pose": ACTIONS[:, :6], "meta/episode_ends": ENDS}
    data = load_dataset(writers.zarr_arrays(tmp_path / "dataset.zarr", arrays))
    assert_holds(data, [(actions, actions) for actions, _ in EPISODES])
    assert [dimension.convention for dimension in data.space.dimensions[2:5]] == [None, "rotvec", "rotvec"]


def robosuite(path, controller, actions, hands):
    arrays = {"data/demo_0/actions": actions, "data/demo_0/obs/robot0_eef_pos": hands}
    with h5py.File(writers.hdf5(path, arrays), "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"controller_configs": controller}})
    return load_dataset(path)


OSC = {"type": "OSC_POSE", "control_delta": True}


@pytest.mark.parametrize("controller", [OSC, {"type": "BASIC", "body_parts": {"right": OSC | {"input_type": "delta"}}}])
def test_the_rows_decide_whether_a_controllers_actions_are_deltas(tmp_path, controller):
    hands = [0.1, 0, 0.9] + 0.02 * ACTIONS[:, :3]
    deltas = robosuite(tmp_path / "ph.hdf5", controller, 0.3 * ACTIONS, hands)
    poses = robosuite(tmp_path / "abs.hdf5", controller, np.hstack([hands + 0.01, ACTIONS[:, 3:]]), hands)
    assert [data.space.dimensions[2].mode for data in (deltas, poses)] == ["delta", "absolute"]
    assert "flagged for deltas" in poses.notes[0]


def test_robocasa_has_an_instruction_for_each_demonstration(tmp_path):
    with h5py.File(path := writers.robomimic(tmp_path, EPISODES), "a") as file:
        for i, text in enumerate(["open the drawer", "close the door"]):
            file[f"data/demo_{i}"].attrs["ep_meta"] = json.dumps({"lang": text})
            file[f"data/demo_{i}/action_dict/rel_pos"] = EPISODES[i][0][:, :3]
    assert_holds(data := load_dataset(path), EPISODES)
    assert data.tasks == ["open the drawer", "close the door"]


def lerobot_with(folder, columns):
    """A LeRobot dataset whose action and state are `columns` instead."""
    path = next(writers.lerobot(folder, EPISODES, "v3.0").rglob("*.parquet"))
    table = pq.read_table(path).drop_columns(["action", "observation.state"])
    for name, values in columns.items():
        table = table.append_column(name, pa.array(list(values)))
    pq.write_table(table, path)
    return folder


@pytest.mark.parametrize(
    "names",
    [("observation.state", "observation.environment_state"), ("observation.state.left", "observation.state.right")],
)
def test_lerobot_states_in_several_columns(tmp_path, names):
    columns = {"action": ACTIONS, names[0]: STATES[:, :1], names[1]: STATES[:, 1:]}
    assert_holds(load_dataset(lerobot_with(tmp_path, columns)), EPISODES)


def test_groots_modality_file_joins_split_columns_in_its_order(tmp_path):
    lerobot_with(tmp_path, {"action.jaw": ACTIONS[:, 6:], "action.arm": ACTIONS[:, :6], "state.arm": STATES})
    modality = {
        role: {name: {"start": 0, "end": end, "original_key": f"{role}.{name}"} for name, end in parts.items()}
        for role, parts in {"action": {"arm": 6, "jaw": 1}, "state": {"arm": 2}}.items()
    }
    (path := tmp_path / "meta/modality.json").write_text(json.dumps(modality))
    assert_holds(load_dataset(tmp_path), EPISODES)
    path.write_text(json.dumps(modality).replace("action.jaw", "action.hand"))
    with pytest.raises(KinelexError, match=r"modality\.json takes action\.jaw from 'action\.hand'"):
        load_dataset(tmp_path)


def test_lerobot_further_down_keeps_its_metadata(tmp_path):
    writers.lerobot(tmp_path / "clone", EPISODES)
    assert_holds(data := load_dataset(tmp_path), EPISODES)
    assert data.tasks == ["stack"] * 2


def test_foreign_parquet_files_in_a_lerobot_folder_are_named_and_left(tmp_path):
    writers.lerobot(tmp_path, EPISODES, "v3.0")
    pq.write_table(pa.table({"note": ["good"]}), tmp_path / "data/chunk-000/file-007.parquet")
    pq.write_table(writers.table(EPISODES), tmp_path / "data/train-00000-of-00001.parquet")
    assert_holds(data := load_dataset(tmp_path), EPISODES)
    assert "file-007.parquet, data/train-00000" in data.notes[0]


def tensor(*shape, dtype="float32", encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def test_taco_plays_alternative_actions_are_never_joined(tmp_path):
    steps = [
        {
            f"action/{name}": scale * a
            for name, scale in [("actions", 2), ("rel_actions_gripper", 3), ("rel_actions_world", 1)]
        }
        | {"action/terminate_episode": 0 * a[:, 0], "observation/robot_obs": s}
        | {"observation/depth_static": np.ones((len(a), 15, 20), np.float32)}
        for a, s in EPISODES
    ]
    writers.tfrecords(tmp_path, steps, {"observation/depth_static": tensor(15, 20)})
    with pytest.raises(KinelexError, match=r"action/actions, action/rel_actions_gripper, action/rel_actions_world\."):
        load_dataset(tmp_path)
    assert_holds(load_dataset(tmp_path, action="action/rel_actions_world"), EPISODES)


def test_language_tables_instruction_and_compressed_tensors(tmp_path):
    instruction = np.frombuffer("push the café cup".encode().ljust(512, b"\0"), np.uint8).astype(np.int32)
    steps = [
        {"action": a, "observation/state": [zlib.compress(row.tobytes()) for row in s]}
        | {"observation/instruction": np.tile(instruction, (len(a), 1))}
        for a, s in EPISODES
    ]
    features = {"observation/state": tensor(2, encoding="zlib"), "observation/instruction": tensor(512, dtype="int32")}
    assert_holds(data := load_dataset(writers.tfrecords(tmp_path, steps, features)), EPISODES)
    assert data.tasks == ["push the café cup"] * 2
