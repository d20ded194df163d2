"""LeRobot's own steps: batching and devices. Nothing is normalised here."""

from typing import Any

from lerobot.processor.factory import make_default_pre_post_processors

from lerobot_policy_kinelex.configuration_kinelex import KinelexConfig


def make_kinelex_pre_post_processors(config: KinelexConfig, dataset_stats: Any = None) -> tuple[Any, Any]:
    return make_default_pre_post_processors(config, dataset_stats)
