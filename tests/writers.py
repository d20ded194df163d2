"""Write episodes, each a pair of actions and states, in every format that Kinelex reads. The rate is 10 Hz."""

import json
import struct

import google_crc32c
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr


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
    root = zarr.open_group(folder / "replay.zarr", mode="w", zarr_format=2)
    for name, values in columns(episodes).items():
        root.create_array(
            ("meta/" if name == "episode_ends" else "data/") + name, data=values, config={"write_empty_chunks": True}
        )
    return folder / "replay.zarr"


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


def _field(number, content):
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def _checked(content):
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def rlds(folder, episodes):
    """With a nested action."""
    records = b""
    for actions, states in episodes:
        floats = {"action/arm": actions[:, :-1], "action/gripper": actions[:, -1], "observation/state": states}
        features = {name: _field(2, _field(1, values.astype("<f4").tobytes())) for name, values in floats.items()}
        features["is_first"] = _field(3, _field(1, b"\1" + b"\0" * (len(actions) - 1)))
        record = _field(
            1, b"".join(_field(1, _field(1, f"steps/{k}".encode()) + _field(2, v)) for k, v in features.items())
        )
        records += _checked(struct.pack("<Q", len(record))) + _checked(record)
    (folder / "arm-train.tfrecord-00000-of-00001").write_bytes(records)
    return folder


WRITERS = {
    **{v: lambda folder, episodes, v=v: lerobot(folder, episodes, v) for v in ("v1.6", "v2.0", "v2.1", "v3.0")},
    **{writer.__name__: writer for writer in (parquet, arrow, aloha, robomimic, zarr_store, npz, npy, csv, rlds)},
    "memory": lambda _, episodes: [{"action": actions, "state": states} for actions, states in episodes],
}


def random_episodes(lengths, dims=3, seed=0):
    rng = np.random.default_rng(seed)
    return [tuple(rng.normal(size=(length, width)).astype(np.float32) for width in (dims, 2)) for length in lengths]
