"""Streaming, token datasets, mixtures and Ray."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kinelex
from kinelex import KinelexError, Mixture, TokenDataset, fit_tokenizer, load_dataset, open_dataset
from kinelex.actions import Statistics
from kinelex.data import stream
from kinelex.data.obstacle import Obstacle
from kinelex.tokenizers.stored import TokenWriter
from tests import writers
from tests.writers import WRITERS, random_episodes


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(stream, "SHARD_FRAMES", 16)


@pytest.mark.parametrize("name", ["parquet", "arrow", "v2.1", "v3.0", "robomimic", "rlds", "npz"])
@settings(max_examples=12)
@given(st.lists(st.integers(3, 40), min_size=1, max_size=9))
def test_shards_hold_every_episode_once_and_whole(tmp_path_factory, name, lengths):
    episodes = random_episodes(lengths)
    source, found = open_dataset(WRITERS[name](tmp_path_factory.mktemp("data"), episodes)), []
    for shard, data in source.shards():
        assert shard.first_episode == len(found)
        np.testing.assert_array_equal(source.read(shard).states, data.states)
        found += [part.tolist() for part in np.split(data.actions, data.episode_ends[:-1])]
    assert found == [actions.tolist() for actions, _ in episodes]


def test_an_opened_dataset_is_a_dataset_and_its_sample_keeps_its_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "SAMPLE_FRAMES", 60)
    for episode in range(12):
        frames = np.arange(10 * episode, 10 * episode + 10, dtype=np.uint8)
        pictures = np.broadcast_to(frames[:, None, None, None], (10, 16, 16, 3))
        np.savez(tmp_path / f"{episode}.npz", action=frames[:, None] / 1, image=pictures, fps=10)
    opened = open_dataset(tmp_path)
    sample = opened.sample()
    assert isinstance(opened, kinelex.Dataset) and "actions" not in vars(opened)
    pictures = np.concatenate([sample.frames("image", i) for i in range(len(sample.episode_ends))])
    assert 0 < len(pictures) < 120
    np.testing.assert_array_equal(pictures[:, 0, 0, :1], sample.actions)
    assert opened.split()[1].actions[:, 0].tolist() == [*range(30, 40), *range(80, 90)]


def test_a_large_dataset_is_sampled_and_says_so(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(stream, "SAMPLE_FRAMES", 4000)
    monkeypatch.setattr(stream, "SHARD_FRAMES", 3000)
    episodes = random_episodes([200] * 100)
    pq.write_table(writers.table(episodes), path := tmp_path / "a.parquet", row_group_size=777)
    sample, actions = open_dataset(path).sample(), writers.columns(episodes)["action"]
    exact, streamed = Statistics.of(actions), sample.census.statistics
    assert 2000 < len(sample.actions) < 6000
    np.testing.assert_allclose(
        [streamed.mean, streamed.std, streamed.max], [exact.mean, exact.std, exact.max], atol=1e-12
    )
    np.testing.assert_allclose((actions < streamed.q99).mean(0), 0.99, atol=0.001)
    result = json.loads(cli("compare", path, "--tokenizers", "bins", "--no-train", "--out", tmp_path / "out", "--json"))
    assert result["dataset"]["frames"] == 20_000
    assert any("random sample" in finding["message"] for finding in result["findings"])
    assert "random sample" in cli("fit", path, "--tokenizer", "bins", "--tolerance", 0.1, "--out", tmp_path / "bins")
    kinelex.load_tokenizer(tmp_path / "bins").encode(load_dataset(path).chunks(10))  # its range is that of the whole


@pytest.fixture
def job(tmp_path):
    """A dataset with an episode too short for a chunk, and a tokenizer for it."""
    path = writers.parquet(tmp_path, random_episodes([30, 2, 17, 25, 9, 40]))
    fit_tokenizer("fast", load_dataset(path).chunks(4)).save(tmp_path / "fast")
    return path, tmp_path / "fast"


def test_encode_keys_every_chunk_and_resumes_after_a_kill(job, tmp_path, monkeypatch, cli):
    write, calls = TokenWriter.write, []

    def dying(*arguments):
        calls.append(arguments[1])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(TokenWriter, "write", dying)
    with pytest.raises(KeyboardInterrupt):
        kinelex.encode(*job, out := tmp_path / "ids")
    with pytest.raises(KinelexError, match="unfinished"):
        TokenDataset(out)
    kept = (out / calls[0]).stat().st_ino
    assert "106 chunks" in cli("encode", job[0], "--tokenizer", job[1], "--out", out)
    assert (out / calls[0]).stat().st_ino == kept
    stored, data, table = TokenDataset(out), load_dataset(job[0]), pq.read_table(out).to_pydict()
    keys = [(episode, frame) for episode, length in enumerate(data.episode_lengths) for frame in range(length - 3)]
    assert list(zip(table["episode_index"], table["frame_index"], strict=True)) == keys
    assert table["ids"] == [row["ids"] for row in stored] == stored.tokenizer.encode(data.chunks(4)).tolist()


def test_ids_stay_tied_to_their_tokenizer_and_data(job, tmp_path):
    kinelex.encode(*job, out := tmp_path / "ids")
    with pytest.raises(KinelexError, match="another tokenizer"):
        kinelex.encode(job[0], fit_tokenizer("bins", load_dataset(job[0]).chunks(4)), out)
    with pytest.raises(KinelexError, match="2 action dimensions, but the tokenizer has 3"):
        kinelex.encode(*job, tmp_path / "never", action="observation.state")
    assert not (tmp_path / "never").exists()
    writers.parquet(tmp_path, random_episodes([30, 2, 17, 25, 9, 40], seed=1))
    with pytest.raises(KinelexError, match="other data"):
        kinelex.encode(*job, out)


def test_uris_work_like_folders(job, tmp_path):
    (folder := tmp_path / "bucket").mkdir()
    shutil.copy(job[0], folder)
    kinelex.encode(folder.as_uri(), job[1], (tmp_path / "a").as_uri()), kinelex.encode(*job, tmp_path / "b")
    assert TokenDataset((tmp_path / "a").as_uri()).table == TokenDataset(tmp_path / "b").table


@pytest.mark.parametrize("name", ["fast", "cascade"])
def test_training_reads_stored_ids(tmp_path, name):
    ramp = np.tile(100 + 5 * np.arange(12.0), 6)[:, None]
    np.savez(path := tmp_path / "d.npz", action=ramp, state=ramp - 5, episode_ends=np.arange(12, 73, 12), fps=4)
    data = load_dataset(path)
    kinelex.encode(path, fit_tokenizer(name, data.chunks(4), tolerance=0.5), tmp_path / "ids")
    options = {"tokens": str(tmp_path / "ids"), "steps": 200, "width": 32, "depth": 1, "temperature": 0}
    kinelex.train(data, "tokens", out=tmp_path / "policy", **options)
    np.testing.assert_allclose(
        kinelex.load_policy(tmp_path / "policy").infer({"state": [110]})["actions"], ramp[3:7], atol=0.5
    )
    with pytest.raises(KinelexError, match="are not those of"):
        kinelex.train(data.select([0]), "tokens", **options)


@pytest.fixture(scope="module")
def mixture():
    return Mixture(
        {"one": Obstacle().demonstrations(60), "two": Obstacle(10, two_arms=True).demonstrations(60)},
        {"one": 1, "two": 2},
    )


@pytest.mark.parametrize(("name", "options"), [("fast", {}), ("cascade", {"rmse": 0.02}), ("cascade", {"length": 10})])
def test_robots_share_a_vocabulary_in_their_own_units(mixture, tmp_path, name, options):
    tokenizers = kinelex.fit_mixture(name, mixture, 10, **options)
    assert len({tokenizer.vocab_size for tokenizer in tokenizers.values()}) == 1
    for robot, data in mixture.datasets.items():
        tokenizers[robot].save(tmp_path / robot)
        restored = kinelex.load_tokenizer(tmp_path / robot).decode(tokenizers[robot].encode(data.chunks(10)))
        assert (restored - data.chunks(10)).std() < 0.015


@pytest.mark.parametrize("recipe", ["flow", "cascade"])
def test_one_network_drives_two_robots(mixture, tmp_path, recipe):
    from kinelex.sim.tasks import obstacle

    kinelex.train_mixture(mixture, recipe, horizon=10, out=tmp_path, steps=1200, width=128, depth=2)
    for robot, scene in {"one": Obstacle(), "two": Obstacle(10, two_arms=True)}.items():
        assert (
            kinelex.evaluate(kinelex.load_policy(tmp_path / robot), obstacle(robot, scene), episodes=30).success_rate
            >= 0.7
        )


def test_one_model_writes_tokens_for_robots_of_different_rates(tmp_path):
    from kinelex.sim.tasks import obstacle

    scenes = {"slow": Obstacle(5), "quick": Obstacle(20, two_arms=True)}
    mixture = Mixture({robot: scene.demonstrations(60) for robot, scene in scenes.items()})
    assert [(t.horizon, t.fps) for t in kinelex.fit_mixture("cascade", mixture).values()] == [(5, 5), (20, 20)]
    with pytest.raises(KinelexError, match="Give horizon="):
        kinelex.fit_mixture("fast", mixture)
    kinelex.train_mixture(mixture, "tokens", out=tmp_path, steps=500, batch_size=128)
    for robot, scene in scenes.items():
        policy = kinelex.load_policy(tmp_path / robot)
        assert len(policy.infer(policy.example_observation())["actions"]) == scene.fps
        assert kinelex.evaluate(policy, obstacle(robot, scene), episodes=30).success_rate >= 0.7


def test_ray_equals_the_local_engine_also_after_a_worker_is_killed(job, tmp_path):
    """Ray contacts cloud metadata addresses when it starts, so it runs only in a network namespace with just
    loopback.
    """
    if (
        not shutil.which("unshare")
        or not shutil.which("ip")
        or subprocess.run(["unshare", "-n", "true"], check=False).returncode
    ):
        pytest.skip("no network namespace can be made here")
    kinelex.encode(*job, tmp_path / "local")
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    script = ["sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, "-m", "tests.ray_job", *job, tmp_path]
    subprocess.run(["unshare", "-n", *script], check=True, env=environment, timeout=400)
    assert (tmp_path / "killed").exists()
    assert (
        TokenDataset(tmp_path / "cluster").table
        == TokenDataset(tmp_path / "local").table
        == TokenDataset(tmp_path / "own").table
    )
