"""LeRobot's robots and checkpoints by name. LeRobot is imported only here, and only when one is asked for."""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from kinelex.base.errors import KinelexError, lookup
from kinelex.runtime.executor import ChunkPolicy
from kinelex.runtime.robot import Robot


@contextmanager
def _needs_lerobot() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise KinelexError(
            f"This needs the package {error.name!r}. With Python 3.12 or 3.13, run pip install ./plugins/lerobot "
            "in the Kinelex checkout, which also installs LeRobot."
        ) from error


def open_robot(kind: str, options: Sequence[str]) -> Robot:
    """A robot that is not yet connected. `options` are its configuration, as in `--port=/dev/ttyACM0`."""
    with _needs_lerobot():
        import draccus
        from lerobot import cameras, robots
        from lerobot.utils.import_utils import register_third_party_plugins
    for package in cameras, robots:  # each kind registers itself when it is imported
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            with suppress(ImportError):
                import_module(module.name)
    register_third_party_plugins()
    config_class = lookup("robot", kind, robots.RobotConfig.get_known_choices())
    try:
        config = draccus.parse(config_class, args=list(options))
        robot: Robot = robots.make_robot_from_config(config)
    except (draccus.utils.DraccusException, ValueError) as error:
        raise KinelexError(f"LeRobot cannot make the robot {kind!r}: {error} Check the --robot.* options.") from error
    return robot


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` holds a LeRobot policy that is not also a Kinelex one."""
    return (folder / "config.json").is_file() and not (folder / "policy.safetensors").exists()


def load_checkpoint(folder: Path) -> ChunkPolicy:
    with _needs_lerobot():
        from lerobot_policy_kinelex.checkpoint import LeRobotCheckpoint
    checkpoint: ChunkPolicy = LeRobotCheckpoint(folder)
    return checkpoint
