"""`evaluate`: in closed loop on a task, or against recorded episodes."""

from typing import Any, overload

from kinelex.analysis.prediction import Score
from kinelex.analysis.scores import Evaluation
from kinelex.data import Dataset
from kinelex.runtime.executor import ChunkPolicy
from kinelex.runtime.offline import score_policy
from kinelex.sim.rollout import roll_out
from kinelex.sim.task import Task


@overload
def evaluate(policy: ChunkPolicy, task: Dataset, **options: Any) -> Score: ...
@overload
def evaluate(policy: ChunkPolicy, task: Task | str, **options: Any) -> Evaluation: ...
def evaluate(policy: ChunkPolicy, task: Dataset | Task | str, **options: Any) -> Score | Evaluation:
    """Score anything with `infer`.

    Given a `Dataset`, it compares the policy's chunks with the episodes that it did not learn from, and returns a
    `Score`: `energy_ratio` and `error_ratio` are 1 for holding still and 0 at best. Options: `moments`, `seed`.

    Given a `Task` or its name, it runs the simulator, and returns an `Evaluation` with `success_rate` and `score`.
    Options: `episodes`, `seed`, `video`, and those of `Executor`, such as `simulated_delay`.
    """
    return score_policy(policy, task, **options) if isinstance(task, Dataset) else roll_out(policy, task, **options)
