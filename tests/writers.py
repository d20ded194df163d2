"""Write episodes, each a pair of actions and states, in every format that Kinelex reads. The rate is 10 Hz."""

import json
import struct

import google_crc32c
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

ROS = get_typestore(Stores.ROS2_JAZZY)


def table(episodes, first=0):
    frames = np.concatenate([np.arange(len(actions)) for actions, _ in episodes])
    actions, states = (pa.array(list(np.concatenate(part))) for part in zip(*episodes, strict=True))
    ids = np.repeat(np.arange(len(episodes)) + first, [len(actions) for actions, _ in episodes])
    columns = {"action": actions, "observation.state": states, "episode_index": ids, "frame_index": frames}
    return pa.table(columns | {"timestamp": frames / 10, "task_index": 0 * frames})


def lerobot(folder, episodes, version="v2.1"):
    template = {
        "v1.6": "data/train-{episode_index:05d}-of-00001.parquet",
        "v3.0": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    }.get(version, "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet")
    for i, part in enumerate([[episode] for episode in episodes] if version.startswith("v2") else [episodes]):
        path = folder / template.format(episode_index=i, episode_chunk=0, chunk_index=0, file_index=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table(part, i), path)
    if version == "v1.6":
        (folder / "meta_data").mkdir()
        (folder / "meta_data/info.json").write_text(json.dumps({"codebase_version": version, "fps": 10}))
        return folder
    (folder / "meta").mkdir()
    info = {"codebase_version": version, "fps": 10, "data_path": template, "total_episodes": len(episodes)}
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "stack"}\n')
    return folder


def parquet(folder, episodes):
    pq.write_table(table(episodes), folder / "log.parquet", row_group_size=4)
    return folder / "log.parquet"


def arrow(folder, episodes):
    whole = table(episodes)
    for i, part in enumerate([whole.slice(0, 2), whole.slice(2)]):  # shards cut through episodes
        with pa.ipc.new_stream(folder / f"data-{i:05d}-of-00002.arrow", whole.schema) as writer:
            writer.write_table(part)
    return folder


def aloha(folder, episodes):
    for i, (actions, states) in enumerate(episodes):
        with h5py.File(folder / f"episode_{i}.hdf5", "w") as file:
            file["action"], file["observations/qpos"], file["observations/qvel"] = actions, states, -states
            file["observations/images/top"] = np.full((len(actions), 4, 6, 3), i, np.uint8)
    return folder


def robomimic(folder, episodes):
    with h5py.File(folder / "demo.hdf5", "w") as file:
        for i, (actions, states) in enumerate(episodes):
            file[f"data/demo_{i}/actions"], file[f"data/demo_{i}/obs/joint_states"] = actions, states
            file[f"data/demo_{i}/states"] = -states
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 10}})
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "stack"})
        file["mask/valid"] = [b"demo_0"]
    return folder / "demo.hdf5"


def columns(episodes):
    actions, states = (np.concatenate(part) for part in zip(*episodes, strict=True))
    return {"action": actions, "state": states, "episode_ends": np.cumsum([len(a) for a, _ in episodes])}


def zarr_store(folder, episodes):
    groups = {"action": "data", "state": "data", "episode_ends": "meta"}
    return zarr_arrays(folder / "replay.zarr", {f"{groups[k]}/{k}": v for k, v in columns(episodes).items()})


def npz(folder, episodes):
    np.savez(folder / "demos.npz", **columns(episodes))
    return folder / "demos.npz"


def npy(folder, episodes):
    for name, values in columns(episodes).items():
        np.save(folder / name, values)
    return folder


def csv(folder, episodes):
    names = [
        f"{kind}_{i}" for kind, part in zip(["action", "state"], episodes[0], strict=True) for i in range(part.shape[1])
    ]
    lines = [",".join(["episode", "time", *names])]
    for i, episode in enumerate(episodes):
        lines += [",".join(map(repr, [i, t / 10, *row.tolist()])) for t, row in enumerate(np.hstack(episode))]
    (folder / "log.csv").write_text("\n".join(lines) + "\n")
    return folder / "log.csv"


