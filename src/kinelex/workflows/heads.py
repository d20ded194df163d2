"""`compare --train`: every head on the same budget, judged in closed loop or by a held-out proxy."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kinelex.analysis.scores import HeadResult, paired
from kinelex.base.errors import KinelexError, ObservationError, lookup, needs_extra
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.policy import Policy
from kinelex.runtime.offline import score_policy
from kinelex.runtime.profile import profile
from kinelex.sim.rollout import roll_out
from kinelex.sim.task import Task
from kinelex.workflows.train import train

PROXY_MOMENTS = 100


def head_names(heads: Sequence[str] | None) -> list[str]:
    """The recipes asked for; by default all without a pretrained model, registered ones included."""
    with needs_extra("train"):
        from kinelex.models.recipes import RECIPES
    for name in heads or ():
        lookup("recipe", name, RECIPES)
    return list(heads or (name for name, recipe in RECIPES.items() if recipe.reader is None))


def compare_heads(
    data: Dataset,
    names: Sequence[str],
    task: Task | None,
    *,
    horizon: int,
    minutes: float,
    episodes: int,
    out: PathLike | None,
    show: bool,
) -> tuple[list[HeadResult], dict[str, str]]:
    """The heads' results, best first; and the reasons of those that have none."""
    training, held = data.split() if task is None else (data, data)
    own_horizon = None if task is not None and horizon == (task.horizon or data.default_horizon()) else horizon
    inputs = None if task is not None or data.states is None else _without_cameras(training, held)
    results, refused = [], {}
    for name in names:
        try:
            folder = None if out is None else Path(out) / name
            policy = train(
                training,
                name,
                out=folder,
                task=task,
                minutes=minutes,
                horizon=own_horizon,
                inputs=inputs,
                hold_out=0,
                show_progress=show,
            )
            loop = None if task is None else roll_out(policy, task, episodes=episodes, show_progress=show)
            proxy = proxy_score(policy, held) if task is None else None
            facts, latency = policy.facts, profile(policy, 0.5).median_ms
            steps = 0 if facts.training is None else facts.training.steps
            results.append(
                HeadResult(name, facts.representation, steps, facts.sequential_steps, latency, loop, None, proxy)
            )
        except KinelexError as error:
            refused[f"The {name} head"] = str(error)
    if not results:
        raise KinelexError(f"No head could be trained. {next(iter(refused.values()))}")
    results.sort(
        key=lambda r: (
            (r.proxy_energy_score or 0,)
            if r.closed_loop is None
            else (-r.closed_loop.success_rate, -r.closed_loop.score, r.latency_ms)
        )
    )
    best = results[0].closed_loop
    return [
        results[0],
        *(replace(r, versus_best=paired(r.closed_loop, best) if r.closed_loop and best else None) for r in results[1:]),
    ], refused


def _without_cameras(training: Dataset, held: Dataset) -> str:
    """The inputs of a trial, since encoding every picture again for each head would outlast the training.

    The prompt is among them only if training has seen every held-out one.
    """
    known = set(training.distinct_tasks)
    return "state,prompt" if len(known) > 1 and set(held.distinct_tasks) <= known else "state"


def proxy_score(policy: Policy, held: Dataset) -> float:
    """The energy score of the policy's samples against held-out chunks, in half ranges.

    A head that gives no action for some moment has no score, and raises. What the guard refuses to read, it refuses
    for every head alike, and that moment is left out.
    """
    score = score_policy(policy, held, moments=PROXY_MOMENTS)
    if set(score.refusals) - {ObservationError.__name__}:
        raise KinelexError(f"It gave no action at some held-out moments. {score.first_refusal}")
    return score.energy_ratio * score.still_error
