"""Policies that see, remember, and start from another."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import kinelex
from kinelex import ActionSpace, Dataset, Dimension, Executor, KinelexError, PlanarScene, load_policy
from kinelex.base.errors import KinelexWarning, ObservationError
from kinelex.models.layers import FeatureMap
from kinelex.models.vision import augment
from kinelex.training import cache, loop
from kinelex.training.build import build_policies
from kinelex.training.inputs import Encoder
from kinelex.training.settings import Settings
from kinelex.training.split import choose_held_out
from tests.conftest import TINY, waves

STEPS = 12


def picture(target):
    """24 x 32, with a red spot at `target`, which is within -1..1."""
    y, x = np.mgrid[:24, :32]
    spot = np.exp(-((x - 16 - 10 * target[0]) ** 2 + (y - 12 - 6 * target[1]) ** 2) / 6)
    return (np.array([60, 60, 50]) + y[..., None] + spot[..., None] * [160, 0, 0]).astype(np.uint8)


def reaching(episodes=60, seed=0):
    """A hand goes a fifth of the way to a spot at each step. One camera shows the spot, the other some other spot."""
    targets, decoys = np.random.default_rng(seed).uniform(-1, 1, (2, episodes, 2))
    paths = targets[:, None] * (1 - 0.8 ** np.arange(STEPS + 1))[:, None]
    cameras = {
        f"observation.images.{name}": np.array([picture(spot) for spot in spots]).repeat(STEPS, 0)
        for name, spots in (("top", targets), ("side", decoys))
    }
    names = ["x.pos", "y.pos"]
    actions, states = paths[:, 1:].reshape(-1, 2), paths[:, :-1].reshape(-1, 2)
    ends = STEPS * np.arange(1, episodes + 1)
    return Dataset(actions, ends, 5, states, ActionSpace.named(names), state_names=names, cameras=cameras)


def start(target):
    return {
        "state": [0, 0],
        "images": {"observation.images.top": picture(target), "observation.images.side": picture([0, 0])},
    }


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return kinelex.train(reaching(), out=folder, steps=600, width=64, depth=2, batch_size=32), folder


def test_the_default_finds_a_new_target_and_says_which_camera_it_needs(seeing):
    policy, folder = seeing
    for target in np.array([[0.6, -0.5], [-0.7, 0.4]]):
        np.testing.assert_allclose(policy.infer(start(target))["actions"][-1], target * (1 - 0.8**5), atol=0.2)
    assert policy.score.reliance["observation.images.top"] > 1.5 * policy.score.reliance["observation.images.side"]
    assert policy.facts.split.held_out == [3, 13, 23, 33, 43, 53]
    assert policy.pipeline.cameras["observation.images.top"] == (24, 32)
    assert sorted(path.name for path in folder.iterdir()) == ["logs", "policy.safetensors"]


def test_lerobots_keys_give_the_same_chunk(seeing):
    policy, own = seeing[0], start([0.5, 0.5]) | {"state": [0.25, 0.125], "seed": 1}
    pictures = own["images"]
    from_dataset = {key: torch.tensor(value).permute(2, 0, 1) / 255 for key, value in pictures.items()}
    from_dataset["observation.state"] = torch.tensor(own["state"])
    from_robot = {"y.pos": 0.125, "x.pos": 0.25} | {key.rpartition(".")[2]: value for key, value in pictures.items()}
    batched = {key: value[None] for key, value in from_dataset.items()}
    for theirs in from_dataset, from_robot, batched:
        np.testing.assert_array_equal(policy.infer(theirs | {"seed": 1})["actions"], policy.infer(own)["actions"])
    with pytest.raises(KinelexError, match="one observation at a time"):
        policy.infer(from_dataset | {"observation.state": torch.zeros(2, 2)})


@pytest.mark.parametrize("recipe", ["flow-l1", "act", "diffusion"])
def test_a_trained_encoder_saves_and_exports(recipe, tmp_path):
    policy = kinelex.train(reaching(8), recipe, out=tmp_path, steps=30, batch_size=8, **TINY)
    observation = start([0.3, 0.1]) | {"seed": 0, "history": [start([0.3, 0.1])]}
    for other in load_policy(tmp_path), kinelex.export_policy(policy, tmp_path / "export"):
        np.testing.assert_allclose(other.infer(observation)["actions"], policy.infer(observation)["actions"], atol=1e-4)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
@pytest.mark.parametrize("tuned", [False, True])
def test_a_pretrained_encoder_changes_only_if_it_is_tuned(tiny, tmp_path, kind, tuned):
    folder = tiny["vision"]
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
        transformers.ResNetModel(config).save_pretrained(folder := str(tmp_path))
        (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [1] * 3}))
    policy = kinelex.train(reaching(4), vision=folder, tune_vision=tuned, image_size=56, steps=12, batch_size=4, **TINY)
    before = transformers.AutoModel.from_pretrained(folder).state_dict()
    after = policy.backend.network.vision.encoder.model.state_dict()
    changed = [name for name in before if not before[name].equal(after[name].cpu())]
    assert (len(changed) > 10) == tuned == bool(changed)
    assert not any("running" in name for name in changed)
    assert set(policy.pipeline.cameras.values()) == {(48, 64)}


def test_pictures_keep_their_shape_and_are_not_enlarged():
    assert Encoder().size_for((480, 640, 3), 112) == (96, 128)
    assert Encoder().size_for((96, 96, 3), 112) == (96, 96)
    assert Encoder("frozen", 14).size_for((720, 1280, 3), 224) == (168, 294)


def test_augmentation_moves_the_picture_but_not_where_things_are():
    torch.manual_seed(0)
    pictures = torch.zeros(30, 2, 24, 32, 3, dtype=torch.uint8)
    pictures[:, :, 9, 20] = 200
    pixels, offset = augment(pictures)
    lit = pixels[..., 0].flatten(2).argmax(2)
    found = FeatureMap(pixels.permute(0, 1, 4, 2, 3), offset).positions()[torch.arange(30), 0, lit[:, 0]]
    torch.testing.assert_close(found, torch.tensor([19 / 24 - 1, 41 / 32 - 1]).expand(30, 2))
    assert len(lit[:, 0].unique()) > 15 and lit[:, 0].equal(lit[:, 1])


def test_a_killed_run_decodes_nothing_twice_and_ends_with_the_same_weights(tmp_path, monkeypatch):
    data, options = reaching(6), {"steps": 12, "batch_size": 4, "hold_out": 0, **TINY}
    whole = kinelex.train(data, **options).backend.state()
    decode, advance, decoded, stepped = cache.PictureCache._decode, loop.Loop._advance, [], []

    def dying_decode(self, frames):
        decoded.append(int(frames[0]) // STEPS)
        if len(decoded) == 4:
            raise KeyboardInterrupt
        return decode(self, frames)

    def dying_advance(self, *arguments):
        stepped.append(None)
        if len(stepped) == 7:
            raise KeyboardInterrupt
        return advance(self, *arguments)

    monkeypatch.setattr(cache.PictureCache, "_decode", dying_decode)
    monkeypatch.setattr(loop.Loop, "_advance", dying_advance)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            kinelex.train(data, out=tmp_path, **options)
        with next((tmp_path / ".pictures").iterdir()).open("ab") as file:
            file.write(b"half a record")
    resumed = kinelex.train(data, out=tmp_path, **options).backend.state()
    assert decoded == [0, 1, 2, 3, 3, 4, 5]
    np.testing.assert_equal(resumed, whole)


def test_the_cache_keeps_its_bound_and_gives_each_frames_own_picture(tmp_path):
    data = reaching(6)
    frames = (
        data.frames("observation.images.top", 0)[:1] + np.arange(6 * STEPS, dtype=np.uint8)[:, None, None, None] // 3
    )
    data.cameras = {"top": lambda rows: frames[rows]}
    with pytest.warns(KinelexWarning, match="examples start every 4 frames"):
        (examples,) = build_policies(data, Settings(cache_gb=19 * frames[0].nbytes / 1e9, **TINY)).robots
    pictures = cache.PictureCache(examples, tmp_path / "cache")
    pictures.fill(show=False)
    batch = examples.batch(50, np.random.default_rng(0))
    np.testing.assert_array_equal(pictures.read(batch.frames)[0], frames[batch.frames])
    assert pictures.path.stat().st_size == 18 * frames[0].nbytes


def shuttling():
    """Out or back at the same speed through the same places: only the last motion tells which."""
    starts, ways = np.random.default_rng(0).uniform(-1, 1, 40), np.resize([-0.02, 0.02], 40)
    paths = (starts[:, None] + ways[:, None] * np.arange(41))[..., None]
    return Dataset(paths[:, 1:].reshape(-1, 1), 40 * np.arange(1, 41), 20, paths[:, :-1].reshape(-1, 1))


@pytest.fixture(scope="module")
def remembering():
    return kinelex.train(shuttling(), "regression", horizon=6, steps=400, **TINY)


def test_history_is_used_where_it_is_given_and_is_optional(remembering):
    for speed in -0.02, 0.02:
        chunk = remembering.infer({"state": [0.0], "history": [{"state": [-2 * speed]}]})["actions"]
        np.testing.assert_allclose(chunk[:, 0], speed * np.arange(1, 7), atol=0.02)
    assert abs(remembering.infer({"state": [0.0]})["actions"]).max() < 0.04
    with pytest.raises(ObservationError):
        remembering.infer({"state": [0.0], "history": [{"state": [500.0]}]})
    with pytest.raises(KinelexError, match="list of earlier observations"):
        remembering.infer({"state": [0.0], "history": [0.1]})


def test_the_executor_keeps_the_history_and_drops_it_after_a_stall_or_reset(remembering, monkeypatch):
    asked, now, infer = [], [0.0], remembering.infer
    monkeypatch.setattr(remembering, "infer", lambda o: asked.append([m["state"][0] for m in o["history"]]) or infer(o))
    executor, buffer = Executor(remembering, execute_steps=1, clock=lambda: now[0]), np.zeros(1)
    for tick in range(8):
        buffer[0] = tick / 64
        now[0] += 5 if tick == 4 else 0.05
        if tick == 7:
            executor.reset()
        executor.step({"state": buffer})
    assert asked == [[], [], [0], [1 / 64], [], [], [4 / 64], []]


def test_only_what_follows_the_state_is_learnt_relative_to_it():
    rng = np.random.default_rng(0)
    path = waves(rng, 601, 4)
    actions = np.column_stack([path[1:, 2], path[1:, 0], np.diff(path[:, 1]), path[1:, 3]])
    data = Dataset(actions, [300, 600], 4, path[:-1], ActionSpace.named(["a", "b", "c", "gripper"]))
    assert build_policies(data, Settings(**TINY)).policies[0].pipeline.anchors == [2, 0, None, None]


@given(st.integers(0, 999), st.booleans(), st.integers(0, 3))
def test_every_list_of_transforms_inverts_and_survives_saving(seed, scene, history):
    rng = np.random.default_rng(seed)
    path = waves(rng, 121, 5) * rng.uniform(0.5, 50, 5)
    dimensions = [Dimension(name, mode="absolute", state=i) for i, name in enumerate("xy")]
    if not scene:
        path[:, 0] = (path[:, 0] + 180) % 360 - 180
        dimensions = [Dimension("turn", period=360), Dimension("y")]
    space = ActionSpace(dimensions, PlanarScene((2, 3, 4), ((0, 1),)) if scene else None)
    data = Dataset(path[1:, :2], [60, 120], 5, path[:-1], space)
    (examples,) = build_policies(data, Settings(history=history, **TINY)).robots
    restored = type(examples.pipeline).restore(examples.pipeline.state())
    window = replace(examples.moments.sample(20), outcome=None, rng=None)
    before = window.actions.copy()
    for pipeline in examples.pipeline, restored:
        back = pipeline.to_robot(pipeline.to_network(window).actions, window.origin)
        np.testing.assert_allclose(back, before, atol=1e-8)
    np.testing.assert_array_equal(window.actions, before)


@given(st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=60), st.sampled_from([0, 0.1, 0.2, 0.5]))
def test_every_prompt_keeps_an_episode_to_learn_from(tasks, share):
    data = Dataset(np.zeros((2 * len(tasks), 1)), 2 * np.arange(1, len(tasks) + 1), tasks=tasks)
    held = choose_held_out(data, share, range(len(tasks)))
    assert {task for i, task in enumerate(tasks) if i not in held} == set(tasks)
    assert len(held) <= np.ceil(share * len(tasks))


def test_tasks_recorded_in_turn_are_all_held_out_evenly():
    data = Dataset(np.zeros((400, 1)), 2 * np.arange(1, 201), tasks=list("abcdefghij") * 20)
    assert np.bincount(np.array(choose_held_out(data, 0.1, range(200))) % 10).tolist() == [2] * 10


def test_fine_tuning_refuses_actions_that_the_kept_tokenizer_would_clip(tmp_path):
    actions = waves(np.random.default_rng(0), 200, 2)
    states = np.arange(200.0)[:, None]
    kinelex.train(Dataset(actions, [100, 200], 4, states), "bins", out=tmp_path, steps=1, **TINY)
    with pytest.raises(KinelexError, match="tokenizer would clip"):
        kinelex.train(Dataset(2 * actions, [100, 200], 4, states), init=str(tmp_path), steps=1)


def test_idle_chunks_can_be_dropped_and_the_rate_changed():
    path = np.tile(np.append(np.zeros(30), np.linspace(0, 1, 31))[:, None], (2, 1))
    data = Dataset(path, [61, 122], 10, space=ActionSpace([Dimension("x", mode="absolute")]))
    data.states = path - 0.01 * np.sign(path)
    options = {"horizon": 4, "ignore": "copied", **TINY}
    (examples,) = build_policies(data, Settings(drop_idle=True, **options)).robots
    assert examples.moments.chunks.starts[:32].tolist() == list(range(28, 60))
    assert kinelex.train(data, resample=5, steps=1, **options).metadata["fps"] == 5


def test_fine_tuning_starts_from_the_saved_weights_and_scores_on_episodes_neither_run_saw(seeing, tmp_path):
    saved, folder = seeing
    options = {"steps": 10, "batch_size": 32, "learning_rate": 1e-4}
    tuned = kinelex.train(reaching(20, seed=1), init=str(folder), out=tmp_path, **options)
    fresh = kinelex.train(reaching(20, seed=1), width=64, depth=2, **options)
    assert tuned.facts.error_ratio < 0.5 * fresh.facts.error_ratio
    assert load_policy(tmp_path).facts.split.unseen(reaching()) == saved.facts.split.held_out
    assert kinelex.train(reaching(), init=str(folder), steps=1).facts.split.held_out == saved.facts.split.held_out
    with pytest.raises(KinelexError, match="keeps its width"):
        kinelex.train(reaching(5), init=str(folder), width=32)
    faster = reaching(5)
    faster.fps = 10
    with pytest.raises(KinelexError, match="Add --resample 5"):
        kinelex.train(faster, init=str(folder))
