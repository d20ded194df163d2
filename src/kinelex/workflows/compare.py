"""`compare`: what each way of representing actions costs on one dataset."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from kinelex.actions import Normalizer, Statistics, Unwrap
from kinelex.analysis import representations
from kinelex.analysis.ambiguity import Ambiguity, measure_ambiguity
from kinelex.analysis.comparison import Comparison, Staircase
from kinelex.analysis.guess import assumed_space
from kinelex.analysis.health import Inspection, inspect
from kinelex.analysis.recommendation import recommend
from kinelex.analysis.representations import Representation, Yardstick
from kinelex.analysis.tradeoffs import Point, Tradeoffs
from kinelex.analysis.trial import judge
from kinelex.base.errors import KinelexError, lookup, require_positive
from kinelex.base.progress import progress
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.sim.task import Task
from kinelex.sim.tasks import find_task
from kinelex.tokenizers import TOKENIZERS, Tokenizer, fit_tokenizer
from kinelex.tokenizers.base import thread_count
from kinelex.tokenizers.precision import Precision
from kinelex.workflows.train import for_task
from kinelex.workflows.trial import MINUTES, Trial, contenders

FIT_VALUES = 6_000_000
TEST_VALUES = 2_500_000
MOST_THREADS = 3


def compare(
    data: Dataset,
    *,
    horizon: int | None = None,
    tokenizers: Sequence[str] | None = None,
    tolerance: ArrayLike | None = None,
    rmse: ArrayLike | None = None,
    max_tokens: int | None = None,
    ms_per_token: float | None = None,
    statistics: Statistics | None = None,
    task: Task | str | None = None,
    train: bool | None = None,
    heads: Sequence[str] | None = None,
    minutes: float = MINUTES,
    inputs: str | None = None,
    episodes: int = 100,
    out: PathLike | None = None,
    source: Sequence[str] = ("DATA",),
    show_progress: bool = False,
) -> Comparison:
    """Fit and train on four fifths of the episodes, and measure on the rest.

    Args:
        horizon: Steps in a chunk; one second by default.
        tokenizers: The names to compare; all registered ones by default.
        tolerance, rmse: A precision in robot units to fit every tokenizer to, in place of its default settings.
        max_tokens: A budget; the share of chunks that overflow it is reported.
        ms_per_token: What a step of your model takes. Whatever would then fall behind the control rate is ruled out.
        statistics: Statistics that you mean to reuse, to be checked against the data.
        task: Supplies the rate, action space and horizon, and runs each head in closed loop for `episodes`.
        train: Run the trial that picks a head; by default, if the `train` extra is installed.
        heads: The recipes to train, for `minutes` each. They are kept below `out`.
        inputs: What the heads read, as in `train`; by default the state and the prompt.
        source: The words that name the data, for the advised command.
    """
    if task is not None:
        task = find_task(task)
        data = for_task(data, task)
        horizon = task.horizon if horizon is None else horizon
    horizon = data.default_horizon() if horizon is None else horizon
    names = list(TOKENIZERS if tokenizers is None else dict.fromkeys(tokenizers))
    for name in names:
        lookup("tokenizer", name, TOKENIZERS)
    require_positive(minutes, "minutes")
    if ms_per_token is not None:
        require_positive(ms_per_token, "ms_per_token")
    if train is None:
        train = bool(heads) or all(map(find_spec, ["torch", "accelerate"]))
    if train:
        contenders(heads, names)  # refuses an unknown recipe before any work
    data.chunks(horizon)
    Precision.parse(tolerance, rmse, data.space, data.actions)

    inspection = inspect(data, horizon=horizon, statistics=statistics)
    found = _measure(data, inspection, horizon, _Asked(names, tolerance, rmse, max_tokens), show_progress)
    rows = found.representations
    if ms_per_token is not None:
        rows = [replace(row, keeps_up=ms_per_token <= row.ms_per_step) for row in rows]
    ruling, refused = None, found.refused
    if train:
        trial = Trial(
            task=task,
            horizon=horizon,
            minutes=minutes,
            inputs=inputs,
            episodes=episodes,
            ms_per_token=ms_per_token,
            out=None if out is None else Path(out),
        )
        entrants, failures = trial.run(data, contenders(heads, found.staircase.drawn), show_progress)
        ruling = judge(entrants, found.ambiguity) if entrants else None
        refused = refused | failures
    baseline = representations.baseline(found.stick)
    return Comparison(
        dataset=inspection.dataset,
        recommendation=recommend(
            ruling, rows, baseline, found.ambiguity, horizon=horizon, fps=data.rate(), source=source, tried=train
        ),
        findings=inspection.findings,
        dimensions=inspection.dimensions,
        guesses=inspection.guesses,
        horizon=horizon,
        method=found.method,
        baseline=baseline,
        representations=rows,
        refused=refused,
        tradeoffs=found.tradeoffs,
        ambiguity=found.ambiguity,
        staircase=found.staircase,
        heads=[] if ruling is None else ruling.heads,
        ranked_by=None if ruling is None else ruling.ranked_by,
    )


class _Asked(NamedTuple):
    tokenizers: list[str]
    tolerance: ArrayLike | None
    rmse: ArrayLike | None
    max_tokens: int | None


@dataclass(frozen=True)
class _Found:
    """What needs no training."""

    stick: Yardstick
    representations: list[Representation]
    refused: dict[str, str]
    tradeoffs: list[Point]
    ambiguity: Ambiguity
    staircase: Staircase
    method: str


def _measure(data: Dataset, inspection: Inspection, horizon: int, asked: _Asked, show: bool) -> _Found:
    train, held = data.select(np.flatnonzero(data.episode_lengths >= horizon).tolist()).split()
    size = horizon * len(data.space)
    normalizer = Normalizer.fit(Unwrap.fit(data.space, train.actions).each(train.actions))
    scale = np.where(inspection.statistics.constant, np.inf, normalizer.scale)
    train_chunks, test_chunks = train.chunks(horizon), held.chunks(horizon)
    fit_chunks = train_chunks.sample(FIT_VALUES // size + 50)
    stick = Yardstick(np.asarray(test_chunks.sample(TEST_VALUES // size + 50)), data.space, scale, data.rate())
    assumed = assumed_space(data.space, inspection.guesses)
    studies = Tradeoffs(train, held, horizon, normalizer, stick, assumed).jobs(asked.tokenizers)

    def row(name: str) -> tuple[Tokenizer, Representation]:
        tokenizer = fit_tokenizer(name, fit_chunks, normalize=normalizer, tolerance=asked.tolerance, rmse=asked.rmse)
        return tokenizer, representations.measure(name, tokenizer, stick, asked.max_tokens or np.inf)

    with threadpool_limits(1), ThreadPoolExecutor(min(thread_count(), MOST_THREADS)) as pool:
        try:
            rows = {name: pool.submit(row, name) for name in reversed(asked.tokenizers)}  # the slowest first
            ambiguity = pool.submit(measure_ambiguity, data, horizon, scale, assumed)
            points = [pool.submit(study) for study in studies]
            _wait_for([*rows.values(), ambiguity, *points], show)
        finally:
            pool.shutdown(cancel_futures=True)
    refused = {name: reason for name in asked.tokenizers if (reason := _refusal(rows[name]))}
    fitted = {name: rows[name].result() for name in asked.tokenizers if name not in refused}
    return _Found(
        stick=stick,
        representations=[*(row for _, row in fitted.values()), representations.continuous(stick)],
        refused=refused,
        tradeoffs=[point.result() for point in points if not _refusal(point)],
        ambiguity=ambiguity.result(),
        staircase=Staircase.of(stick, {name: tokenizer for name, (tokenizer, _) in fitted.items()}),
        method=(
            f"Fitted on {len(fit_chunks):,} of the {len(train_chunks):,} chunks in {len(train.episode_ends)} episodes, "
            f"and measured on {len(stick.chunks):,} of the {len(test_chunks):,} in {len(held.episode_ends)} held-out "
            "episodes. The curves use smaller samples."
        ),
    )


def _wait_for(jobs: Sequence[Future[Any]], show: bool) -> None:
    with progress("Comparing", show) as report:
        for count, _ in enumerate(as_completed(jobs), 1):
            report(count / len(jobs), f"{count} of {len(jobs)} measurements")


def _refusal(job: Future[Any]) -> str | None:
    """Why a finished job has no result. Any other error is raised when its result is read."""
    error = job.exception()
    return str(error) if isinstance(error, KinelexError) else None
