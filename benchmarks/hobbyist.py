"""Default training on episodes of 10 s with two 640 x 480 cameras at 30 Hz, stored as LeRobot video."""

import json
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

import kinelex
from benchmarks.commands import measure
from benchmarks.protocol import print_row
from tests import writers

FRAMES, CAMERAS = 300, ["observation.images.top", "observation.images.wrist"]


def write(folder, episodes):
    rng = np.random.default_rng(0)
    paths = rng.normal(0, 0.01, (episodes, FRAMES + 1, 6)).cumsum(1).astype(np.float32)
    writers.lerobot(folder, [(path[1:], path[:-1]) for path in paths])
    with av.open(video := folder / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "ultrafast"}, width=640, height=480)
        picture = rng.integers(256, size=(30, 40, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
        for shift in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, shift, 1))))
        container.mux(stream.encode())
    for camera in CAMERAS:
        (folder / "videos" / camera).mkdir(parents=True)
        for episode in range(episodes):
            (folder / "videos" / camera / f"episode_{episode:06d}.mp4").hardlink_to(video)
    info = json.loads((path := folder / "meta/info.json").read_text())
    info |= {"fps": 30, "video_path": "videos/{video_key}/episode_{episode_index:06d}.mp4"}
    path.write_text(json.dumps(info | {"features": {camera: {"dtype": "video"} for camera in CAMERAS}}))
    return folder


def latency(policy, data):
    """The median milliseconds of `infer`, from two whole pictures to a guarded chunk."""
    pictures = {camera: next(data.iter_frames(camera, 0)) for camera in CAMERAS}
    seconds = []
    for _ in range(200):
        began = time.perf_counter()
        policy.infer({"state": data.states[0], "images": pictures})
        seconds.append(time.perf_counter() - began)
    return 1000 * np.median(seconds)


if __name__ == "__main__":
    print_row("Episodes", "Seconds", "Peak MB", "Network busy", "A chunk, ms", header=True)
    for count in map(int, sys.argv[1:] or [50, 500]):
        with tempfile.TemporaryDirectory() as temporary:
            folder, out = write(Path(temporary) / "data", count), Path(temporary) / "policy"
            costs = measure("train", folder, "--steps", 300, "--out", out)
            policy = kinelex.load_policy(out)
            busy = 1 - policy.facts.training.waiting_share
            print_row(count, *costs, f"{busy:.0%}", f"{latency(policy, kinelex.load_dataset(folder)):.1f}")
