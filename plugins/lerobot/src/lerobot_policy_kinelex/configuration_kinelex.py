"""The plugin's options."""

from dataclasses import dataclass, field

from lerobot.configs.policies import PreTrainedConfig
from lerobot.configs.types import NormalizationMode
from lerobot.optim.optimizers import AdamWConfig
from lerobot.optim.schedulers import CosineDecayWithWarmupSchedulerConfig


@PreTrainedConfig.register_subclass("kinelex")
@dataclass
class KinelexConfig(PreTrainedConfig):
    recipe: str = "flow"
    tokenizer: str | None = None
    horizon: int = 16
    n_action_steps: int = 8
    inputs: str | None = None  # as for `kinelex train`; by default the state, every camera and the task
    vision: str | None = None  # a pretrained image encoder, kept frozen; by default a small one that trains
    ignore: str | None = None  # kinds of fault to train in spite of
    space: str | None = None  # an action-space file
    state_keys: list[str] = field(default_factory=lambda: ["observation.state"])  # set from the dataset
    optimizer_lr: float = 1e-3
    # The Kinelex pipeline normalises, so LeRobot must not.
    normalization_mapping: dict[str, NormalizationMode] = field(
        default_factory=lambda: dict.fromkeys(["VISUAL", "STATE", "ENV", "ACTION"], NormalizationMode.IDENTITY)
    )

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> list[int]:
        return list(range(self.horizon))

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> AdamWConfig:
        return AdamWConfig(lr=self.optimizer_lr, betas=(0.9, 0.99), weight_decay=0.01, grad_clip_norm=1.0)

    def get_scheduler_preset(self) -> CosineDecayWithWarmupSchedulerConfig:
        return CosineDecayWithWarmupSchedulerConfig(
            num_warmup_steps=1000, num_decay_steps=100_000, peak_lr=self.optimizer_lr, decay_lr=1e-5
        )

    def validate_features(self) -> None:
        if self.action_feature is None:
            raise ValueError(
                f"The kinelex policy needs an 'action' feature, but got {list(self.output_features or ())}."
            )
        if set(self.normalization_mapping.values()) != {NormalizationMode.IDENTITY}:
            raise ValueError(
                f"The kinelex policy normalises by itself. Remove normalization_mapping={self.normalization_mapping}."
            )
