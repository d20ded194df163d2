"""The obstacle task as a Gymnasium environment. Tools move straight to each target, and must not touch the disc."""

from typing import Any

import gymnasium
import numpy as np

from kinelex.base.arrays import Array
from kinelex.data.obstacle import GOAL, GOAL_RADIUS, LANE, PROMPTS, RADIUS, Obstacle

MAX_SPEED = 2.0
"""In metres or radians a second."""


class ObstacleEnv(gymnasium.Env[dict[str, Any], Array]):
    """`info["outcome"]` says how an episode went: the side that it passed, or "collided"; and what was asked."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, scene: Obstacle) -> None:
        self.passed: str | None = None
        self.scene, dims = scene, len(scene.space)
        self.action_space = gymnasium.spaces.Box(-2.0, 2.0, (dims,), np.float64)
        self._reach = np.array([1.0 if d.gripper else MAX_SPEED / scene.fps for d in scene.space.dimensions])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.offset, self.asked = self.scene.draw_layout(self.np_random)
        self.position, self.passed = self.scene.path(self.np_random, 1, np.zeros(1))[0], None
        return self._observe(), {}

    def step(self, action: Array) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        before = self.scene.tools(self.position) - (0, self.offset)
        self.position = self.position + (action - self.position).clip(-self._reach, self._reach)
        tools = self.scene.tools(self.position)
        move = tools - (0, self.offset) - before
        nearest = before + move * (-(before * move).sum(1) / ((move**2).sum(1) + 1e-18)).clip(0, 1)[:, None]
        collided = np.linalg.norm(nearest, axis=1).min() < RADIUS
        (x, y), (dx, dy) = before.mean(0), move.mean(0)
        if x < 0 <= x + dx:
            beside = y - dy * x / dx
            self.passed = "wide" if abs(beside) > LANE else "left" if beside > 0 else "right"
        arrived = not collided and np.linalg.norm(tools.mean(0) - GOAL) < GOAL_RADIUS
        success = bool(arrived and self.passed in (("left", "right") if self.asked == "either" else (self.asked,)))
        outcome = "collided" if collided else self.passed or "stalled"
        info = {"is_success": success, "outcome": f"{self.asked}: {outcome}" if self.scene.instructed else outcome}
        return self._observe(), float(success), bool(collided or arrived), False, info

    def render(self) -> Any:
        return self.scene.picture(self.position, self.offset, 256)

    def _observe(self) -> dict[str, Any]:
        observation: dict[str, Any] = {"state": self.position.copy(), "prompt": PROMPTS[self.asked]}
        return (
            observation | {"images": {"top": self.scene.picture(self.position, self.offset)}}
            if self.scene.instructed
            else observation
        )
