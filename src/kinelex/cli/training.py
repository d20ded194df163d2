"""The commands that train policies and score them."""

from __future__ import annotations

import os
import shlex
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from kinelex.base.errors import KinelexError, listing
from kinelex.cli.options import Files, Json, Reading, open_policy, print_json, renamings
from kinelex.training.settings import Settings

if TYPE_CHECKING:
    from kinelex.data import Dataset
    from kinelex.policy import Policy


def train(
    data: str | None = None,
    /,
    *,
    out: Path,
    task: str | None = None,
    json: Json = False,
    settings: Annotated[Settings, Parameter(name="*", group="Training")] = Settings(),
    reading: Reading = Reading(),
) -> None:
    """Train a policy, and score it on held-out episodes. Run it again to resume after a kill.

    Args:
        data: A file, a folder or a Hub name; or nothing, for a task with its own demonstrations.
        out: The folder for the policy and its TensorBoard logs.
        task: A task that supplies the rate, action space and inputs.
    """
    import kinelex
    from kinelex.report.terminal import say

    dataset = reading.load_for(data, task, whole=True)
    policy = kinelex.train(dataset, out=out, task=task, show_progress=True, **vars(settings))
    if os.environ.get("RANK", "0") != "0":
        return
    if json:
        score = None if policy.score is None else policy.score.figures()
        print_json({"folder": str(out), "training": policy.facts.training, "score": score} | policy.metadata)
        return
    _show_policy(policy, out)
    say("\nNext:", "bold")
    for purpose, words in _next_commands(policy, str(out), data, task, reading, settings).items():
        say(f"  {shlex.join(['kinelex', *words])}  # {purpose}")


def _show_policy(policy: Policy, folder: object) -> None:
    """What training made: its inputs, its limits and its score."""
    from kinelex.report import tables
    from kinelex.report.terminal import say, show_score, show_table

    p, run = policy.pipeline, policy.facts.training
    effort = "" if run is None else f" after {run.steps:,} steps in {run.seconds:.0f} s; loss {run.loss:.4g}"
    say(f"Saved {policy.blueprint.recipe} in {folder}{effort}.", "bold")
    reads = ["the state"] if p.state_names else []
    reads += [f"{name} at {width} x {height}" for name, (height, width) in p.cameras.items()]
    if p.prompts is not None:
        reads.append("a prompt")
    if p.history.steps:
        reads.append(f"{p.history.steps * p.history.stride / p.fps:.2g} s of history")
    say(f"It reads {', '.join(reads)}, predicts chunks of {p.horizon} at {p.fps:g} Hz and executes {p.execute_steps}.")
    relative = [name for name, column in zip(p.space.names, p.anchors, strict=True) if column is not None]
    say(f"{len(relative)} of {len(p.space)} dimensions are learnt relative to the state: {listing(relative)}.")
    show_table(tables.limits(p.space, p.guard.envelopes, p.fps))
    if policy.score is None:
        say("\nIt has no score.", "bold")
    else:
        show_score(policy.score, by_dimension=False)


def _next_commands(
    policy: Policy, out: str, data: str | None, task: str | None, reading: Reading, settings: Settings
) -> dict[str, list[str]]:
    source = reading.source(data, task)
    commands = {}
    if task is not None:
        commands["run it in the simulator"] = ["eval", out, "--task", task]
    elif data is not None:
        commands["plot predicted against recorded motion"] = ["eval", out, "--data", *source]
    carried = [f"--{name}={value}" for name in ("ignore", "resample") if (value := getattr(settings, name))]
    longer = ["--init", out, "--minutes", "30", "--out", f"{out}-longer"]
    commands["train for longer"] = ["train", *source, *carried, *longer]
    if task is None:
        prompt = [] if policy.pipeline.prompts is None else ["--prompt", policy.facts.example_prompt or ""]
        cameras = ["--robot.cameras", _robot_cameras(policy)] if policy.pipeline.cameras else []
        commands["drive a LeRobot arm"] = ["run", out, "--robot", "TYPE", "--robot.port", "PORT", *cameras, *prompt]
    return commands


def _robot_cameras(policy: Policy) -> str:
    """LeRobot's description of the cameras as they were recorded. Only the user knows which device each is."""
    from kinelex.policy.keys import CAMERA_PREFIX

    cameras = {}
    for name, check in policy.pipeline.guard.cameras.items():
        height, width = check.shape
        mode = {"width": width, "height": height, "fps": round(policy.pipeline.fps)}
        cameras[name.removeprefix(CAMERA_PREFIX)] = {"type": "opencv", "index_or_path": "DEVICE", **mode}
    return dumps(cameras)


