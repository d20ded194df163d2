"""Against real LeRobot: `make lerobot`."""

import subprocess
import sys
from pathlib import Path

import lerobot_policy_kinelex
import numpy as np
import pytest
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.factory import make_policy, make_pre_post_processors

import kinelex

DATA = Path(__file__).resolve().parents[4] / "shared/data/pusht_lerobot_v3"


@pytest.mark.skipif(not DATA.exists(), reason="the real data in ../shared is not here")
@pytest.mark.parametrize(("recipe", "inputs", "steps"), [("cascade", "state", 200), ("flow", "state,images", 60)])
def test_lerobot_trains_and_runs_it(tmp_path, recipe, inputs, steps):
    options = {
        "dataset.repo_id": "local/pusht",
        "dataset.root": DATA,
        "dataset.video_backend": "pyav",
        "policy.type": "kinelex",
        "policy.recipe": recipe,
        "policy.inputs": inputs,
        "policy.push_to_hub": "false",
        "policy.device": "cpu",
        "output_dir": tmp_path / "run",
        "steps": steps,
        "batch_size": 16,
        "num_workers": 0,
    }
    subprocess.run(
        [Path(sys.executable).with_name("lerobot-train"), *(f"--{k}={v}" for k, v in options.items())], check=True
    )
    folder = tmp_path / "run/checkpoints/last/pretrained_model"
    data, config = (
        LeRobotDataset("local/pusht", root=DATA, video_backend="pyav"),
        PreTrainedConfig.from_pretrained(folder),
    )
    config.pretrained_path = folder
    policy, (before, after) = (
        make_policy(config, ds_meta=data.meta),
        make_pre_post_processors(config, pretrained_path=folder),
    )
    errors, wanted = [], []
    for frame in (data[i] for i in range(0, 890, 30)):
        policy.reset()
        action = after(
            policy.select_action(before({key: value for key, value in frame.items() if key.startswith("observation")}))
        )
        errors.append(action[0] - frame["action"])
        wanted.append(frame["action"])
    assert torch.stack(errors).abs().mean() < 0.7 * (torch.stack(wanted) - torch.stack(wanted).mean(0)).abs().mean()
    served = kinelex.load_policy(folder)
    observation = served.example_observation() | {"seed": 0}
    np.testing.assert_allclose(
        served.infer(observation)["actions"], policy.policy.infer(observation)["actions"], atol=1e-3
    )


@pytest.mark.skipif(not DATA.exists(), reason="the real data in ../shared is not here")
def test_it_is_fitted_to_the_training_episodes_alone_and_guards_every_command():
    data = LeRobotDataset("local/pusht", root=DATA, episodes=[1, 4], video_backend="pyav")
    policy = make_policy(lerobot_policy_kinelex.KinelexConfig(inputs="state", device="cpu"), ds_meta=data.meta)
    chosen, guard = kinelex.load_dataset(DATA, episodes=[1, 4]), policy.policy.pipeline.guard
    assert [column.high for column in guard.states.columns] == chosen.states.max(0).tolist()
    state = torch.as_tensor(chosen.states[[0, 50]])
    sent = np.array([policy.select_action({"observation.state": state}).numpy() for _ in range(20)])
    assert (abs(np.diff(sent, axis=0)) <= [envelope.step + 1e-3 for envelope in guard.envelopes]).all()
    assert (abs(sent[0] - state.numpy()[:, :2]) <= [envelope.lead + 1e-3 for envelope in guard.envelopes]).all()
    with pytest.raises(kinelex.KinelexError, match="millimetres"):
        policy.select_action({"observation.state": 1000 * state})
