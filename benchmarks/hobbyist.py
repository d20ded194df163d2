"""Peak memory of training on 50 episodes of 10 s with two 640 x 480 cameras at 30 Hz, stored as LeRobot video."""

import json
import tempfile
from pathlib import Path

import av
import numpy as np

from benchmarks.commands import run
from tests import writers

EPISODES, FRAMES, CAMERAS = 50, 300, ["observation.images.top", "observation.images.wrist"]


def write(folder):
    rng = np.random.default_rng(0)
    paths = rng.normal(0, 0.01, (EPISODES, FRAMES + 1, 6)).cumsum(1).astype(np.float32)
    writers.lerobot(folder, [(path[1:], path[:-1]) for path in paths])
    with av.open(video := folder / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "ultrafast"}, width=640, height=480)
        picture = rng.integers(256, size=(30, 40, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
        for shift in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, shift, 1))))
        container.mux(stream.encode())
    for camera in CAMERAS:
        (folder / "videos" / camera).mkdir(parents=True)
        for episode in range(EPISODES):
            (folder / "videos" / camera / f"episode_{episode:06d}.mp4").hardlink_to(video)
    info = json.loads((path := folder / "meta/info.json").read_text())
    info |= {"fps": 30, "video_path": "videos/{video_key}/episode_{episode_index:06d}.mp4"}
    path.write_text(json.dumps(info | {"features": {camera: {"dtype": "video"} for camera in CAMERAS}}))
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        run(
            "`train --recipe insulated`",
            "train",
            write(root / "data"),
            "--recipe",
            "insulated",
            "--minutes",
            0.5,
            "--out",
            root / "policy",
        )
