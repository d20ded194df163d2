"""Loading actions against a bare read of the same columns: the action, and those that mark episodes and time."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

import kinelex
from benchmarks.protocol import SHARED, best_times, print_row

COLUMNS = ["action", "episode_index", "frame_index"]


def arrays(table):
    return [table["action"].combine_chunks().flatten().to_numpy(), *(column.to_numpy() for column in table.columns[1:])]


def parquet(path):
    return arrays(
        pa.concat_tables(pq.read_table(file, columns=COLUMNS) for file in sorted(path.glob("data/*/*.parquet")))
    )


def arrow(path):
    with pa.ipc.open_stream(next(path.glob("*.arrow"))) as stream:
        return arrays(stream.read_all().select([*COLUMNS, "timestamp"]))


def hdf5(path):
    with h5py.File(path) as file:
        return np.concatenate([demo["actions"][()] for demo in file["data"].values()])


def zarr_store(path):
    root = zarr.open_group(path, mode="r")
    return root["data/action"][:], root["meta/episode_ends"][:]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(made := Path(folder, "500 generated demos.hdf5"), "w") as file:
            for i in range(500):
                file[f"data/demo_{i}/actions"] = file[f"data/demo_{i}/obs/joints"] = np.random.default_rng(i).random(
                    (300, 7)
                )
        data = SHARED / "data"
        print_row("Data", "Bare read, ms", "`load_dataset`, ms", "Ratio", header=True)
        for bare, path in (
            (parquet, data / "g1"),
            (parquet, data / "dobot_cr5"),
            (arrow, data / "aloha_insertion"),
            (zarr_store, data / "pusht.zarr"),
            (hdf5, made),
        ):
            plain, ours = best_times(lambda: bare(path), lambda: kinelex.load_dataset(path).actions, rounds=10)  # noqa: B023
            print_row(f"`{path.name}`", f"{1e3 * plain:.1f}", f"{1e3 * ours:.1f}", f"{ours / plain:.1f}x")
