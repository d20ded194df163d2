"""The built-in tasks, and how to name your own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from kinelex.base.errors import KinelexError, lookup, needs_extra
from kinelex.data.obstacle import Obstacle
from kinelex.sim import aloha, metaworld, pusht
from kinelex.sim.task import Task

METAWORLD_TASKS = ("pick-place", "door-open", "peg-insert-side")


def obstacle(name: str, scene: Obstacle) -> Task:
    def make() -> Any:
        from kinelex.sim.obstacle import ObstacleEnv

        return ObstacleEnv(scene)

    task = Task(
        name=name,
        make=make,
        fps=scene.fps,
        space=scene.space,
        max_steps=round(4 * scene.fps),
        demonstrate=scene.demonstrations,
    )
    # The first chunk reaches the obstacle and runs whole, so the side must be chosen, not drifted into.
    return task if scene.instructed else replace(task, execute_steps=round(scene.fps))


TASKS: dict[str, Callable[[], Task]] = {
    "obstacle": partial(obstacle, "obstacle", Obstacle()),
    "obstacle-arms": partial(obstacle, "obstacle-arms", Obstacle(fps=50, two_arms=True)),
    "obstacle-vision": partial(obstacle, "obstacle-vision", Obstacle(fps=5, instructed=True)),
    "pusht": pusht.task,
    "pusht-pixels": pusht.pixels_task,
    "aloha-cube": partial(aloha.task, pixels=False),
    "aloha-cube-pixels": partial(aloha.task, pixels=True),
    "metaworld-pixels": metaworld.pixels_task,
    **{f"metaworld-{name}": partial(metaworld.task, name) for name in METAWORLD_TASKS},
}


def find_task(task: Task | str) -> Task:
    """A built-in task by name, or your own as "module:name", where `name` is a `Task`."""
    if isinstance(task, Task):
        return task
    if ":" not in task:
        with needs_extra("sim"):
            return lookup("task", task, TASKS)()
    module, _, name = task.partition(":")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise KinelexError(f"Cannot import the task {task!r} ({error}). Put its folder on PYTHONPATH.") from error
    if not isinstance(found, Task):
        raise KinelexError(f"{task!r} must be a kinelex.Task, not {type(found).__name__}.")
    return found
