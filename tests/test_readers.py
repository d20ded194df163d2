import json

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinelex import KinelexError, load_dataset
from tests import writers
from tests.writers import WRITERS, random_episodes

EPISODES = random_episodes([3, 5])


def assert_holds(data, episodes=EPISODES):
    writers.assert_holds(data, episodes)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=6)
@given(st.lists(st.integers(3, 9), min_size=1, max_size=12), st.integers(2, 12))
def test_every_format_loads_the_same_arrays(tmp_path_factory, name, lengths, dims):
    episodes = random_episodes(lengths, dims)
    source = WRITERS[name](tmp_path_factory.mktemp("data"), episodes)
    data = load_dataset(source)
    assert_holds(data, episodes)
    assert data.fps == (None if name in ("aloha", "zarr_store", "npz", "npy", "rlds", "memory") else 10)
    assert_holds(load_dataset(source, episodes=[len(lengths) - 1]), episodes[-1:])


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "memory"])
def test_a_cut_off_file_is_named(tmp_path, name):
    source = WRITERS[name](tmp_path, random_episodes([30, 50]))
    files = [
        file
        for file in tmp_path.rglob("*")
        if file.is_file()
        and file.suffix != ".yaml"
        and (name not in ("npy", "zarr_store") or "action" in str(file.relative_to(tmp_path)))
    ]
    victim = max(files, key=lambda file: file.stat().st_size)
    victim.write_bytes(victim.read_bytes()[: -70 if name == "csv" else victim.stat().st_size // 2])
    with pytest.raises(KinelexError, match=source.name if name in ("zarr_store", "npy") else victim.name):
        load_dataset(source)


@pytest.mark.parametrize(
    ("name", "episodes", "frames", "dims", "fps"),
    [
        ("pusht.zarr", 206, 25650, 2, None),
        ("pusht_lerobot_v3", 6, 895, 2, 10),
        ("aloha_transfer_cube", 50, 20000, 14, 50),
        ("aloha_insertion", 50, 25000, 14, 50),
        ("g1", 100, 35965, 26, 30),
        ("dobot_cr5", 81, 18039, 7, 10),
        ("koch_screwdriver", 5, 1217, 6, 30),
        ("gr1_pick_place", 5, 2096, 44, 20),
        ("rebot", 1, 871, 7, 30),
        ("bridge_rlds", 25, 250, 7, None),
    ],
)
def test_real_datasets(shared, name, episodes, frames, dims, fps):
    data = load_dataset(shared / "data" / name)
    assert (len(data.episode_ends), data.actions.shape, data.fps, len(data.states)) == (
        episodes,
        (frames, dims),
        fps,
        frames,
    )


def test_video_frames_match_the_same_episodes_in_zarr(shared):
    video, arrays = (load_dataset(shared / "data" / name) for name in ("pusht_lerobot_v3", "pusht.zarr"))
    np.testing.assert_array_equal(video.actions, arrays.actions[:895])
    decoded, exact = video.select([4]).frames("observation.image", 0).astype(float), arrays.frames("img", 4)
    assert abs(decoded - exact).mean() < min(
        abs(decoded[1:] - exact[:-1]).mean(), abs(decoded[:-1] - exact[1:]).mean(), 3
    )


def test_real_tasks_and_cameras(shared):
    gr1, bridge = (load_dataset(shared / "data" / name) for name in ("gr1_pick_place", "bridge_rlds"))
    assert "cupcake" in gr1.tasks[4]
    assert gr1.frames("observation.images.ego_view", 4).shape == (328, 256, 256, 3)
    assert (bridge.tasks[-1], bridge.frames("observation/image_0", 0).shape) == ("put carrot on plate", (10, 64, 64, 3))


def test_episodes_of_different_widths_are_never_dropped_silently(shared):
    with pytest.raises(KinelexError, match=r"6 wide in \S+wipe.*--exclude"):
        load_dataset(shared / "data/robosuite_panda")
    data = load_dataset(shared / "data/robosuite_panda", exclude="wipe")
    assert (data.actions.shape, data.space.dimensions[0].mode, data.states) == ((3723, 7), "delta", None)


def test_hdf5_extras(tmp_path):
    path = writers.robomimic(tmp_path, EPISODES)
    assert load_dataset(path).tasks == ["stack"] * 2
    assert_holds(load_dataset(path, split="valid"), EPISODES[:1])
    path.unlink()
    assert (load_dataset(writers.aloha(tmp_path, EPISODES)).frames("observations/images/top", 1) == 1).all()


def test_untidy_lerobot_is_read_as_it_is_and_reported(tmp_path):
    writers.lerobot(tmp_path, [*EPISODES, EPISODES[0]])
    folder = tmp_path / "data/chunk-000"
    (folder / "episode_000002.parquet").rename(folder / "episode_000002 copy.parquet")
    (folder / "._episode_000000.parquet").write_bytes(b"junk")
    assert_holds(data := load_dataset(tmp_path))
    assert "copy.parquet" in data.notes[0]
    assert "claims 3 episodes, but the rows hold 2" in data.notes[1]
    (tmp_path / "meta/info.json").write_text('{"codebase_version": "v4.0"}')
    with pytest.raises(KinelexError, match=r"'v4\.0'"):
        load_dataset(tmp_path)


def test_shuffled_rows_are_sorted_and_duplicates_refused(tmp_path):
    pq.write_table(writers.table(EPISODES).take([7, 0, 4, 2, 3, 1, 6, 5]), path := tmp_path / "log.parquet")
    assert_holds(load_dataset(path))
    pq.write_table(writers.table(EPISODES).take([0, 1, 1, 2]), path)
    with pytest.raises(KinelexError, match="two rows for frame 1"):
        load_dataset(path)


def test_an_ambiguous_action_lists_the_candidates(tmp_path):
    table = writers.table(EPISODES)
    pq.write_table(
        table.rename_columns({"action": "action.joint"}).append_column("action.tool", table["observation.state"]),
        path := tmp_path / "a.parquet",
    )
    with pytest.raises(KinelexError, match=r"action\.joint, action\.tool.*--action"):
        load_dataset(path)
    assert_holds(load_dataset(path, action="ACTION.joint"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: ("Run 7, left arm\n\n" + text.upper().replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        lambda text: ("Log;;;;;;\n" + text.replace(",", ";") + ";;;;;;\n").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ", ").replace("\n", ",\n").encode(),
        lambda text: "\n".join(
            ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(",")) for line in text.split()
        ).encode(),
    ],
)
def test_csv_as_people_save_it(tmp_path, save):
    path = writers.csv(tmp_path, EPISODES)
    path.write_bytes(save(path.read_text()))
    assert_holds(data := load_dataset(path))
    assert data.fps == 10


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("action_0;action_1\n1.234,5;2", "'1.234,5'"),
        ("action_0;action_1\n0,5;1.234\n0,25;2", "decimals or thousands"),
        ("action_0,action_1\n0,5,1,5", "semicolons"),
        ("action_0,action_1\n1,\n2,3", "NaN at episode 0, frame 0"),
        ("time,action_0\n0,1\n20,2\n40,3", "50 Hz if milliseconds"),
        ("time,action_0\ninf,1\n0.1,2\n0.2,3", "infinite"),
        ("1,2\n3,4", "no header"),
        ("action_0,action_1\n", "empty"),
    ],
)
def test_csv_that_cannot_be_read_safely(tmp_path, text, cause):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(KinelexError, match=cause):
        load_dataset(tmp_path)


