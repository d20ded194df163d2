"""Random episodes in each layout, with columns shuffled and others added: the same arrays, or a named refusal."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinelex import KinelexError, load_dataset
from tests import writers
from tests.writers import assert_holds, random_episodes

EXTRA_NAMES = [
    "reward",
    "success",
    "battery",
    "operator_id",
    "torque",
    "next_obs",
    "action_timestamp",
    "action_is_pad",
    "gripper",
    "base_cmd",
    "action_extra",
    "prev_action",
    "run_id",
    "segment",
    "camera_exposure",
    "state_timestamp",
    "index",
]
EXTRA_VALUES = {
    "noise": lambda rng, n: rng.normal(size=n),
    "constant": lambda _, n: np.full(n, 3),
    "counter": lambda _, n: np.arange(n),
    "flags": lambda rng, n: rng.integers(0, 2, n),
    "blocks": lambda _, n: np.arange(n) // 4,
}


def marks(kind, lengths):
    """Columns that say where episodes lie, for a table that holds them end to end."""
    ids, frames = np.repeat(range(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    return {
        "ids": {"episode_index": ids, "frame_index": frames},
        "reused ids": {"Trial": ids % 2, "time": frames / 10},
        "dones": {"done": np.append(frames[1:], 0) == 0},
        "starts": {"is_first": frames == 0},
        "restarts": {"timestamp": frames / 10},
        "pauses": {"timestamp": 1.7e9 + np.arange(len(ids)) / 10 + 30 * ids},
        "lengths": {"traj_lengths": np.array(lengths)},
        "ends": {"episode_ends": np.cumsum(lengths)},
    }[kind]


def scalars(columns):
    """Each vector as one column a number."""
    parts = ({k: v} if v.ndim == 1 else {f"{k}_{i}": x for i, x in enumerate(v.T)} for k, v in columns.items())
    return {name: values for part in parts for name, values in part.items()}


def table(columns):
    return pa.table({name: list(values) if values.ndim > 1 else values for name, values in columns.items()})


def feather(path, columns):
    with pa.ipc.new_file(path, table(columns).schema) as writer:
        writer.write_table(table(columns))


FORMATS = {
    "csv": writers.text,
    "parquet": lambda path, columns: pq.write_table(table(columns), path),
    "arrow": feather,
    "npz": lambda path, columns: np.savez(path, **columns),
    "h5": writers.hdf5,
    "zarr": lambda path, columns: writers.zarr_arrays(path, {f"data/{k}": v for k, v in columns.items()}),
}


def groups(template):
    def write(folder, episodes):
        arrays = {f"{template.format(i)}/{k}": v for i, columns in enumerate(episodes) for k, v in columns.items()}
        writers.hdf5(folder / "demos.h5", arrays)

    return write


def files(suffix):
    return lambda folder, episodes: [FORMATS[suffix](folder / f"ep{i}.{suffix}", e) for i, e in enumerate(episodes)]


def npy_folders(folder, episodes):
    for i, columns in enumerate(episodes):
        (folder / f"ep{i}").mkdir()
        for name, values in columns.items():
            np.save(folder / f"ep{i}" / name, values)


def lerobot(folder, episodes):
    writers.lerobot(folder, random_episodes([3] * len(episodes)))
    for i, columns in enumerate(episodes):
        frames = np.arange(len(columns["observation.state" if "action" in columns else "state.arm"]))
        own = columns | {"episode_index": np.full(len(frames), i), "frame_index": frames}
        pq.write_table(table(own), folder / f"data/chunk-000/episode_{i:06d}.parquet")


def groot(folder, episodes):
    lerobot(folder, episodes)
    parts = {"action": ["arm", "jaw"], "state": ["arm"]}
    modality = {role: {name: {"original_key": f"{role}.{name}"} for name in names} for role, names in parts.items()}
    (folder / "meta/modality.json").write_text(json.dumps(modality))


def umi(folder, episodes):
    arrays = {f"data/{name}": np.concatenate([columns[name] for columns in episodes]) for name in episodes[0]}
    ends = np.cumsum([len(columns["robot0_eef_pos"]) for columns in episodes])
    writers.zarr_arrays(folder / "umi.zarr", arrays | {"meta/episode_ends": ends})


def bags(folder, episodes):
    for i, columns in enumerate(episodes):
        rows = {name: values.reshape(len(values), -1) for name, values in columns.items()}
        topics = {
            f"/{name}": [(1 + t / 10, writers.joints([], row)) for t, row in enumerate(values)]
            for name, values in rows.items()
        }
        writers.bag(folder / f"run_{i}", topics)


def plain(actions, states):
    return {"action": actions, "state": states}


def final(states):
    return np.vstack([states, states[:1]])


LAYOUTS = {  # how an episode's columns are named, and how all episodes are written
    **{suffix: (plain, files(suffix)) for suffix in FORMATS if suffix != "csv"},
    "csv": (lambda a, s: scalars(plain(a, s)), files("csv")),
    "npy": (plain, npy_folders),
    "gym": (lambda a, s: {"actions": a, "observations": final(s)}, files("npz")),
    "aloha": (lambda a, s: {"action": a, "observations/qpos": s, "observations/qvel": -s}, files("h5")),
    "mobile aloha": (lambda a, s: {"action": a[:, :5], "base_action": a[:, 5:], "observations/qpos": s}, files("h5")),
    "robotwin": (lambda a, _: {"joint_action/vector": a, "joint_action/left_arm": a[:, :6]}, files("h5")),
    "robocasa": (lambda a, s: {"actions": a, "actions_abs": -a, "obs/joints": s, "states": -s}, groups("data/demo_{}")),
    "maniskill": (lambda a, s: {"actions": a, "obs": final(s), "terminated": a[:, 0] > 0}, groups("traj_{}")),
    "umi": (
        lambda a, _: {
            "robot0_eef_pos": a[:, :3],
            "robot0_eef_rot_axis_angle": a[:, 3:6],
            "robot0_gripper_width": a[:, 6:],
        },
        umi,
    ),
    "lerobot": (lambda a, s: {"action": a, "observation.state": s}, lerobot),
    "groot": (lambda a, s: {"action.arm": a[:, :6], "action.jaw": a[:, 6:], "state.arm": s}, groot),
    "rlds": (lambda a, s: {"action": a, "observation/state": s}, writers.tfrecords),
    "ros": (lambda a, s: {"joint_commands": a, "joint_states": s}, bags),
}
LENGTHS = st.lists(st.integers(3, 12), min_size=1, max_size=11)
EXTRAS = st.dictionaries(st.sampled_from(EXTRA_NAMES), st.sampled_from(list(EXTRA_VALUES)), max_size=3)


def untidy(columns, rows, extras, rng):
    items = list((columns | {name: EXTRA_VALUES[kind](rng, rows) for name, kind in extras.items()}).items())
    return dict(items[i] for i in rng.permutation(len(items)))


def assert_same_or_refused(folder, episodes, extras):
    try:
        data = load_dataset(folder, fps=10)
        _ = data.states
    except KinelexError as error:
        named = [name for name in extras if name in str(error)]
        assert named, error
        assert "--action" in str(error) or "--episode-column" in str(error)
    else:
        assert_holds(data, episodes)
        assert set(extras) <= {name.lstrip("/") for name in data.columns}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=10)
@given(LENGTHS, EXTRAS, st.integers(0, 1000))
def test_episodes_kept_apart(tmp_path_factory, layout, lengths, extras, seed):
    (name, write), rng = LAYOUTS[layout], np.random.default_rng(seed)
    episodes, folder = random_episodes(lengths, 7, seed), tmp_path_factory.mktemp("log")
    write(folder, [untidy(name(*episode), len(episode[0]), extras, rng) for episode in episodes])
    if layout in ("robotwin", "umi"):
        episodes = [(actions, actions) for actions, _ in episodes]
    assert_same_or_refused(folder, episodes, extras)


@pytest.mark.parametrize("suffix", FORMATS)
@settings(max_examples=30)
@given(LENGTHS, EXTRAS, st.integers(0, 1000), st.data())
def test_episodes_end_to_end(tmp_path_factory, suffix, lengths, extras, seed, draws):
    kinds = ["ids", "reused ids", "dones", "starts", "restarts", "pauses"]
    kind = draws.draw(st.sampled_from(kinds + (["lengths", "ends"] if suffix in ("npz", "h5", "zarr") else [])))
    episodes, folder = random_episodes(lengths, 11, seed), tmp_path_factory.mktemp("log")
    columns = plain(*map(np.concatenate, zip(*episodes, strict=True))) | marks(kind, lengths)
    columns = scalars(columns) if suffix == "csv" or seed % 4 == 0 else columns
    FORMATS[suffix](folder / f"log.{suffix}", untidy(columns, sum(lengths), extras, np.random.default_rng(seed)))
    assert_same_or_refused(folder, episodes, extras)
