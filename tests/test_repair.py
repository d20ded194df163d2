"""Training acts on what `inspect` knows."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from scipy.spatial.transform import Rotation

import kinelex
from kinelex import ActionSpace, Dataset, Dimension, KinelexError
from kinelex.actions.noise import parked_actions, parked_states
from kinelex.base.errors import KinelexWarning
from kinelex.models.backbones.pretrained import ImageEncoder, fetch
from tests import writers
from tests.conftest import SIZES, TINY, waves

PATH = waves(np.random.default_rng(0), 601, 3)
ENDS = np.arange(60, 601, 60)
NOISE = np.random.default_rng(1).standard_normal((601, 3))


def kinds(data):
    return {finding.kind for finding in kinelex.inspect(data).findings}


@pytest.mark.parametrize("case", ["declared_quaternion_flips_trained", "noise_only_joint", "train_silent_on_faults"])
def test_the_reproduced_cases(shared, case):
    subprocess.run([sys.executable, shared / f"cases/{case}.py"], check=True)


def test_a_copied_action_is_learnt_as_the_next_state():
    ramp = np.tile(np.arange(60.0), 10)[:, None]
    data = Dataset(ramp.copy(), ENDS, 10, ramp)
    with pytest.warns(KinelexWarning, match="copy of the state for action_0"):
        policy = kinelex.train(data, "regression", steps=600, **TINY)
    assert policy.infer({"state": [30]})["actions"][:, 0] == pytest.approx(np.arange(31, 41), abs=0.4)
    assert (data.actions == ramp).all()


def test_a_joint_that_seldom_moves_is_not_a_copy():
    steps = (np.arange(601) // 70)[:, None].astype(float)
    assert "copied" not in kinds(Dataset(steps[1:], ENDS, 10, steps[:-1]))


def test_an_undeclared_wrap_and_undeclared_flips_are_found_and_repaired():
    turns = Rotation.from_rotvec(0.15 * PATH) * Rotation.from_rotvec([np.pi, 0, 0])
    actions = np.column_stack([(20 * PATH[:, 0]) % 360, turns.as_quat(canonical=True)])
    data = Dataset(actions[1:], ENDS, 10, np.hstack([PATH[:-1], np.diff(PATH, axis=0)]))
    assert {"wrap", "flips"} <= kinds(data)
    with pytest.warns(KinelexWarning) as said:
        policy = kinelex.train(data, "regression", steps=200, **TINY)
    assert [word in str(warning.message) for word, warning in zip(["period 360", "quaternion"], said, strict=True)] == [
        True
    ] * 2
    plans = np.concatenate([policy.infer({"state": state})["actions"] for state in data.states[::9]])
    assert ((plans[:, 0] >= 0) & (plans[:, 0] < 360) & (abs(plans[:, 0] - 180) > 150)).all()
    assert (Rotation.from_quat(plans[:, 1:]) * turns.mean().inv()).magnitude().max() < 0.4


@pytest.mark.parametrize(
    ("kind", "actions", "dimension"),
    [
        ("units", 90 * PATH[1:, :1], Dimension("x", "rad")),
        ("limits", 90 + PATH[1:, :1], Dimension("x", low=-1.5, high=1.5)),
        ("gripper", PATH[1:, :1], Dimension("x", gripper="binary", open=0, closed=1)),
        ("mode", np.diff(PATH[:, :1], axis=0), Dimension("x", mode="absolute", state=0)),
        ("still", 0.3 + 1e-5 * NOISE[1:, :1], Dimension("x")),
    ],
)
def test_other_faults_are_refused_with_their_remedy(kind, actions, dimension):
    data = Dataset(actions, ENDS, 10, PATH[:-1], ActionSpace([dimension]))
    with pytest.raises(KinelexError, match=f"wrong policy.*--ignore {kind}"):
        kinelex.train(data, steps=1, **TINY)
    assert kinelex.train(data, steps=1, ignore=kind, **TINY).facts.training.steps == 1


def test_a_rate_that_contradicts_the_data_is_a_fault(tmp_path):
    path = writers.lerobot(tmp_path, writers.random_episodes([30, 30]))
    with pytest.warns(KinelexWarning, match="stores a rate of 10 Hz, but 15 Hz"):
        data = kinelex.load_dataset(path, fps=15)
    with pytest.raises(KinelexError, match="given as 15 Hz, but the data was recorded at 10 Hz"):
        kinelex.train(data.select([1]), steps=1)
    assert "rate" in kinds(Dataset(PATH, fps=15, timestamps=np.arange(601) / 30))
    assert "rate" not in kinds(Dataset(PATH, fps=15, timestamps=np.arange(601)))


def test_noise_is_told_from_small_signals():
    columns = {
        "a moving joint": (100 * PATH[:, 0], False),
        "parked": (0.3 + 1e-4 * NOISE[:, 0], True),
        "parked at zero": (1e-6 * NOISE[:, 1], True),
        "an encoder's last bit": (2047 + (NOISE[:, 2] > 1), True),
        "a gripper in metres": (0.004 * (np.arange(601) % 8 < 4), False),
        "fine motion far from zero": (1000 + 0.01 * PATH[:, 1], False),
        "rough deltas that move the joint": (1e-4 * (np.append(np.diff(PATH[:, 0]), 0) + 0.05 * NOISE[::-1, 0]), False),
    }
    values, wanted = np.column_stack([c for c, _ in columns.values()]), [flag for _, flag in columns.values()]
    assert parked_actions(values, np.array([601])).tolist() == wanted
    assert parked_states(values, np.array([601]), PATH).tolist() == wanted
    assert not parked_states(NOISE * [1, 1e-3, 1e3], np.array([601]), PATH).any()


def test_a_log_of_standing_still_is_idle():
    data = Dataset([0.3, 0, -1.2] + 1e-6 * NOISE, fps=10)
    assert data.chunks(10).idle().all()
    assert {"idle", "still", "constant"} <= kinds(data)


def sides(tasks):
    targets = np.repeat([-1.0 if "left" in (task or "") else 1.0 for task in tasks], 6) * np.tile(np.arange(1, 7), 30)
    return Dataset(targets[:, None], np.arange(6, 181, 6), 5, np.tile(np.arange(6.0), 30)[:, None], tasks=tasks)


def test_a_prompt_is_never_dropped_silently():
    many = [f"go {'left' if i % 2 else 'right'} {i % 16}" for i in range(30)]
    policy = kinelex.train(sides(many), "regression", steps=300, **TINY)
    left, right = (policy.infer({"state": [0], "prompt": p})["actions"][-1, 0] for p in ("go left 1", "go right 0"))
    assert (left, right) == pytest.approx((-5, 5), abs=0.5)
    with pytest.raises(KinelexError, match="episodes have no task text: 29"):
        kinelex.train(sides([*many[:29], None]), steps=1)
    with pytest.warns(KinelexWarning, match="16 different prompts"):
        kinelex.train(sides(many), steps=1, inputs="state", **TINY)


@pytest.mark.parametrize("kind", ["PaliGemma", "Llava", "CLIP"])
def test_an_encoder_inside_a_larger_model_keeps_its_weights(tmp_path, kind):
    vision = {"image_size": 32, "patch_size": 8, **SIZES}
    text = {"vocab_size": 50, "num_key_value_heads": 2, **SIZES}
    config = getattr(transformers, f"{kind}Config")(vision_config=vision, text_config=text, projection_dim=32)
    model = getattr(transformers, "CLIPModel" if kind == "CLIP" else f"{kind}ForConditionalGeneration")(config)
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    description, weights = fetch("vision", str(tmp_path))
    encoder = ImageEncoder(description)
    encoder.model.load_state_dict(weights)
    tower, pixels = model.vision_model if kind == "CLIP" else model.model.vision_tower, torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(encoder.model(pixels).last_hidden_state, tower.eval()(pixels).last_hidden_state)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SIZES)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(KinelexError, match="lacks 16 of its weights, which would be random"):
        fetch("vision", str(tmp_path))
