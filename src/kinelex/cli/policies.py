"""The commands that train and run policies."""

import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from kinelex.base.errors import KinelexError, needs_extra
from kinelex.cli.options import Json, Reading, print_json
from kinelex.training.settings import Settings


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
    """Train a policy. Run it again to resume after a kill.

    Args:
        data: A file, a folder or a Hub name; or nothing, for a task with its own demonstrations.
        out: The folder for the policy and its TensorBoard logs.
        task: A task that supplies the rate, action space and inputs.
    """
    import kinelex
    from kinelex.report import tables
    from kinelex.report.terminal import say, show_table

    policy = kinelex.train(
        reading.load_for(data, task, whole=True), out=out, task=task, show_progress=True, **vars(settings)
    )
    if os.environ.get("RANK", "0") != "0":
        return
    run, p = policy.facts["training"], policy.pipeline
    if json:
        print_json({"folder": str(out), "training": run} | policy.metadata)
        return
    say(
        f"Saved {settings.recipe} in {out} after {run['steps']:,} steps in {run['seconds']:.0f} s; "
        f"loss {run['loss']:.4g}.",
        "bold",
    )
    reads = ["the state"] * bool(p.state_names) + p.cameras + ["a prompt"] * (p.prompts is not None)
    relative = sum(column is not None for column in p.anchors)
    say(f"It reads {', '.join(reads)}, predicts chunks of {p.horizon} at {p.fps:g} Hz and executes {p.execute_steps}.")
    say(
        f"{relative} of {len(p.space)} dimensions are learnt relative to the state: those declared absolute, "
        "with a state column."
    )
    show_table(tables.limits(p.space, p.guard.envelopes, p.fps))


def eval(
    policy: str,
    /,
    *,
    task: str,
    episodes: int = 100,
    seed: int = 0,
    against: str | None = None,
    video: Path | None = None,
    no_video: bool = False,
    delay: float | None = None,
    execute_steps: int | None = None,
    ensemble: float | None = None,
    sampling_steps: int | None = None,
    temperature: float | None = None,
    json: Json = False,
) -> None:
    """Score a policy in closed loop, with intervals and a video.

    Args:
        policy: A policy's or an export's folder, or a server's ws:// address.
        task: obstacle, obstacle-arms, obstacle-vision, pusht, metaworld-NAME, or your own as module:name.
        episodes: How many to run.
        seed: Picks the set of episodes.
        against: A second policy, to compare on the same episodes.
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
        if name.startswith(("ws://", "wss://")):
            return kinelex.RemotePolicy(name, api_key=os.environ.get("KINELEX_API_KEY"))
        return kinelex.load_policy(name, sampling_steps=sampling_steps, temperature=temperature)

    first, second = load(policy), None if against is None else load(against)
    folder = Path(policy) if os.access(policy, os.W_OK) else Path("out")
    video = None if no_video else video or folder / f"eval-{task.replace(':', '-')}.mp4"
    options: dict[str, Any] = {"simulated_delay": delay, "execute_steps": execute_steps, "ensemble": ensemble}
    options |= {"episodes": episodes, "seed": seed, "show_progress": True}
    result = kinelex.evaluate(first, task, video=video, **options)
    other = None if second is None else kinelex.evaluate(second, task, **options)
    difference = None if other is None else paired(result, other)
    if json:
        print_json(vars(result) | {"video": video and str(video), "against": other, "paired": difference})
    else:
        show_evaluation({policy: result} | ({f"{against} (against)": other} if other else {}), difference, video)


def profile(policy: Path, /, *, device: str | None = None, seconds: float = 2.0, json: Json = False) -> None:
    """Time a policy on this device, against its control rate.

    Args:
        policy: A policy's or an export's folder.
        device: cpu or cuda; by default a GPU where there is one.
        seconds: How long to measure.
    """
    import kinelex
    from kinelex.report.terminal import show_profile
    from kinelex.runtime.profile import profile

    (print_json if json else show_profile)(profile(kinelex.load_policy(policy, device=device), seconds))


def serve(
    policy: Path,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(env_var="KINELEX_API_KEY")] = None,
    map: tuple[str, ...] = (),
    max_connections: int = 128,
    limits: Path | None = None,
    device: str | None = None,
) -> None:
    """Serve a policy over openpi's websocket protocol.

    Args:
        policy: A policy's or an export's folder.
        host: Any address but loopback needs an API key.
        port: 0 picks a free one.
        api_key: The key that clients must send.
        map: Rename a client's key, as in observation/state=state or observation/image=images.top. May be repeated.
        max_connections: The most clients at once.
        limits: An action-space file, whose limits replace the demonstrated ones and tighten the declared ones.
        device: cpu or cuda; by default a GPU where there is one.
    """
    import kinelex

    with needs_extra("serve"):
        from kinelex.runtime.server import Server
    if not all("=" in pair for pair in map):
        raise KinelexError(f"--map takes CLIENT_KEY=POLICY_KEY, such as observation/state=state, not {list(map)}.")
    keys = dict(pair.split("=", 1) for pair in map)
    server = Server(
        kinelex.load_policy(policy, device=device, limits=limits),
        host=host,
        port=port,
        api_key=api_key,
        keys=keys,
        max_connections=max_connections,
    )
    server.run(lambda url: print(f"Serving on {url}", flush=True))


def export(policy: Path, /, *, out: Path, sampling_steps: int | None = None, temperature: float | None = None) -> None:
    """Export a small-backbone policy to ONNX, for a robot without PyTorch.

    Args:
        policy: The policy's folder.
        out: The folder for the export, which load_policy, eval, profile and serve all take.
        sampling_steps: Steps of a flow or diffusion head.
        temperature: Scales the sampling noise.
    """
    import kinelex
    from kinelex.report.terminal import say

    kinelex.export_policy(
        kinelex.load_policy(policy, device="cpu", sampling_steps=sampling_steps, temperature=temperature), out
    )
    say(f"Exported to {out}. It gives the policy's own actions from the same noise.")
