"""Registers `--policy.type kinelex` with LeRobot."""

from lerobot_policy_kinelex.configuration_kinelex import KinelexConfig

__all__ = ["KinelexConfig"]
