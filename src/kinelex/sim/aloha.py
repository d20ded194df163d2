"""ALOHA's cube transfer: gym-aloha's scene and test of success, stepped in bare MuJoCo, which is far quicker."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, warn
from kinelex.data import Dataset
from kinelex.sim.rendering import View
from kinelex.sim.task import Task

FPS, MAX_STEPS, JOINTS = 50, 400, 14
SUBSTEPS = 10
PICTURE, FILM = (120, 160), (360, 480)
GRIPPERS = [6, 13]
MEASURED = [*range(7), *range(8, 15)]
"""The joint behind each of the 14 numbers. A gripper has two fingers, which mirror each other."""
GRASP_REACH = 0.14
"""From the gripper's link to a cube that it holds, in metres."""
SEARCH = sorted(product([0.0, -0.01, 0.01, -0.02, 0.02], repeat=2), key=lambda offset: math.hypot(*offset))


class Environment:
    """Observes the 14 joints and then the cube's position. The reward counts the four stages of a transfer."""

    def __init__(self) -> None:
        import mujoco
        from gym_aloha import constants

        self._mujoco = mujoco
        self._constants = constants
        self.model = mujoco.MjModel.from_xml_path(str(constants.ASSETS_DIR / "bimanual_viperx_transfer_cube.xml"))
        self.data = mujoco.MjData(self.model)
        parts = ("red_box", "table", "vx300s_left/10_left_gripper_finger", "vx300s_right/10_right_gripper_finger")
        self._cube, *self._partners = (self.model.geom(name).id for name in parts)

    def reset(self, *, seed: int) -> tuple[Array, dict[str, Any]]:
        from gym_aloha.utils import sample_box_pose

        return self.place(sample_box_pose(seed)[:2]), {}

    def place(self, cube: Array) -> Array:
        """Start an episode with the cube at (x, y), in metres."""
        self._mujoco.mj_resetData(self.model, self.data)
        self.data.ctrl[:] = self._constants.START_ARM_POSE
        self.pose(np.array([*self._constants.START_ARM_POSE, *cube, 0.05, 1, 0, 0, 0]))
        return self._observe()

    def pose(self, qpos: Array) -> None:
        self.data.qpos[:] = qpos
        self._mujoco.mj_forward(self.model, self.data)

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        targets = np.array(action, np.float64)
        targets[GRIPPERS] = self._constants.unnormalize_puppet_gripper_position(targets[GRIPPERS])
        self.data.ctrl[MEASURED] = targets
        self.data.ctrl[[7, 15]] = -targets[GRIPPERS]
        self._mujoco.mj_step(self.model, self.data, SUBSTEPS)
        self._mujoco.mj_step1(self.model, self.data)  # brings the contacts and the cameras up to date
        stage = self._stage()
        return self._observe(), stage / 4, stage == 4, False, {"is_success": stage == 4}

    def picture(self) -> Array:
        return self._top.render(self.data, *PICTURE)

    def render(self) -> Array:
        return self._top.render(self.data, *FILM)

    def close(self) -> None:
        self.__dict__.pop("_top", None)

    @cached_property
    def _top(self) -> View:
        return View(self.model, "top")

    def _observe(self) -> Array:
        joints = self.data.qpos[MEASURED]
        joints[GRIPPERS] = self._constants.normalize_puppet_gripper_position(joints[GRIPPERS])
        return np.concatenate([joints, self.data.qpos[16:19]])

    def _stage(self) -> int:
        """1: the right hand touches the cube; 2: has lifted it; 3: the left touches it; 4: and it is off the table."""
        touched = {second for first, second in self.data.contact.geom.tolist() if first == self._cube}
        table, left, right = (partner in touched for partner in self._partners)
        if left:
            return 3 if table else 4
        if right:
            return 1 if table else 2
        return 0


def _grasp_point(env: Environment, actions: Array) -> Array:
    """(x, y) between the right fingers, when they first close after opening."""
    opening = actions[:, GRIPPERS[1]]
    opened = int(np.argmax(opening > 0.75))
    closed = opened + int(np.argmax(opening[opened:] < 0.6))
    env.place(np.array([0.0, 0.85]))  # out of the way
    for action in actions[:closed]:
        env.step(action)
    link = env.data.body("vx300s_right/gripper_link")
    return np.asarray(link.xpos + GRASP_REACH * link.xmat.reshape(3, 3)[:, 0])[:2]


def _replay(env: Environment, actions: Array) -> tuple[Array, Array] | None:
    """The observations and MuJoCo's poses with the cube put where these actions transfer it, if there is a place."""
    guess = _grasp_point(env, actions)
    for offset in SEARCH:
        observation = env.place(guess + offset)
        observations, poses, succeeded = [], [], False
        for action in actions:
            observations.append(observation)
            poses.append(env.data.qpos.copy())
            observation, _, ended, _, _ = env.step(action)
            succeeded |= ended
        if succeeded:
            return np.array(observations), np.array(poses)
    return None


def restage(data: Dataset, *, pixels: bool) -> Dataset:
    """The published demonstrations hold neither the cube nor this camera's pictures. Replaying them gives both."""
    env = Environment()
    episodes = np.split(data.actions, data.episode_ends[:-1])
    replays = {i: replay for i, actions in enumerate(episodes) if (replay := _replay(env, actions)) is not None}
    if not replays:
        raise KinelexError(f"No episode of {data.name} transfers a cube when replayed. Use ALOHA's transfer-cube set.")
    if failed := [i for i in range(len(episodes)) if i not in replays]:
        warn(f"These episodes of {data.name} transfer no cube when replayed, and are left out: {listing(failed)}.")
    observations, poses = (np.concatenate(part) for part in zip(*replays.values(), strict=True))

    def top(frames: Array) -> Iterator[Array]:
        for frame in frames:
            env.pose(poses[frame])
            yield env.picture()

    kept = data.select(replays)
    states = observations[:, :JOINTS] if pixels else observations
    cameras = {"top": top} if pixels else {}
    return Dataset(kept.actions, kept.episode_ends, FPS, states, data.space, name=data.name, cameras=cameras)


def task(*, pixels: bool) -> Task:
    """From the joints and the cube's position; or with `pixels`, from the joints and the top camera."""
    return Task(
        name="aloha-cube-pixels" if pixels else "aloha-cube",
        make=Environment,
        fps=FPS,
        space=ActionSpace.named(JOINTS),
        max_steps=MAX_STEPS,
        observe=lambda observation: {"state": observation[:JOINTS] if pixels else observation},
        cameras=(lambda env: {"top": env.picture()}) if pixels else None,
        adapt=partial(restage, pixels=pixels),
    )
