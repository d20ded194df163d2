"""Published layouts whose column names alone would not say what to read. Each follows its own writer and loader."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kinelex.actions import ActionSpace, Dimension
from kinelex.data.table import Column


@dataclass(frozen=True)
class Layout:
    action: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    """Empty where the usual names serve."""
    alternatives: str = r"action_dict/.*|actions_abs"
    """Columns that spell the same action another way, as in RoboCasa, robomimic and DROID."""
    swapped: bool = False
    """Its image files decode with red and blue swapped: RGB was handed to OpenCV, which takes it for BGR."""
    space: ActionSpace | None = None


def recognize(columns: Mapping[str, Column]) -> Layout:
    if "joint_action/vector" in columns:
        return _ROBOTWIN
    if "observations/qpos" in columns:
        return _aloha(columns)
    if "robot0_eef_rot_axis_angle" in columns and "robot0_eef_pos" in columns:
        return _umi(columns)
    return Layout()


# RoboTwin stores only drive targets. Its own converter makes each row the state, and the next row the action.
_ROBOTWIN = Layout(("joint_action/vector",), ("joint_action/vector",), r"joint_action/.*", swapped=True)


def _aloha(columns: Mapping[str, Column]) -> Layout:
    """Mobile ALOHA's loader appends the base's two velocities. `left_arm_dim` marks RoboTwin's converted files."""
    action = ("action", "base_action") if "base_action" in columns and "action" in columns else ()
    swapped = "compress_len" in columns or "observations/left_arm_dim" in columns
    return Layout(action, alternatives="base_action_t265", swapped=swapped)


def _umi(columns: Mapping[str, Column]) -> Layout:
    """UMI stores each hand's pose. Without an `action`, its sampler takes those poses for the action too."""
    robots = sorted(match[1] for name in columns if (match := re.fullmatch(r"(robot\d+)_eef_pos", name)))
    parts = [f"{robot}_{part}" for robot in robots for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")]
    if not set(parts) <= set(columns):
        return Layout()
    if "action" in columns:
        return Layout(state=tuple(parts))
    dimensions = []
    for robot in robots:
        dimensions += [Dimension(f"{robot}_eef_pos_{i}", "m", "absolute") for i in range(3)]
        dimensions += [
            Dimension(f"{robot}_eef_rot_axis_angle_{i}", "rad", "absolute", rotation=robot, convention="rotvec")
            for i in range(3)
        ]
        dimensions.append(Dimension(f"{robot}_gripper_width", "m", "absolute", gripper="continuous"))
    return Layout(tuple(parts), tuple(parts), space=ActionSpace(dimensions))
