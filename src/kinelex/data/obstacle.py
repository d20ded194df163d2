"""Generated demonstrations: reach a goal past an obstacle, on its left or on its right."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from kinelex.actions import ActionSpace, Dimension
from kinelex.base.arrays import Array
from kinelex.data.dataset import Dataset

RADIUS = 0.12
"""The obstacle is a disc on the y axis. A tool goes from x = -0.5 m to x = +0.5 m; left is +y."""
GOAL, GOAL_RADIUS = (0.5, 0.0), 0.08
SECONDS = 2.0
CLEARANCE, LANE = 0.3, 0.45
"""Demonstrations pass the obstacle's centre at about the first distance; passing beyond the second is a miss."""
PROMPTS = {"left": "Pass on the left.", "right": "Pass on the right.", "either": "Pass on either side."}
_ARM = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")


@dataclass(frozen=True)
class Obstacle:
    """The scene: one tool in a plane (2 dimensions), or two arms that carry one load (14). Actions are targets."""

    fps: float = 10
    two_arms: bool = False
    instructed: bool = False
    """The obstacle lies off centre, where only the camera shows it, and a prompt says which side to take."""

    @property
    def space(self) -> ActionSpace:
        if not self.two_arms:
            return ActionSpace([Dimension(name, "m", "absolute") for name in "xy"])
        return ActionSpace(
            [
                Dimension(f"{arm}_{name}", mode="absolute", gripper="binary", open=0, closed=1)
                if name == "gripper"
                else Dimension(f"{arm}_{name}", "m" if name in "xyz" else "rad", "absolute")
                for arm in ("left", "right")
                for name in _ARM
            ]
        )

    def path(self, rng: np.random.Generator, side: int, times: Array, offset: float = 0.0) -> Array:
        """One demonstration's positions (T, D) at `times`, in seconds: the same motion at any rate."""
        start, pace, wobble = rng.normal(0, 0.01, 2), rng.uniform(0.85, 0.95), rng.normal(0, 0.006, (3, 14))
        phase = np.clip(times / (pace * SECONDS), 0, 1)
        arc = np.sin(np.pi * phase)
        x = (start[0] - 0.5) * (1 - phase) + GOAL[0] * phase
        y = start[1] * (1 - phase) + (offset + side * CLEARANCE * rng.uniform(0.9, 1.1)) * np.sin(np.pi * phase) ** 2
        noise = np.sin(np.pi * phase[:, None] * [1, 2, 3]) @ wobble
        if not self.two_arms:
            return np.asarray(np.column_stack([x, y]) + noise[:, :2])
        yaw, holding = 0.5 * side * np.sin(2 * np.pi * phase) * arc, phase < 1
        arms = [
            [
                x - 0.05 * hand * np.sin(yaw),
                y + 0.05 * hand * np.cos(yaw),
                0.1 + 0.15 * arc,
                0.3 * hand * arc,
                0.4 * arc**2,
                yaw,
                holding,
            ]
            for hand in (1, -1)
        ]
        return np.asarray(np.column_stack(arms[0] + arms[1]) + noise * np.tile([1, 1, 1, 3, 3, 3, 0], 2))

    def draw_layout(self, rng: np.random.Generator) -> tuple[float, str]:
        """The obstacle's y, and the side that is asked for."""
        return (rng.uniform(-0.25, 0.25), list(PROMPTS)[rng.integers(3)]) if self.instructed else (0.0, "either")

    def tools(self, positions: Array) -> Array:
        """The (x, y) of each tool, (..., tools, 2), from positions (..., D)."""
        return positions[..., [[0, 1], [7, 8]] if self.two_arms else [[0, 1]]]

    def picture(self, position: Array, offset: float, size: int = 112) -> Array:
        """The scene from above, (size, size, 3) uint8."""
        y, x = np.ogrid[0.65 : -0.65 : size * 1j, -0.65 : 0.65 : size * 1j]
        image = np.full((size, size, 3), 245.0)
        discs = [((0, offset), RADIUS, (90, 90, 100)), (GOAL, GOAL_RADIUS, (80, 190, 110))]
        for centre, radius, colour in discs + [(tool, 0.04, (220, 60, 50)) for tool in self.tools(position)]:
            cover = ((radius - np.hypot(x - centre[0], y - centre[1])) * size / 1.3 + 0.5).clip(0, 1)[..., None]
            image += cover * (np.array(colour) - image)
        return image.astype(np.uint8)

    def demonstrations(self, episodes: int = 200, seed: int = 0) -> Dataset:
        """Where either side will do, they take turns. The state is the position before each action."""
        rng = np.random.default_rng(seed)
        times, turns = np.arange(round(SECONDS * self.fps) + 1) / self.fps, cycle([1, -1])
        offsets, asked = zip(*(self.draw_layout(rng) for _ in range(episodes)), strict=True)
        sides = [{"left": 1, "right": -1}.get(side) or next(turns) for side in asked]
        paths = np.stack([self.path(rng, side, times, offset) for side, offset in zip(sides, offsets, strict=True)])
        states, actions = (part.reshape(-1, paths.shape[2]) for part in (paths[:, :-1], paths[:, 1:]))
        length = len(times) - 1

        def camera(rows: Array) -> Iterator[Array]:
            return (self.picture(states[row], offsets[row // length]) for row in rows)

        return Dataset(
            actions,
            np.arange(1, episodes + 1) * length,
            self.fps,
            states,
            self.space,
            name="two-arm obstacle" if self.two_arms else "obstacle",
            state_names=self.space.names,
            tasks=[PROMPTS[side] for side in asked],
            cameras={"top": camera} if self.instructed else None,
        )
