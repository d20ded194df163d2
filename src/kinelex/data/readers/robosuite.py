"""What robosuite's controller settings say that the actions mean, checked against the actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace, Dimension
from kinelex.base.arrays import Array
from kinelex.data.table import Table

CHECKED_EPISODES = 3
_GRIPPER = Dimension("gripper", mode="absolute", gripper="continuous", open=-1, closed=1)
DELTAS = ActionSpace([*(Dimension(name, mode="delta") for name in ("dx", "dy", "dz", "drx", "dry", "drz")), _GRIPPER])
POSES = ActionSpace(
    [
        *(Dimension(name, "m", "absolute") for name in "xyz"),
        *(Dimension(f"r{axis}", "rad", "absolute", rotation="hand", convention="rotvec") for axis in "xyz"),
        _GRIPPER,
    ]
)


def controller_space(settings: Mapping[str, Any], episodes: Sequence[Table], notes: list[str]) -> ActionSpace | None:
    """The meaning of one arm's operational-space actions, where the file states that controller.

    Diffusion Policy rewrites the actions as poses and leaves the flag for deltas as it was, so the rows decide.
    """
    controller = _arm_controller(settings.get("controller_configs"))
    if controller.get("type") != "OSC_POSE" or getattr(episodes[0].columns.get("actions"), "shape", None) != (7,):
        return None
    says_delta = controller.get("input_type", "delta") == "delta" and controller.get("control_delta", True)
    are_poses = _are_poses(episodes[:CHECKED_EPISODES])
    if says_delta and are_poses:
        notes.append("The controller is flagged for deltas, but the actions are absolute poses, and are read as those.")
    return DELTAS if says_delta and not are_poses else POSES


def _arm_controller(config: Any) -> Mapping[str, Any]:
    """From version 1.5, a composite controller holds one for each part of the body."""
    if not isinstance(config, dict):
        return {}
    parts = config.get("body_parts")
    if not isinstance(parts, dict):
        return config
    return dict(parts.get("arms", parts).get("right", {})) if config.get("type") != "WHOLE_BODY_IK" else {}


def _are_poses(episodes: Sequence[Table]) -> bool:
    """A delta hovers about zero. A pose stays near the hand, or is far from zero in its turn or its height."""
    actions = np.concatenate([episode.read(["actions"])[0] for episode in episodes])
    if not len(actions):
        return False
    if all("obs/robot0_eef_pos" in episode.columns for episode in episodes):
        hands: Array = np.concatenate([episode.read(["obs/robot0_eef_pos"])[0] for episode in episodes])
        if hands.shape == actions[:, :3].shape:
            return bool(
                np.linalg.norm(actions[:, :3] - hands, axis=1).mean() < 0.3 * np.linalg.norm(hands, axis=1).mean()
            )
    steady = np.linalg.norm(np.diff(actions[:, :6], axis=0), axis=1).mean() < 0.3 if len(actions) > 1 else False
    return bool(steady and (np.linalg.norm(actions[:, 3:6], axis=1).min() > 1.8 or actions[:, 2].min() > 0.5))
