"""Meta-World's tasks, with demonstrations recorded from its scripted experts."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from kinelex.actions import ActionSpace, Dimension
from kinelex.base.arrays import Array
from kinelex.data import Dataset
from kinelex.sim.rendering import View
from kinelex.sim.task import Task

FPS, MAX_STEPS = 80, 500
TRIES_ALONE, TRIES_EACH = 200, 50
"""The expert's tries at a task that is learnt alone, and at each of the ten."""
PICTURE, FILM = (128, 128), (384, 384)
CAMERA, CAMERA_POSITION = "corner2", (0.75, 0.075, 0.7)
"""Moved nearer to the table, as is usual when Meta-World is learnt from pixels."""
SPACE = ActionSpace(
    [
        *(Dimension(name, mode="delta", low=-1, high=1) for name in ("dx", "dy", "dz")),
        Dimension("gripper", mode="absolute", gripper="continuous", open=-1, closed=1, low=-1, high=1),
    ]
)
INSTRUCTIONS = {
    "reach": "reach the red dot",
    "push": "push the puck to the green dot",
    "pick-place": "lift the puck to the blue dot",
    "door-open": "open the door",
    "drawer-open": "open the drawer",
    "drawer-close": "close the drawer",
    "button-press-topdown": "press the button from above",
    "peg-insert-side": "put the peg into the hole",
    "window-open": "open the window",
    "window-close": "close the window",
}
"""The ten tasks of MT10."""


class _Scene:
    """One task's simulator, with a new layout for each seed."""

    def __init__(self, name: str) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

        self.name = name
        self.env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{name}-v3-goal-observable"](seed=0)
        self.env._freeze_rand_vec = False
        self.env.seeded_rand_vec = True
        self.env.model.camera(CAMERA).pos[:] = CAMERA_POSITION

    def render(self, size: tuple[int, int]) -> Array:
        import mujoco

        mujoco.mj_camlight(self.env.model, self.env.data)
        return np.ascontiguousarray(self._view.render(self.env.data, *size)[::-1, ::-1])  # it is mounted upside down

    @cached_property
    def _view(self) -> View:
        return View(self.env.model, CAMERA)


class Environment:
    """The seed picks one of the tasks in turn, and its layout. Only success is rewarded."""

    def __init__(self, names: Sequence[str]) -> None:
        self._scenes = [_Scene(name) for name in names]
        self.scene = self._scenes[0]

    def reset(self, *, seed: int) -> tuple[tuple[Array, str], dict[str, Any]]:
        self.scene = self._scenes[seed % len(self._scenes)]
        self.scene.env.seed(seed)
        return (self.scene.env.reset()[0], self.scene.name), {}

    def step(self, action: Array) -> tuple[tuple[Array, str], float, bool, bool, dict[str, Any]]:
        numbers, _, ended, cut, info = self.scene.env.step(action)
        if len(self._scenes) > 1:
            info["outcome"] = f"{self.scene.name}: {'done' if info['success'] else 'failed'}"
        return (numbers, self.scene.name), info["success"], ended, cut, info

    def picture(self) -> Array:
        return self.scene.render(PICTURE)

    def render(self) -> Array:
        return self.scene.render(FILM)

    def close(self) -> None:
        for scene in self._scenes:
            scene.env.close()


class _Demonstration(NamedTuple):
    seed: int
    observations: list[tuple[Array, str]]
    actions: Array


def _whole_state(observation: tuple[Array, str]) -> dict[str, Any]:
    """The hand, gripper, first object's pose and goal. The rest repeats the last frame, or is empty."""
    numbers, _ = observation
    return {"state": np.concatenate([numbers[:11], numbers[-3:]])}


def _hand_and_instruction(observation: tuple[Array, str]) -> dict[str, Any]:
    numbers, name = observation
    return {"state": numbers[:4], "prompt": INSTRUCTIONS[name]}


def _demonstrate(env: Environment, tries: int) -> Iterator[_Demonstration]:
    """The expert's successes among its first tries, on seeds below those of any evaluation."""
    from metaworld.policies import ENV_POLICY_MAP

    for seed in range(tries):
        observation = env.reset(seed=seed)[0]
        expert = ENV_POLICY_MAP[f"{env.scene.name}-v3"]()
        observations, actions = [], []
        for _ in range(MAX_STEPS):
            with warnings.catch_warnings(action="ignore"):  # it warns that its own actions will be clipped
                actions.append(expert.get_action(observation[0].copy()).clip(-1, 1))
            observations.append(observation)
            observation, success, *_ = env.step(actions[-1])
            if success:
                yield _Demonstration(seed, observations, np.array(actions))
                break


def _record_states(name: str) -> Dataset:
    episodes = list(_demonstrate(Environment([name]), TRIES_ALONE))
    states = [_whole_state(observation)["state"] for episode in episodes for observation in episode.observations]
    actions = np.concatenate([episode.actions for episode in episodes], dtype=np.float64)
    ends = np.cumsum([len(episode.actions) for episode in episodes])
    return Dataset(actions, ends, FPS, states, SPACE, name=f"metaworld-{name}")


def _record_pictures() -> Dataset:
    """Pictures are rendered when they are read, by replaying their episode."""
    env = Environment(list(INSTRUCTIONS))
    episodes = list(_demonstrate(env, TRIES_EACH * len(INSTRUCTIONS)))
    ends = np.cumsum([len(episode.actions) for episode in episodes])

    def corner(frames: Array) -> Iterator[Array]:
        current, reached = -1, 0
        for frame in frames:
            index = int(np.searchsorted(ends, frame, side="right"))
            episode = episodes[index]
            step = frame - (ends[index] - len(episode.actions))
            if index != current or step < reached:
                env.reset(seed=episode.seed)
                current, reached = index, 0
            for action in episode.actions[reached:step]:
                env.step(action)
            reached = step
            yield env.picture()

    seen = [_hand_and_instruction(observation) for episode in episodes for observation in episode.observations]
    return Dataset(
        np.concatenate([episode.actions for episode in episodes]),
        ends,
        FPS,
        [observation["state"] for observation in seen],
        ActionSpace.named(SPACE.names),
        name="metaworld-pixels",
        tasks=[observation["prompt"] for observation in seen],
        cameras={"corner": corner},
    )


def task(name: str) -> Task:
    """One task, from the simulator's state."""
    return Task(
        name=f"metaworld-{name}",
        make=partial(Environment, [name]),
        fps=FPS,
        space=SPACE,
        max_steps=MAX_STEPS,
        observe=_whole_state,
        demonstrate=partial(_record_states, name),
        horizon=8,
    )


def pixels_task() -> Task:
    """Ten tasks for one policy, from a camera, the hand's position and opening, and an instruction."""
    return Task(
        name="metaworld-pixels",
        make=partial(Environment, list(INSTRUCTIONS)),
        fps=FPS,
        space=ActionSpace.named(SPACE.names),
        max_steps=MAX_STEPS,
        observe=_hand_and_instruction,
        cameras=lambda env: {"corner": env.picture()},
        demonstrate=_record_pictures,
    )