def _varint(number):
    low = b""
    while number > 127:
        number, low = number >> 7, low + bytes([number & 127 | 128])
    return low + bytes([number])


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _checked(content):
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _feature(values):
    if isinstance(values[0], bytes):
        return _field(1, b"".join(_field(1, value) for value in values))
    values = np.asarray(values)
    if values.dtype.kind == "f":
        return _field(2, _field(1, values.astype("<f4").tobytes()))
    return _field(3, _field(1, b"".join(map(_varint, values.ravel().tolist()))))


def tfrecords(folder, episodes, features=None):
    """`episodes` are dictionaries of step columns. `features` gives what features.json says of them."""
    records = b""
    for steps in episodes:
        steps = {"is_first": np.arange(len(next(iter(steps.values())))) == 0} | steps
        entries = (_field(1, f"steps/{k}".encode()) + _field(2, _feature(v)) for k, v in steps.items())
        record = _field(1, b"".join(_field(1, entry) for entry in entries))
        records += _checked(struct.pack("<Q", len(record))) + _checked(record)
    (folder / "arm-train.tfrecord-00000-of-00001").write_bytes(records)
    if features:
        steps = {"sequence": {"feature": {"featuresDict": {"features": features}}}}
        (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": {"steps": steps}}}))
    return folder


def rlds(folder, episodes):
    """With a nested action."""
    steps = [{"action/arm": a[:, :-1], "action/gripper": a[:, -1], "observation/state": s} for a, s in episodes]
    return tfrecords(folder, steps)


def hdf5(path, arrays, **attributes):
    with h5py.File(path, "w", track_order=True) as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def zarr_arrays(path, arrays):
    root = zarr.open_group(path, mode="w", zarr_format=2)
    for name, values in arrays.items():
        root.create_array(name, data=np.asarray(values), config={"write_empty_chunks": True})
    return path


def text(path, columns):
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [columns, *rows]))
    return path


def message(kind, **fields):
    return ROS.types[kind.replace("/", "/msg/")](**fields)


def stamped(kind, **fields):
    stamp = message("builtin_interfaces/Time", sec=0, nanosec=0)
    return message(kind, header=message("std_msgs/Header", stamp=stamp, frame_id=""), **fields)


def joints(names, positions):
    none = np.zeros(0)
    return stamped(
        "sensor_msgs/JointState", name=names, position=np.array(positions, float), velocity=none, effort=none
    )


def bag(path, topics, storage="MCAP"):
    """`topics` gives each one's messages, as pairs of seconds and a message."""
    with rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[storage]) as writer:
        for topic, messages in topics.items():
            connection = writer.add_connection(topic, messages[0][1].__msgtype__, typestore=ROS)
            for seconds, content in messages:
                writer.write(connection, round(seconds * 1e9), ROS.serialize_cdr(content, content.__msgtype__))
    return path


def ros(folder, episodes, storage="MCAP"):
    """One bag an episode. Each state arrives just before its command."""
    for i, (actions, states) in enumerate(episodes):
        topics = {
            topic: [(1 + t / 10 + lag, joints([f"j{j}" for j in range(len(row))], row)) for t, row in enumerate(rows)]
            for topic, rows, lag in [("/joint_commands", actions, 0.01), ("/joint_states", states, 0)]
        }
        bag(folder / f"episode_{i}", topics, storage)
    return folder


WRITERS = {
    **{v: lambda folder, episodes, v=v: lerobot(folder, episodes, v) for v in ("v1.6", "v2.0", "v2.1", "v3.0")},
    **{writer.__name__: writer for writer in (parquet, arrow, aloha, robomimic, zarr_store, npz, npy, csv, rlds)},
    "mcap": ros,
    "db3": lambda folder, episodes: ros(folder, episodes, "SQLITE3"),
    "memory": lambda _, episodes: [{"action": actions, "state": states} for actions, states in episodes],
}


def assert_holds(data, episodes):
    expected = columns(episodes)
    np.testing.assert_array_equal(data.actions, expected["action"])
    np.testing.assert_array_equal(data.states, expected["state"])
    np.testing.assert_array_equal(data.episode_ends, expected["episode_ends"])


def random_episodes(lengths, dims=3, seed=0):
    rng = np.random.default_rng(seed)
    return [tuple(rng.normal(size=(length, width)).astype(np.float32) for width in (dims, 2)) for length in lengths]
