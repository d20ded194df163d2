"""A Kinelex policy inside LeRobot's loops. Each checkpoint is also a folder that `kinelex serve` takes."""

from __future__ import annotations

import gc
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from huggingface_hub import hf_hub_download
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

import kinelex
from kinelex.data.pictures import as_rgb, resize
from kinelex.models.vision import FrozenVision
from kinelex.policy.facts import Split
from kinelex.policy.request import checked
from kinelex.policy.store import POLICY, save_policy
from kinelex.policy.transforms import Window
from kinelex.training.build import build_policies
from kinelex.training.examples import example
from kinelex.training.settings import Settings
from lerobot_policy_kinelex.configuration_kinelex import KinelexConfig

CALIBRATION_FRAMES = 64


class KinelexPolicy(PreTrainedPolicy):
    config_class = KinelexConfig
    name = "kinelex"

    def __init__(
        self, config: KinelexConfig, policy: kinelex.Policy | None = None, dataset_meta: Any = None, **_: Any
    ) -> None:
        super().__init__(config)
        config.validate_features()
        self.policy = policy or _fit(config, dataset_meta)
        self.network = self.policy.backend.network
        self.reset()

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: str | Path, **options: Any) -> KinelexPolicy:
        folder = Path(pretrained_name_or_path)
        if not folder.is_dir():
            hub = {
                key: options[key] for key in ("revision", "token", "cache_dir", "local_files_only") if key in options
            }
            folder = Path(hf_hub_download(str(pretrained_name_or_path), POLICY.path("").name, **hub)).parent
        return super().from_pretrained(
            pretrained_name_or_path, policy=kinelex.load_policy(folder, device="cpu"), **options
        )

    def _save_pretrained(self, save_directory: Path) -> None:
        super()._save_pretrained(save_directory)
        training = self.network.training
        self.network.eval()  # the saved outputs must be those of the policy as it acts
        save_policy(self.policy, save_directory)
        self.network.train(training)

    def get_optim_params(self) -> list[Tensor]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def reset(self) -> None:
        self._executors: list[kinelex.Executor] = []

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, None]:
        p, device = self.policy.pipeline, batch["action"].device
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        # Not through the guard: augmented pictures are meant to look strange.
        requests = [checked(p, observation, rng) for observation in self._observations(batch)]
        states = np.array([request.states for request in requests])
        actions, real = batch["action"].cpu().numpy(), ~batch["action_is_pad"].cpu().numpy()
        actions = np.where(real[..., None], actions, p.space.at_rest(actions, hold_grippers=True))
        window, prompts = Window(states[:, 0], states, actions, real), [request.prompt for request in requests]
        observation, chunk, mask = example(p, window, np.zeros(len(requests), int), prompts, rng)
        images = [np.array([request.pictures[name] for request in requests]) for name in p.cameras]
        on_device = partial(torch.as_tensor, device=device)
        return self.network(replace(observation, images=images).map(on_device), on_device(chunk), on_device(mask)), None

    def predict_action_chunk(self, batch: dict[str, Any], **_: Any) -> Tensor:
        seeds = torch.randint(1 << 62, (1 << 10,)).tolist()  # follows LeRobot's seed
        chunks = [
            self.policy.infer(observation | {"seed": seed})["actions"]
            for observation, seed in zip(self._observations(batch), seeds, strict=False)
        ]
        return self._as_tensor(np.array(chunks))

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        """One executor drives each environment of the batch, so every command keeps the guard."""
        observations = self._observations(batch)
        if not self._executors:
            for seed in torch.randint(1 << 62, (len(observations),)).tolist():  # follows LeRobot's seed
                self._executors.append(kinelex.Executor(self.policy, execute_steps=self.config.n_action_steps))
                self._executors[-1].reset(seed)
        actions = [executor.step(seen) for executor, seen in zip(self._executors, observations, strict=True)]
        return self._as_tensor(np.array(actions))

    def _as_tensor(self, commands: np.ndarray) -> Tensor:
        """In float32, rounded so as to stay within the declared range."""
        rounded, space = commands.astype(np.float32), self.policy.space
        rounded = np.where(rounded < space.values("low"), np.nextafter(rounded, np.float32(np.inf)), rounded)
        rounded = np.where(rounded > space.values("high"), np.nextafter(rounded, np.float32(-np.inf)), rounded)
        return torch.as_tensor(rounded, device=self.policy.backend.device)

    def _observations(self, batch: dict[str, Any]) -> list[dict[str, Any]]:
        p = self.policy.pipeline
        keys = (self.config.state_keys if p.state_names else []) + list(p.cameras)
        if missing := [key for key in keys if key not in batch]:
            raise kinelex.KinelexError(f"The batch lacks {missing}; it has {list(batch)}.")
        columns = {key: batch[key].cpu().numpy() for key in keys}
        return [
            {
                "state": np.hstack([columns[key][i] for key in self.config.state_keys]) if p.state_names else None,
                "images": {name: _picture(columns[name][i], name) for name in p.cameras},
                "prompt": None if p.prompts is None or "task" not in batch else batch["task"][i],
            }
            for i in range(len(columns[keys[0]]))
        ]


