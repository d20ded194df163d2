"""`compare`'s trial: small heads, each trained for the same time, and scored on the same held-out episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kinelex.analysis.representations import step_allowance
from kinelex.analysis.trial import Entrant, HeadResult
from kinelex.base.arrays import spread_indices
from kinelex.base.errors import KinelexError, ObservationError, lookup, needs_extra
from kinelex.base.progress import progress
from kinelex.data import Dataset
from kinelex.runtime.offline import score_policy
from kinelex.runtime.profile import profile
from kinelex.sim.rollout import roll_out
from kinelex.sim.task import Task
from kinelex.workflows.train import train

MINUTES = 0.2
CONTINUOUS = "regression", "l1", "flow-l1", "flow", "cascade"
WRITER = "tokens"
"""The recipe for a tokenizer without one of its own."""
MOST_FRAMES = 100_000
"""So brief a training would not reach more."""
LEAST_EPISODES = 25
MOMENTS = 10, 200
SCORED_STEPS = 4000
"""A head is scored at as many moments as take this many model steps, within those bounds."""


class Contender(NamedTuple):
    name: str
    recipe: str
    tokenizer: str | None = None
    """In place of the recipe's own."""


def contenders(heads: Sequence[str] | None, tokenizers: Sequence[str]) -> list[Contender]:
    """The recipes in `heads`. By default: the continuous ones, any registered, and a writer of each tokenizer."""
    with needs_extra("train"):
        from kinelex.models.recipes import RECIPES, registered_heads
    if heads:
        for name in heads:
            lookup("recipe", name, RECIPES)
        return [Contender(name, name) for name in dict.fromkeys(heads)]
    recipe_for = {recipe.tokenizer: name for name, recipe in RECIPES.items() if recipe.head == RECIPES[WRITER].head}

    def writer(tokenizer: str) -> Contender:
        if recipe := recipe_for.get(tokenizer):
            return Contender(recipe, recipe)
        return Contender(tokenizer, WRITER, tokenizer)

    return [*(Contender(name, name) for name in (*CONTINUOUS, *registered_heads())), *map(writer, tokenizers)]


@dataclass(frozen=True, kw_only=True)
class Trial:
    task: Task | None
    horizon: int
    minutes: float
    """For each head."""
    inputs: str | None
    episodes: int
    """In closed loop, with a task."""
    ms_per_token: float | None
    out: Path | None

    def run(self, data: Dataset, heads: Sequence[Contender], show: bool) -> tuple[list[Entrant], dict[str, str]]:
        """The heads' results, and the reasons of those that have none."""
        most = max(LEAST_EPISODES, int(MOST_FRAMES / data.episode_lengths.mean()))
        training, held = data.select(spread_indices(len(data.episode_ends), most).tolist()).split()
        entrants, refused = [], {}
        with progress("Trial", show) as report:
            for i, head in enumerate(heads):
                report(i / len(heads), f"{head.name}, head {i + 1} of {len(heads)}")
                try:
                    entrants.append(self._enter(head, training, held))
                except KinelexError as error:
                    refused[f"The {head.name} head"] = str(error)
        if len(refused) == len(heads) > 1 and len(set(refused.values())) == 1:
            refused = {"Every head": next(iter(refused.values()))}
        return entrants, refused

    def _enter(self, head: Contender, training: Dataset, held: Dataset) -> Entrant:
        task = self.task
        as_the_task_does = task is not None and self.horizon == (task.horizon or training.default_horizon())
        horizon = None if as_the_task_does else self.horizon
        options = {"recipe": head.recipe, "tokenizer": head.tokenizer, "horizon": horizon, "inputs": self.inputs}
        inputs = self.inputs
        if not inputs and task is None:
            inputs = _without_cameras(training, held)
        policy = train(
            training,
            head.recipe,
            tokenizer=head.tokenizer,
            out=None if self.out is None else self.out / head.name,
            task=task,
            minutes=self.minutes,
            horizon=horizon,
            inputs=inputs or None,
            hold_out=0,
        )
        facts = policy.facts
        score = score_policy(policy, held, moments=int(np.clip(SCORED_STEPS / facts.sequential_steps, *MOMENTS)))
        if set(score.refusals) - {ObservationError.__name__}:  # what the guard refuses, it refuses for every head
            raise KinelexError(f"It gave no action at some held-out moments. {score.first_refusal}")
        allowed = step_allowance(self.horizon, training.rate(), facts.sequential_steps)
        result = HeadResult(
            name=head.name,
            options=[f"--{name}={value}" for name, value in options.items() if value is not None],
            representation=facts.representation,
            training_steps=0 if facts.training is None else facts.training.steps,
            sequential_steps=facts.sequential_steps,
            latency_ms=profile(policy, 0.05, least_calls=1).median_ms,
            keeps_up=None if self.ms_per_token is None else self.ms_per_token <= allowed,
            energy_ratio=score.energy_ratio,
            energy_interval=score.energy_interval,
            error_ratio=score.error_ratio,
            error_interval=score.error_interval,
            closed_loop=None if task is None else roll_out(policy, task, episodes=self.episodes),
        )
        return Entrant(result, score.ratios)


def _without_cameras(training: Dataset, held: Dataset) -> str:
    """A camera's encoder would learn nothing in so short a time, so cameras are read only where there is no state.

    The prompt is read only if training has seen every held-out one.
    """
    known = set(training.distinct_tasks)
    base = "images" if training.states is None else "state"
    return f"{base},prompt" if len(known) > 1 and set(held.distinct_tasks) <= known else base
