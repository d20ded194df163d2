"""Drive a task with a policy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.analysis.scores import Episode, Evaluation
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, OutputError, Refusal, needs_extra, require_count, same_rate
from kinelex.base.files import writing
from kinelex.base.progress import progress
from kinelex.base.storage import PathLike
from kinelex.runtime.executor import ChunkPolicy, Executor
from kinelex.sim.task import Task
from kinelex.sim.tasks import find_task

FIRST_SEED, SEEDS_APART = 100_000, 1_000_000
FILMED_EPISODES = 4


class _Rendered(Mapping[str, Any]):
    """Pictures by camera, rendered only if they are read: a policy looks once a chunk."""

    def __init__(self, render: Callable[[], Mapping[str, Any]]) -> None:
        self._render = render

    @cached_property
    def _pictures(self) -> Mapping[str, Any]:
        return self._render()

    def __getitem__(self, camera: str) -> Any:
        return self._pictures[camera]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pictures)

    def __len__(self) -> int:
        return len(self._pictures)


def roll_out(
    policy: ChunkPolicy,
    task: Task | str,
    *,
    episodes: int = 100,
    seed: int = 0,
    video: PathLike | None = None,
    show_progress: bool = False,
    **execution: Any,
) -> Evaluation:
    """Closed-loop results. Each episode's seed fixes its start and the policy's noise, whatever else is run.

    `video` gets the first four episodes. `execution` holds options of `Executor`, such as `simulated_delay`.
    An episode in which the policy refuses to act fails. Any other error, such as a lost server, is raised.
    """
    task, metadata = find_task(task), getattr(policy, "metadata", {})
    first = FIRST_SEED + SEEDS_APART * require_count(seed, "seed", 0, 4000)
    require_count(episodes, "episodes", most=SEEDS_APART)
    own: dict[str, Any] = {} if "action_space" in metadata else {"space": task.space, "fps": task.fps}
    own["clock"] = None  # the simulator waits for each step
    executor = Executor(policy, **own | execution)
    require_agreement(executor.space or task.space, executor.fps or task.fps, task, "The policy")
    with needs_extra("sim"):
        env = task.make()

    def observe(observation: Any) -> Mapping[str, Any]:
        if task.cameras is None or not metadata.get("cameras", task.inputs != "state"):
            return task.observe(observation)
        return {**task.observe(observation), "images": _Rendered(partial(task.cameras, env))}

    results, errors, jump = [], list[str](), 0.0
    with (
        closing(env),
        _film(video, task.fps) as record,
        progress(f"Evaluating on {task.name}", show_progress) as report,
    ):
        with suppress(OutputError):  # an observation that does not fit is an error, not a lost episode
            executor.step(observe(env.reset(seed=first)[0]))
        for i in range(episodes):
            report(i / episodes, f"episode {i + 1} of {episodes}")
            results.append(
                _episode(env, task, observe, executor, first + i, record if i < FILMED_EPISODES else None, errors)
            )
            jump = max(jump, executor.counts.largest_jump)
    return Evaluation.of(task.name, results, errors, jump)


def require_agreement(space: ActionSpace, fps: float, task: Task, what: str) -> None:
    """Refuse actions whose dimensions, rate or declared meaning are not the task's."""
    space.require_like(task.space, what, f"the task {task.name}")
    if not same_rate(fps, task.fps):
        raise KinelexError(
            f"{what} runs at {fps:g} Hz, but the task {task.name} at {task.fps:g} Hz. Resample the data to that rate."
        )


def _episode(
    env: Any,
    task: Task,
    observe: Callable[[Any], Mapping[str, Any]],
    executor: Executor,
    seed: int,
    record: Callable[[Array], None] | None,
    errors: list[str],
) -> Episode:
    observation, best = env.reset(seed=seed)[0], -np.inf
    info: Mapping[str, Any] = {}
    executor.reset(seed)
    for step in range(task.max_steps):
        try:
            action = executor.step(observe(observation))
        except Refusal as error:
            errors.append(str(error))
            return Episode(seed, False, float(best) if step else 0.0, step, "error")
        observation, reward, ended, cut, info = env.step(action)
        best, success = max(best, reward), bool(info.get("is_success", info.get("success")))
        if record is not None and (picture := env.render()) is not None:
            record(picture)
        if success or ended or cut:
            break
    return Episode(seed, success, float(best), step + 1, info.get("outcome"))


@contextmanager
def _film(path: PathLike | None, fps: float) -> Iterator[Callable[[Array], None] | None]:
    if path is None:
        yield None
        return
    import av

    with writing(Path(path)) as draft, av.open(draft, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1000))
        codec = stream.codec_context

        def record(picture: Array) -> None:
            if not codec.is_open:
                codec.height, codec.width = (side // 2 * 2 for side in picture.shape[:2])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")))

        yield record
        if not codec.is_open:
            raise KinelexError(
                "The environment rendered nothing. Make it with render_mode='rgb_array', or ask for no video."
            )
        container.mux(stream.encode())
