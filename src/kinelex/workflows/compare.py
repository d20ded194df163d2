"""`compare`: what each way of representing actions costs on one dataset."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from kinelex.actions import Normalizer, Statistics, Unwrap
from kinelex.analysis import representations
from kinelex.analysis.ambiguity import measure_ambiguity
from kinelex.analysis.comparison import Comparison, Staircase
from kinelex.analysis.guess import assumed_space
from kinelex.analysis.health import inspect
from kinelex.analysis.recommendation import recommend, revise
from kinelex.analysis.representations import Representation, Yardstick
from kinelex.analysis.tradeoffs import Tradeoffs
from kinelex.base.errors import KinelexError, lookup, require_positive
from kinelex.base.progress import progress
from kinelex.base.storage import PathLike
from kinelex.data import Dataset
from kinelex.sim.task import Task
from kinelex.sim.tasks import find_task
from kinelex.tokenizers import TOKENIZERS, Tokenizer, fit_tokenizer
from kinelex.tokenizers.base import thread_count
from kinelex.tokenizers.precision import Precision
from kinelex.workflows.heads import compare_heads, head_names
from kinelex.workflows.train import for_task

FIT_VALUES = 6_000_000
TEST_VALUES = 2_500_000


def compare(
    data: Dataset,
    *,
    horizon: int | None = None,
    tokenizers: Sequence[str] | None = None,
    tolerance: ArrayLike | None = None,
    rmse: ArrayLike | None = None,
    max_tokens: int | None = None,
    statistics: Statistics | None = None,
    task: Task | str | None = None,
    train: bool = False,
    heads: Sequence[str] | None = None,
    minutes: float = 1.0,
    episodes: int = 100,
    out: PathLike | None = None,
    show_progress: bool = False,
) -> Comparison:
    """Fit on four fifths of the episodes, and measure precision, length and ambiguity on the rest.

    Args:
        horizon: Steps in a chunk; one second by default.
        tokenizers: The names to compare; all registered ones by default.
        tolerance, rmse: A precision in robot units to fit every tokenizer to, in place of its default settings.
        max_tokens: A budget; the share of chunks that overflow it is reported.
        statistics: Statistics that you mean to reuse, to be checked against the data.
        task: Supplies the rate, action space and horizon, and judges trained heads in closed loop.
        train: Also train `heads` (by default all on the small backbone) for `minutes` each, and keep them below
            `out`. With a task each runs for `episodes`; without one it gets a held-out proxy score.
    """
    if task is not None:
        task = find_task(task)
        data, horizon = for_task(data, task), task.horizon if horizon is None else horizon
    recipes = head_names(heads) if train else []
    require_positive(minutes, "minutes")
    result = _measure(data, horizon, tokenizers, tolerance, rmse, max_tokens, statistics, show_progress)
    if not recipes:
        return result
    trained, refused = compare_heads(
        data, recipes, task, horizon=result.horizon, minutes=minutes, episodes=episodes, out=out, show=show_progress
    )
    return replace(
        result, heads=trained, refused=result.refused | refused, recommendation=revise(result.recommendation, trained)
    )


def _measure(
    data: Dataset,
    horizon: int | None,
    tokenizers: Sequence[str] | None,
    tolerance: ArrayLike | None,
    rmse: ArrayLike | None,
    max_tokens: int | None,
    statistics: Statistics | None,
    show_progress: bool,
) -> Comparison:
    fps, names = data.rate(), list(TOKENIZERS if tokenizers is None else dict.fromkeys(tokenizers))
    horizon = data.default_horizon() if horizon is None else horizon
    for name in names:
        lookup("tokenizer", name, TOKENIZERS)
    data.chunks(horizon)
    Precision.parse(tolerance, rmse, data.space, data.actions)
    inspection = inspect(data, horizon=horizon, statistics=statistics)
    usable = data.episode_lengths >= horizon
    train, held = (data if usable.all() else data.select(np.flatnonzero(usable))).split()
    size = horizon * len(data.space)
    normalizer = Normalizer.fit(Unwrap.fit(data.space, train.actions).each(train.actions))
    scale = np.where(inspection.statistics.constant, np.inf, normalizer.scale)
    train_chunks, test_chunks = train.chunks(horizon), held.chunks(horizon)
    fit_chunks = train_chunks.sample(FIT_VALUES // size + 50)
    stick = Yardstick(np.asarray(test_chunks.sample(TEST_VALUES // size + 50)), data.space, scale, fps)

    def row(name: str) -> tuple[Tokenizer, Representation]:
        tokenizer = fit_tokenizer(name, fit_chunks, normalize=normalizer, tolerance=tolerance, rmse=rmse)
        return tokenizer, representations.measure(name, tokenizer, stick, max_tokens or np.inf)

    assumed = assumed_space(data.space, inspection.guesses)
    jobs: dict[Any, Callable[[], Any]] = {name: partial(row, name) for name in reversed(names)}
    jobs[measure_ambiguity] = partial(measure_ambiguity, data, horizon, scale)
    jobs |= dict(enumerate(Tradeoffs(train, held, horizon, normalizer, stick, assumed).jobs(names)))
    done, refused = _run(jobs, show_progress)
    fitted = {name: done[name] for name in names if name in done}
    rows = [*(row for _, row in fitted.values()), representations.continuous(stick)]
    baseline, ambiguity = representations.baseline(stick), done[measure_ambiguity]
    return Comparison(
        dataset=inspection.dataset,
        recommendation=recommend(rows, baseline, ambiguity, horizon, fps),
        findings=inspection.findings,
        dimensions=inspection.dimensions,
        guesses=inspection.guesses,
        horizon=horizon,
        method=(
            f"Fitted on {len(fit_chunks):,} of the {len(train_chunks):,} chunks in "
            f"{len(train.episode_ends)} episodes, and "
            f"measured on {len(stick.chunks):,} of the {len(test_chunks):,} in {len(held.episode_ends)} held-out "
            "episodes. "
            "The curves use smaller samples."
        ),
        baseline=baseline,
        representations=rows,
        refused={name: refused[name] for name in names if name in refused},
        tradeoffs=[done[key] for key in jobs if isinstance(key, int) and key in done],
        ambiguity=ambiguity,
        heads=[],
        staircase=Staircase.of(stick, {name: tokenizer for name, (tokenizer, _) in fitted.items()}),
    )


def _run(jobs: dict[Any, Callable[[], Any]], show: bool) -> tuple[dict[Any, Any], dict[Any, str]]:
    """Each job's result, or its reason for refusing."""
    done, refused = {}, {}
    with (
        progress("Comparing", show) as report,
        threadpool_limits(1),
        ThreadPoolExecutor(min(thread_count(), 3)) as pool,
    ):
        futures = {pool.submit(job): key for key, job in jobs.items()}
        try:
            for count, future in enumerate(as_completed(futures), 1):
                report(count / len(jobs), f"{count} of {len(jobs)} measurements")
                try:
                    done[futures[future]] = future.result()
                except KinelexError as error:
                    if futures[future] is measure_ambiguity:
                        raise
                    refused[futures[future]] = str(error)
        finally:
            pool.shutdown(cancel_futures=True)
    return done, refused
