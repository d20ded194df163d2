"""The commands that time, run, serve and export policies."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from kinelex.base.errors import KinelexError, listing, needs_extra
from kinelex.cli.options import Json, open_policy, print_json, renamings


def run(
    policy: str,
    /,
    *options: Annotated[str, Parameter(allow_leading_hyphen=True)],
    robot: str,
    prompt: str | None = None,
    seconds: float | None = None,
    map: tuple[str, ...] = (),
    limits: Path | None = None,
) -> None:
    """Drive a LeRobot robot through the executor. Any error or Ctrl-C stops it.

    Args:
        policy: A policy's or an export's folder, or a Kinelex server's ws:// address.
        robot: LeRobot's name for it, such as so101_follower.
        prompt: The instruction, for a policy that reads one.
        seconds: How long to run; by default until Ctrl-C.
        map: The policy's name for a joint or camera of the robot, as in front=observation.images.top. May be repeated.
        limits: An action-space file, whose limits replace the demonstrated ones and tighten the declared ones.
        options: LeRobot's own, such as --robot.port /dev/ttyACM0 and --robot.cameras.
    """
    from kinelex.report.terminal import say
    from kinelex.runtime.lerobot import open_robot
    from kinelex.runtime.robot import run_robot

    if unknown := [word for word in options if word.startswith("--") and not word.startswith("--robot.")]:
        raise KinelexError(f"Unknown option {listing(unknown)}. The robot's own begin with --robot.")
    loaded = open_policy(policy, limits=limits)
    arm = open_robot(robot, [word.replace("--robot.", "--", 1) for word in options])
    say(f"Running {policy} on {robot}. Ctrl-C stops it, but is no emergency stop.", "bold")
    counts = run_robot(loaded, arm, seconds=seconds, prompt=prompt, names=renamings(map))
    say(
        f"Stopped after {counts.ticks:,} ticks and {counts.chunks:,} chunks. Position limits changed "
        f"{counts.position_limited:,} commands and speed limits {counts.speed_limited:,}; {counts.stalls} stalls."
    )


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
    server = Server(
        kinelex.load_policy(policy, device=device, limits=limits),
        host=host,
        port=port,
        api_key=api_key,
        keys=renamings(map),
        max_connections=max_connections,
    )
    server.run(lambda url: print(f"Serving on {url}", flush=True))


def export(policy: Path, /, *, out: Path, sampling_steps: int | None = None, temperature: float | None = None) -> None:
    """Export a policy without a language model to ONNX, for a robot without PyTorch.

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
