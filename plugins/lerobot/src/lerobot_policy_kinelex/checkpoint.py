"""Any LeRobot checkpoint as a policy that `kinelex eval` takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from torch import Tensor
from torch.utils.data import default_collate

from kinelex import KinelexError
from kinelex.base.errors import listing, reading
from kinelex.data.pictures import resize
from kinelex.policy.keys import CAMERA_PREFIX, STATE_KEYS


class LeRobotCheckpoint:
    """Runs a `pretrained_model` folder through its own processors, so chunks come back in robot units."""

    def __init__(self, folder: Path | str) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        with reading(folder):
            self.config = config = PreTrainedConfig.from_pretrained(folder)
            config.device = device
            if hasattr(config, "pretrained_backbone_weights"):  # the checkpoint replaces them, so fetch none
                config.pretrained_backbone_weights = None
            self.policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
            self._before, self._after = make_pre_post_processors(
                config, pretrained_path=folder, preprocessor_overrides={"device_processor": {"device": device}}
            )
        self.metadata = {
            "execute_steps": config.n_action_steps,
            "max_committed": 0,
            "history": {"steps": config.n_obs_steps - 1, "stride": 1, "images": True},
        }

    def infer(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """`{"actions": (H, D)}`. History that is not given repeats the earliest moment that is, as LeRobot's does."""
        with torch.random.fork_rng(enabled="seed" in observation):
            if "seed" in observation:
                torch.manual_seed(observation["seed"])
            return {"actions": self.predict([observation])[0]}

    @torch.no_grad()
    def predict(self, observations: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Chunks (B, H, D), from one pass."""
        batch = default_collate([self._example(observation) for observation in observations])
        batch = {key: value for key, value in self._before(batch).items() if value is not None}
        return self._after(self.policy.predict_action_chunk(batch).float()).cpu().numpy()

    def _example(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        moments = [observation, *observation.get("history", ())][: self.config.n_obs_steps]
        moments += moments[-1:] * (self.config.n_obs_steps - len(moments))
        frames = [self._frame(moment) for moment in reversed(moments)]
        tensors = default_collate(frames) if len(frames) > 1 else frames[0]
        return tensors | {"task": observation.get("prompt", "")}

    def _frame(self, moment: Mapping[str, Any]) -> dict[str, Tensor]:
        features, images = self.config.input_features, moment.get("images", {})
        widths = {key: features[key].shape[0] for key in STATE_KEYS if key in features}
        state = torch.tensor(moment.get("state", ()), dtype=torch.float32)
        if widths and len(state) != sum(widths.values()):
            raise KinelexError(
                f"The checkpoint reads {widths}, but the state has {len(state)}. Choose it with --state."
            )
        frame = dict(zip(widths, state.split(list(widths.values())), strict=True)) if widths else {}
        for key, feature in self.config.image_features.items():
            picture = images.get(key, images.get(key.removeprefix(CAMERA_PREFIX)))
            if picture is None:
                raise KinelexError(f"The checkpoint reads the camera {key}, but there are only: {listing(images)}.")
            frame[key] = torch.tensor(resize(picture, tuple(feature.shape[1:]))).permute(2, 0, 1) / 255
        return frame