def _picture(channels: np.ndarray, camera: str) -> np.ndarray:
    """LeRobot's pictures are channel first, and 0..1 unless they are bytes."""
    return as_rgb(channels.transpose(1, 2, 0), None if channels.dtype == np.uint8 else (0, 1), camera)


def _training_episodes(meta: Any) -> list[int] | None:
    """The positions, among the episodes on disk, of those that LeRobot trains on; `None` for all.

    LeRobot hands a policy only its dataset's metadata, so the dataset is found as the owner of that object.
    """
    from lerobot.datasets import LeRobotDataset, StreamingLeRobotDataset  # a robot may lack their extra

    kinds = (LeRobotDataset, StreamingLeRobotDataset)
    owners = [item for item in gc.get_objects() if issubclass(type(item), kinds) and vars(item).get("meta") is meta]
    if not owners or owners[0].episodes is None:
        return None
    files = sorted(Path(meta.root).glob("data/*/*.parquet"))
    on_disk = dict.fromkeys(pq.read_table(files, columns=["episode_index"])["episode_index"].to_pylist())
    chosen = set(owners[0].episodes)
    return [position for position, episode in enumerate(on_disk) if episode in chosen]


def _fit(config: KinelexConfig, meta: Any) -> kinelex.Policy:
    """Fit the pipeline and the tokenizer to the dataset that LeRobot is about to train on."""
    if meta is None:
        raise kinelex.KinelexError("A new kinelex policy is fitted to a dataset. Train one, or give --policy.path.")
    config.state_keys = [key for key in ("observation.state", "observation.environment_state") if key in meta.features]
    data = kinelex.load_dataset(
        meta.root, action="action", state=config.state_keys, space=config.space, episodes=_training_episodes(meta)
    )
    settings = Settings(
        recipe=config.recipe,
        tokenizer=config.tokenizer,
        horizon=config.horizon,
        execute_steps=config.n_action_steps,
        inputs=config.inputs,
        ignore=config.ignore,
        vision=config.vision,
        history=0,
    )
    (policy,), network, (examples,) = build_policies(data, settings, may_change_actions=False)
    policy.facts.split = Split.of(data, [])
    if isinstance(network.vision, FrozenVision):
        frames = examples.moments.chunks.sample(CALIBRATION_FRAMES).starts
        samples = [
            np.array([[resize(next(iter(data.cameras[name](np.array([frame])))), size)] for frame in frames])
            for name, size in policy.pipeline.cameras.items()
        ]
        network.vision.calibrate([network.vision.encode(torch.as_tensor(pictures)) for pictures in samples])
    return policy