def test_a_declared_space_follows_the_names_of_the_data(tmp_path):
    writers.csv(tmp_path, EPISODES)
    (tmp_path / "action_space.csv").write_text("name,unit\naction_2,m\nAction_0,deg\naction_1,rad\n")
    assert [d.unit for d in load_dataset(tmp_path).space.dimensions] == ["deg", "rad", "m"]


def test_pickles_are_refused(tmp_path):
    objects = np.array([{"action": 1}], dtype=object)
    (
        np.save(tmp_path / "a.npy", objects),
        np.savez(tmp_path / "a.npz", action=objects),
        (tmp_path / "a.pkl").write_bytes(b"x"),
    )
    store = writers.zarr_store(tmp_path, EPISODES)
    meta = store / "data/action/.zarray"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"filters": [{"id": "pickle"}]}))
    for name in "a.npy", "a.npz", "a.pkl", store.name:
        with pytest.raises(KinelexError, match=f"{name}.*pickle"):
            load_dataset(tmp_path / name)


def test_limits_refuse_before_reading(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("action", (10**12, 14), "f4", chunks=(100, 14))
    with h5py.File(tmp_path / "loop.h5", "w") as file:
        file["action"] = np.ones((3, 2))
        file["again"] = file["/"]
    for name in "huge.h5", "loop.h5":
        with pytest.raises(KinelexError, match=f"{name}.*past the limit"):
            load_dataset(tmp_path / name)


def test_a_lost_zarr_chunk_is_not_read_as_zeros(tmp_path):
    store = writers.zarr_store(tmp_path, random_episodes([40]))
    (store / "data/action/0.0").unlink()
    with pytest.raises(KinelexError, match="no file"):
        load_dataset(store)


def test_bad_arrays():
    for data, cause in [
        (np.zeros((0, 3)), "empty"),
        ([np.ones((3, 2)), np.ones((3, 4))], "cannot be pooled"),
        ({"action": np.ones((5, 2)), "episode_ends": [3, 9]}, "episode_ends"),
    ]:
        with pytest.raises(KinelexError, match=cause):
            load_dataset(data)
    with pytest.raises(KinelexError, match="horizon of 9 steps: the longest has 5"):
        load_dataset(np.ones((5, 2))).chunks(9)


def test_deleted_videos_do_not_matter(shared, tmp_path):
    for part in "data", "meta":
        (tmp_path / part).symlink_to(shared / "data/gr1_pick_place" / part)
    data = load_dataset(tmp_path)
    assert (len(data.actions), data.cameras, len(data.absent_cameras)) == (2096, {}, 2)
