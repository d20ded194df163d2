"""A picture is the RGB that was recorded for its row."""

import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from imagecodecs.numcodecs import Jpegxl
from numcodecs import register_codec
from PIL import Image

from kinelex import KinelexError, load_dataset
from tests import writers
from tests.conftest import python
from tests.writers import random_episodes

ACTIONS = random_episodes([4])[0][0]
PICTURES = np.random.default_rng(0).integers(0, 256, (4, 18, 24, 3), dtype=np.uint8)


def packed(pictures, kind="PNG"):
    """Image files, padded to one length."""
    files = []
    for picture in pictures:
        Image.fromarray(picture).save(stream := io.BytesIO(), kind)
        files.append(stream.getvalue())
    return np.array([list(file.ljust(max(map(len, files)), b"\0")) for file in files], np.uint8)


def aloha(folder, pictures, name="top", **attributes):
    arrays = {"action": ACTIONS, "observations/qpos": ACTIONS, f"observations/images/{name}": pictures}
    return writers.hdf5(folder / "episode_0.hdf5", arrays, **attributes)


def only_camera(data, episode=0):
    (camera,) = data.cameras
    return data.frames(camera, episode)


@pytest.mark.parametrize(
    "stored",
    [
        PICTURES.transpose(0, 3, 1, 2),
        PICTURES / 255,
        PICTURES / 127.5 - 1,
        (PICTURES / 127.5 - 1).transpose(0, 3, 1, 2),
        PICTURES.astype(np.float32),
        PICTURES.astype(np.uint16) * 257,
        np.dstack([PICTURES.reshape(72, 24, 3), np.zeros((72, 24), np.uint8)]).reshape(4, 18, 24, 4),
        packed(PICTURES),
    ],
)
def test_any_channel_order_range_or_codec(tmp_path, stored):
    np.testing.assert_array_equal(only_camera(load_dataset(aloha(tmp_path, stored))), PICTURES)


def test_what_opencv_encoded_is_swapped_back(tmp_path):
    path = aloha(tmp_path, packed(PICTURES[..., ::-1]), compress=True)
    np.testing.assert_array_equal(only_camera(load_dataset(path)), PICTURES)
    np.testing.assert_array_equal(only_camera(load_dataset(path, swap_colours=True)), PICTURES[..., ::-1])


def test_standardised_pictures_are_refused(tmp_path):
    with pytest.raises(KinelexError, match="standardised"):
        only_camera(load_dataset(aloha(tmp_path, (PICTURES - 120.0) / 55)))


def test_liberos_pictures_are_turned_upright(tmp_path):
    path = aloha(tmp_path, PICTURES[:, ::-1, ::-1], macros_image_convention="opengl")
    np.testing.assert_array_equal(only_camera(load_dataset(path)), PICTURES)


def test_pictures_as_plain_tensors(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(PICTURES.transpose(0, 3, 1, 2)))
    for column in tensors, PICTURES.tolist():
        pq.write_table(pa.table({"action": list(ACTIONS), "observation.image": column}), tmp_path / "a.parquet")
        np.testing.assert_array_equal(only_camera(load_dataset(tmp_path)), PICTURES)


MILLIMETRES = PICTURES[..., 0].astype(np.uint16) + 900


@pytest.mark.parametrize(
    "stored", [packed(MILLIMETRES), packed(MILLIMETRES, "TIFF"), packed(MILLIMETRES / np.float32(1000), "TIFF")]
)
def test_depth_is_not_colour_whatever_its_name(tmp_path, stored):
    data = load_dataset(aloha(tmp_path, stored))
    assert (data.cameras, data.columns["observations/images/top"]) == ({}, "not used: depth")


def test_a_camera_that_cannot_be_decoded_leaves_the_actions(tmp_path):
    data = load_dataset(aloha(tmp_path, PICTURES.reshape(4, -1)))
    np.testing.assert_array_equal(data.actions, ACTIONS)
    assert (data.cameras, list(data.absent_cameras)) == ({}, ["observations/images/top"])


def test_umis_jpeg_xl(tmp_path):
    register_codec(Jpegxl)
    store = writers.zarr_arrays(tmp_path / "a.zarr", {"data/action": ACTIONS})
    options = {"chunks": (1, 18, 24, 3), "compressors": Jpegxl(lossless=True)}
    zarr.open_group(store).create_array("data/camera0_rgb", data=PICTURES, **options)
    load = f"import kinelex; data = kinelex.load_dataset({str(store)!r}); "
    assert python(load + "print(data.frames('camera0_rgb', 0).tolist())").strip() == str(PICTURES.tolist())
    without = "import sys; sys.modules['imagecodecs'] = None; "
    assert "pip install imagecodecs" in python(without + load + "print(data.cameras, data.notes)")


def filmed(folder, stops=(3, 6), codec="mpeg4", options=None, key="observation.images.top"):
    """Two episodes of 30 frames in one video, where frame i has the brightness 4 i."""
    writers.lerobot(folder, random_episodes([30, 30]), "v3.0")
    info = json.loads((folder / "meta/info.json").read_text())
    info |= {"features": {key: {"dtype": "video"}}, "video_path": "videos/{video_key}/file-{file_index:03d}.mp4"}
    (folder / "meta/info.json").write_text(json.dumps(info))
    places = {"file_index": [0, 0], "from_timestamp": [0.0, 3.0], "to_timestamp": list(stops)}
    for part in "meta/episodes/chunk-000", f"videos/{key}":
        (folder / part).mkdir(parents=True)
    table = pa.table({"episode_index": [0, 1]} | {f"videos/{key}/{name}": v for name, v in places.items()})
    pq.write_table(table, folder / "meta/episodes/chunk-000/file-000.parquet")
    with av.open(folder / f"videos/{key}/file-000.mp4", "w") as video:
        stream = video.add_stream(codec, 10, options, width=64, height=64)
        for i in range(60):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 4 * i, np.uint8))))
        video.mux(stream.encode())
    return load_dataset(folder)


def test_any_single_frame_of_a_video_with_open_groups(tmp_path):
    options = {"x265-params": "keyint=12:min-keyint=12:scenecut=0:open-gop=1:b-adapt=0:qp=1:log-level=none"}
    (camera,) = filmed(tmp_path, codec="libx265", options=options).cameras.values()
    assert [round(next(camera(np.array([i]))).mean() / 4) for i in range(60)] == list(range(60))


def test_an_episode_never_shows_the_next_ones_video(tmp_path):
    data = filmed(tmp_path, stops=(2.5, 6))
    assert only_camera(data, 1)[0].mean() == pytest.approx(120, abs=3)
    with pytest.raises(KinelexError, match=r"runs only from 0\.000 to 2\.500 s"):
        only_camera(data, 0)


def test_a_depth_video_is_no_camera(tmp_path):
    data = filmed(tmp_path, key="observation.images.depth")
    assert (data.cameras, data.columns["observation.images.depth"]) == ({}, "not used: depth")


def test_a_missing_video_is_named_at_once(shared, tmp_path):
    root = shared / "data/gr1_pick_place"
    for file in root.rglob("*.*"):
        if file.is_file() and file.name != "episode_000003.mp4":
            (link := tmp_path / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    data = load_dataset(tmp_path)
    assert data.cameras
    assert "observation.images.ego_view" in data.absent_cameras
    assert "episode_000003.mp4" in data.notes[-1]
