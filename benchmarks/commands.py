"""Whole commands, start-up included: wall time and peak memory, from a small dataset to ten million frames."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import kinelex
from benchmarks.protocol import SHARED, print_row

ALOHA = SHARED / "data/aloha_transfer_cube"


def measure(*arguments, **environment):
    """The wall seconds and peak megabytes of one command."""
    began, quiet = time.perf_counter(), subprocess.DEVNULL
    command = [sys.executable, "-m", "kinelex", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet, env=os.environ | environment)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - began:.1f}", f"{usage.ru_maxrss / 1024:.0f}"


def run(label, *arguments, **environment):
    print_row(label, *measure(*arguments, **environment))


def write_frames(path, frames):
    """ALOHA's episodes again and again, each pass scaled and shifted a little, in one Parquet file."""
    data, rng, writer = kinelex.load_dataset(ALOHA), np.random.default_rng(0), None
    for i in range(frames // len(data.actions)):
        gain, shift = rng.normal([[1], [0]], 0.03, (2, 14)).astype(np.float32)
        steps = np.arange(len(data.actions))
        vectors = {
            name: pa.FixedSizeListArray.from_arrays((values * gain + shift).ravel(), 14)
            for name, values in [("action", data.actions), ("state", data.states)]
        }
        table = pa.table(
            vectors
            | {"episode_index": 50 * i + steps // 400, "frame_index": steps % 400, "timestamp": steps % 400 / 50}
        )
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()
    return path


if __name__ == "__main__":
    print_row("Command", "Seconds", "Peak MB", header=True)
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary)
        run("`--help`", "--help")
        compare = partial(run, NUMBA_CACHE_DIR=temporary)
        quick = "--no-train", "--out", out
        larger = write_frames(out / "ten.parquet", 200_000)
        compare("`compare aloha_transfer_cube --no-train`, first run (compiling)", "compare", ALOHA, *quick)
        compare("`compare aloha_transfer_cube --no-train`", "compare", ALOHA, *quick)
        compare("The same, ten times the frames", "compare", larger, *quick)
        compare("`compare aloha_transfer_cube`, with the trial", "compare", ALOHA, "--out", out)
        compare("The same, ten times the frames", "compare", larger, "--out", out)
        for frames in 1_000_000, 10_000_000:
            path, fitted = write_frames(out / f"{frames}.parquet", frames), out / f"cascade-{frames}"
            run(f"`inspect`, {frames:,} frames", "inspect", path)
            run(f"`fit`, {frames:,} frames", "fit", path, "--tokenizer", "cascade", "--out", fitted)
            run(f"`encode`, {frames:,} frames", "encode", path, "--tokenizer", fitted, "--out", out / f"ids-{frames}")
        run("`compare --no-train`, 10,000,000 frames", "compare", path, *quick)
