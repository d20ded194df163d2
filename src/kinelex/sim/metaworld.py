"""Meta-World's tasks, with demonstrations recorded from its scripted experts."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace, Dimension
from kinelex.base.arrays import Array
from kinelex.data import Dataset
from kinelex.sim.task import Task

FPS, MAX_STEPS, DEMONSTRATIONS = 80, 500, 200
SPACE = ActionSpace(
    [
        *(Dimension(name, mode="delta", low=-1, high=1) for name in ("dx", "dy", "dz")),
        Dimension("gripper", mode="absolute", gripper="continuous", open=-1, closed=1, low=-1, high=1),
    ]
)


class _Environment:
    """Seeded at reset, with a new layout for each seed, and rewarded only for success."""

    def __init__(self, name: str) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

        self._env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{name}-v3-goal-observable"](seed=0)
        self._env._freeze_rand_vec, self._env.seeded_rand_vec = False, True

    def reset(self, *, seed: int) -> Any:
        self._env.seed(seed)
        return self._env.reset()

    def step(self, action: Array) -> Any:
        observation, _, ended, cut, info = self._env.step(action)
        return observation, info["success"], ended, cut, info

    def render(self) -> Array:
        """The hand, object and goal from above and from the side: drawn here, since MuJoCo needs a display."""
        state, picture = self._env._get_obs(), np.full((192, 384, 3), 245, np.uint8)
        for (x, y, z), colour in (state[-3:], (80, 190, 110)), (state[4:7], (220, 60, 50)), (state[:3], (40, 60, 120)):
            for column, row in (96 + 190 * x, 250 - 250 * y), (288 + 190 * x, 180 - 400 * z):
                picture[
                    max(int(row) - 3, 0) : max(int(row) + 4, 0), max(int(column) - 3, 0) : max(int(column) + 4, 0)
                ] = colour
        return picture

    def close(self) -> None:
        self._env.close()


def _state(observation: Array) -> Array:
    """The hand, gripper, first object's pose and goal. The rest repeats the last frame, or is empty."""
    return np.concatenate([observation[:11], observation[-3:]])


def _record(name: str) -> Dataset:
    """The expert's successes among its first tries, on seeds below those of any evaluation."""
    from metaworld.policies import ENV_POLICY_MAP

    env, expert, episodes = _Environment(name), ENV_POLICY_MAP[f"{name}-v3"](), []
    for seed in range(DEMONSTRATIONS):
        observation, rows = env.reset(seed=seed)[0], []
        for _ in range(MAX_STEPS):
            with warnings.catch_warnings(action="ignore"):  # it warns that its own actions will be clipped
                action = expert.get_action(observation.copy()).clip(-1, 1)
            rows.append(np.concatenate([action, _state(observation)]))
            observation, success, *_ = env.step(action)
            if success:
                episodes.append(rows)
                break
    table = np.concatenate(episodes)
    return Dataset(
        table[:, :4], np.cumsum([len(rows) for rows in episodes]), FPS, table[:, 4:], SPACE, name=f"metaworld-{name}"
    )


def task(name: str) -> Task:
    return Task(
        name=f"metaworld-{name}",
        make=partial(_Environment, name),
        fps=FPS,
        space=SPACE,
        max_steps=MAX_STEPS,
        observe=lambda observation: {"state": _state(observation)},
        demonstrate=partial(_record, name),
        horizon=8,
    )
