"""`train`: a recipe on demonstrations, with the rate, action space and defaults of a task if one is named."""

import copy
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from kinelex.base.errors import KinelexError, needs_extra
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.policy import Policy
from kinelex.sim.rollout import require_agreement
from kinelex.sim.task import Task
from kinelex.sim.tasks import find_task
from kinelex.tokenizers import Tokenizer
from kinelex.training.settings import DEFAULT_RECIPE, Settings


def train(
    data: Dataset | None,
    recipe: str = DEFAULT_RECIPE,
    *,
    out: PathLike | None = None,
    task: Task | str | None = None,
    show_progress: bool = False,
    **options: Any,
) -> Policy:
    """Train a policy, score it on held-out episodes (`policy.score`), and save it in `out`.

    `options` are the fields of `Settings`, such as `minutes` and `seed`. `tokenizer` may also be a `Tokenizer`.
    `data` may be `None` for a task that has demonstrations of its own.
    """
    if isinstance(tokenizer := options.get("tokenizer"), Tokenizer):
        with TemporaryDirectory() as folder:
            tokenizer.save(folder)
            options["tokenizer"] = folder
            return train(data, recipe, out=out, task=task, show_progress=show_progress, **options)
    settings = Settings(recipe=recipe, **options)
    with needs_extra("train"):
        from kinelex.training.build import is_chunked, is_fitted
        from kinelex.training.train import train_policies
    task = None if task is None else find_task(task)
    if task is not None and settings.init is None:
        names = ["inputs", "temperature"]
        if is_chunked(settings) and not settings.horizon and not is_fitted(settings.tokenizer):
            names += ["horizon", "execute_steps"]
        settings = replace(settings, **{name: getattr(task, name) for name in names if getattr(settings, name) is None})
    return train_policies(partial(for_task, data, task), settings, out, show_progress=show_progress)[0]


def for_task(data: Dataset | None, task: Task | None) -> Dataset:
    """`data` with the task's rate and declarations added to its own; without data, the task's demonstrations."""
    if data is None:
        if task is None or task.demonstrate is None:
            raise KinelexError(
                "No demonstrations were given. Name a dataset, or a task that has its own, such as obstacle."
            )
        with needs_extra("sim"):
            return task.demonstrate()
    if task is not None:
        require_agreement(data.space, data.fps or task.fps, task, data.name)
        with needs_extra("sim"):
            data = copy.copy(data) if task.adapt is None else task.adapt(data)
        data.fps = task.fps
        data.space = task.space.merged(data.space, f"The task {task.name}", data.name)
    return data
