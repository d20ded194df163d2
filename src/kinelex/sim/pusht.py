"""Push-T, in gym-pusht: from its state with the scene declared, or from pixels with nothing declared."""

from typing import Any

from kinelex.actions import ActionSpace, Dimension, PlanarScene
from kinelex.base.errors import KinelexError
from kinelex.data import Dataset
from kinelex.sim.task import Task

FPS, MAX_STEPS = 10, 300


def _make() -> Any:
    import gym_pusht.envs

    return gym_pusht.envs.PushTEnv(
        obs_type="state", render_mode="rgb_array", visualization_width=256, visualization_height=256
    )


def _cameras(env: Any) -> dict[str, Any]:
    """Under the names that Diffusion Policy's and LeRobot's demonstrations give the picture."""
    return dict.fromkeys(["img", "observation.image"], env._render())


def _pusher_only(data: Dataset) -> Dataset:
    """`data` without the block's pose, which a policy must find in the picture."""
    if data.states is None or not data.cameras:
        raise KinelexError(f"pusht-pixels needs the pusher's position and the picture, which {data.name} lacks.")
    return Dataset(
        data.actions,
        data.episode_ends,
        FPS,
        data.states[:, :2],
        data.space,
        name=data.name,
        state_names=data.state_names[:2],
        cameras=data.cameras,
    )


def task() -> Task:
    """From the five-number state: the pusher's x and y, then the block's x, y and angle."""
    targets = [Dimension(name, "px", "absolute", low=0, high=512, state=i) for i, name in enumerate("xy")]
    scene = PlanarScene(pose=(2, 3, 4), points=((0, 1),), one_goal=True, symmetric=True)
    return Task(
        name="pusht",
        make=_make,
        fps=FPS,
        space=ActionSpace(targets, scene),
        max_steps=MAX_STEPS,
        cameras=_cameras,
        inputs="state",
        horizon=16,
        temperature=0.5,
    )


def pixels_task() -> Task:
    """From the 96 px picture and the pusher's position."""
    return Task(
        name="pusht-pixels",
        make=_make,
        fps=FPS,
        space=ActionSpace.named(2),
        max_steps=MAX_STEPS,
        observe=lambda observation: {"state": observation[:2]},
        cameras=_cameras,
        adapt=_pusher_only,
    )
