"""`kinelex run` on a simulated follower behind LeRobot's own `Robot` interface, and `eval` on its checkpoints."""

import json
import shlex
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from lerobot.cameras import CameraConfig
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.robots import Robot, RobotConfig
from lerobot_policy_kinelex.checkpoint import LeRobotCheckpoint

import kinelex
from kinelex.cli import main
from kinelex.runtime.lerobot import open_robot

JOINTS, CAMERA, STEPS = ["shoulder_pan.pos", "elbow_flex.pos"], "observation.images.top", 20


def picture(target, joints):
    """The target in red and the hand in green, each within -50..50 degrees."""
    y, x = np.mgrid[:48, :64]
    red, green = (np.exp(-((x - 32 - a / 2) ** 2 + (y - 24 - b / 3) ** 2) / 12) for a, b in (target, joints))
    return (40 + y[..., None] + 160 * np.stack([red, green, 0 * x], 2)).astype(np.uint8)


@RobotConfig.register_subclass("simulated_follower")
@dataclass(kw_only=True)
class SimulatedFollowerConfig(RobotConfig):
    target: list[float] = field(default_factory=lambda: [0.0, 0.0])
    fails_after: int | None = None
    cameras: dict[str, CameraConfig] = field(default_factory=dict)


class SimulatedFollower(Robot):
    config_class, name = SimulatedFollowerConfig, "simulated_follower"
    action_features = dict.fromkeys(JOINTS, float)
    observation_features = action_features | {"top": (48, 64, 3)}
    is_connected, is_calibrated = False, True
    last = None

    def __init__(self, config):
        super().__init__(config)
        self.config, self.joints, self.sent = config, np.zeros(2), []
        SimulatedFollower.last = self

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        """A simulator needs none."""

    def configure(self):
        """Nor this."""

    def get_observation(self):
        if len(self.sent) == self.config.fails_after:
            raise ConnectionError("The bus is silent.")
        return dict(zip(JOINTS, self.joints.tolist(), strict=True)) | {"top": picture(self.config.target, self.joints)}

    def send_action(self, action):
        assert self.is_connected
        self.joints = np.array([action[name] for name in JOINTS])
        self.sent.append(self.joints)
        return action


@pytest.fixture(scope="module")
def data():
    targets = np.random.default_rng(0).uniform(-50, 50, (40, 2))
    paths = targets[:, None] * (1 - 0.85 ** np.arange(STEPS + 1))[:, None]
    pictures = np.array([picture(t, joints) for t, path in zip(targets, paths, strict=True) for joints in path[:-1]])
    parts = paths[:, 1:].reshape(-1, 2), STEPS * np.arange(1, 41), 10, paths[:, :-1].reshape(-1, 2)
    return kinelex.Dataset(*parts, kinelex.ActionSpace.named(JOINTS), state_names=JOINTS, cameras={CAMERA: pictures})


def test_it_reaches_what_the_camera_shows_and_lets_go_on_an_error(data, tmp_path):
    kinelex.train(data, out=tmp_path, steps=700, width=64, depth=2, batch_size=32)
    command = ["run", str(tmp_path), f"--robot.calibration_dir={tmp_path}", "--robot.target", "[30, -25]"]
    main([*command, "--robot", "simulated_follower", "--seconds", "2"])
    np.testing.assert_allclose(SimulatedFollower.last.joints, [30, -25], atol=8)
    assert (len(SimulatedFollower.last.sent), SimulatedFollower.last.is_connected) == (21, False)
    with pytest.raises(SystemExit, match="bus is silent"):
        main([*command, "--robot=simulated_follower", "--robot.fails_after=3"])
    assert (len(SimulatedFollower.last.sent), SimulatedFollower.last.is_connected) == (4, False)


def test_an_so101_is_made_from_the_options_that_train_suggests_and_not_connected(data, tmp_path, capsys):
    pictures = np.concatenate([data.frames(CAMERA, episode) for episode in range(2)])
    np.savez(tmp_path / "d.npz", fps=10, action=data.actions[:40], state=data.states[:40], **{CAMERA: pictures})
    main(["train", str(tmp_path / "d.npz"), "--steps", "1", "--out", str(tmp_path / "policy")])
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    cameras = words[words.index("--robot.cameras") + 1].replace('"DEVICE"', "0")
    robot = open_robot("so101_follower", ["--port=nowhere", "--cameras", cameras, f"--calibration_dir={tmp_path}"])
    assert (robot.observation_features["top"], robot.is_connected) == ((48, 64, 3), False)
    with pytest.raises(kinelex.KinelexError, match="port"):
        open_robot("so101_follower", [])


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_a_lerobot_checkpoint_gives_its_own_actions_and_a_score(data, tmp_path, capsys, kind):
    sizes = {"chunk_size": 8, "dim_model": 32, "dim_feedforward": 32}
    if kind == "diffusion":
        sizes = {"horizon": 16, "down_dims": (16, 32), "num_inference_steps": 2}
    config = make_policy_config(kind, device="cpu", pretrained_backbone_weights=None, n_action_steps=8, **sizes)
    config.input_features = {
        "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
        CAMERA: PolicyFeature(FeatureType.VISUAL, (3, 48, 64)),
    }
    config.output_features = {"action": PolicyFeature(FeatureType.ACTION, (2,))}
    joints = {
        name: torch.full((2,), value) for name, value in {"mean": 5.0, "std": 20.0, "min": -50.0, "max": 50.0}.items()
    }
    colours = {"mean": torch.full((3, 1, 1), 0.3), "std": torch.full((3, 1, 1), 0.2)}
    policy = get_policy_class(kind)(config).eval()
    before, after = make_pre_post_processors(
        config, dataset_stats={"observation.state": joints, "action": joints, CAMERA: colours}
    )
    for part in policy, before, after:
        part.save_pretrained(tmp_path / "policy")
    seen = data.frames(CAMERA, 0)[5]
    frame = {
        "observation.state": torch.tensor(data.states[5]).float(),
        CAMERA: torch.tensor(seen).permute(2, 0, 1) / 255,
    }
    torch.manual_seed(4)
    theirs = [after(policy.select_action(before(frame)))[0] for _ in range(8)]
    ours = LeRobotCheckpoint(tmp_path / "policy").infer({"state": data.states[5], "images": {CAMERA: seen}, "seed": 4})
    np.testing.assert_allclose(ours["actions"], torch.stack(theirs), atol=1e-3)
    arrays = {"action": data.actions[:STEPS], "state": data.states[:STEPS], CAMERA: data.frames(CAMERA, 0)}
    np.savez(tmp_path / "d.npz", fps=10, **arrays)
    capsys.readouterr()
    main(["eval", str(tmp_path / "policy"), "--data", str(tmp_path / "d.npz"), "--moments", "4", "--json"])
    score = json.loads(capsys.readouterr().out)
    assert score["error_ratio"] > 1 and score["held_out"] is None  # it is untrained