def eval(
    policy: str,
    /,
    *,
    data: str | None = None,
    task: str | None = None,
    episodes: str | None = None,
    seed: int = 0,
    against: str | None = None,
    out: Path | None = None,
    moments: int = 300,
    map: tuple[str, ...] = (),
    video: Path | None = None,
    no_video: bool = False,
    delay: float | None = None,
    execute_steps: int | None = None,
    ensemble: float | None = None,
    sampling_steps: int | None = None,
    temperature: float | None = None,
    json: Json = False,
    reading: Files = Files(),
) -> None:
    """Score a policy against recorded episodes, with a page; or in closed loop, with a video.

    Args:
        policy: The folder of a policy, an export or a LeRobot checkpoint; or a server's ws:// address.
        data: Demonstrations, of which those that the policy did not learn from are used.
        task: obstacle, obstacle-arms, obstacle-vision, pusht, pusht-pixels, aloha-cube, aloha-cube-pixels,
            metaworld-pixels, metaworld-NAME, or your own as module:name. With data, it gives them its observations.
        episodes: On a task, how many to run, by default 100. With data, which to read: 0-9,12.
        seed: Picks the episodes of a task, or the moments of the data.
        against: A second policy, to compare on the same episodes of a task.
        out: The folder for score.html and score.json; by default the policy's.
        moments: How many moments of the data to ask about.
        map: Rename a key for a server, as in state=observation/state. May be repeated.
        video: Where the first four episodes go; by default eval-TASK.mp4 in the policy's folder.
        no_video: Write none.
        delay: Run in real time on a simulated clock, with this many seconds of inference.
        execute_steps: Steps to run of each chunk.
        ensemble: Average overlapping chunks with this decay, such as 0.01.
        sampling_steps: Steps of a flow or diffusion head.
        temperature: Scales the sampling noise.
    """
    import kinelex
    from kinelex.analysis.scores import paired
    from kinelex.report.terminal import show_evaluation

    def load(name: str) -> Any:
        return open_policy(name, keys=renamings(map), sampling_steps=sampling_steps, temperature=temperature)

    folder = out or (Path(policy) if os.access(policy, os.W_OK) else Path("out"))
    options: dict[str, Any] = {"simulated_delay": delay, "execute_steps": execute_steps, "ensemble": ensemble}
    if data is not None:
        if any(value is not None for value in (against, video, *options.values())):
            raise KinelexError("--against, --video, --delay, --execute-steps and --ensemble need a task and no --data.")
        dataset = Reading(**vars(reading), episodes=episodes).load(data, whole=True)
        _score(load(policy), dataset, task, folder, json, moments=moments, seed=seed)
        return
    if task is None:
        raise KinelexError("Give --data DATA to score against recorded episodes, or --task NAME to run a simulator.")
    if not (episodes or "100").isdecimal():
        raise KinelexError(f"On a task, --episodes is how many to run, such as 100, not {episodes!r}.")
    first, second = load(policy), None if against is None else load(against)
    video = None if no_video else video or folder / f"eval-{task.replace(':', '-')}.mp4"
    options |= {"episodes": int(episodes or 100), "seed": seed, "show_progress": True}
    result = kinelex.evaluate(first, task, video=video, **options)
    other = None if second is None else kinelex.evaluate(second, task, **options)
    difference = None if other is None else paired(result, other)
    if json:
        print_json(vars(result) | {"video": video and str(video), "against": other, "paired": difference})
    else:
        show_evaluation({policy: result} | ({f"{against} (against)": other} if other else {}), difference, video)


def _score(policy: Any, data: Dataset, task: str | None, folder: Path, json: bool, **options: int) -> None:
    import kinelex
    from kinelex.report.page import write_score
    from kinelex.report.terminal import say, show_score
    from kinelex.sim.tasks import find_task
    from kinelex.workflows.train import for_task

    score = kinelex.evaluate(
        policy, for_task(data, None if task is None else find_task(task)), show_progress=True, **options
    )
    page = write_score(score, folder)
    if json:
        print_json(score.figures() | {"page": str(page)})
    else:
        show_score(score)
        say(str(page), label="Page: ")
