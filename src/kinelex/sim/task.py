"""A task: a Gymnasium environment, and what its numbers mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kinelex.actions import ActionSpace
from kinelex.data import Dataset


def _as_state(observation: Any) -> Mapping[str, Any]:
    return observation if isinstance(observation, Mapping) else {"state": observation}


@dataclass(frozen=True, kw_only=True)
class Task:
    """An episode succeeds when `info` holds a true `is_success` or `success`. Its score is its highest reward."""

    name: str
    make: Callable[[], Any]
    """Builds the environment."""
    fps: float
    space: ActionSpace
    max_steps: int
    observe: Callable[[Any], Mapping[str, Any]] = _as_state
    """The environment's observation as a policy's: `state`, `images` and `prompt`."""
    cameras: Callable[[Any], Mapping[str, Any]] | None = None
    """Renders pictures by camera from the environment, for a policy that reads more than `observe` gives."""
    demonstrate: Callable[[], Dataset] | None = None
    adapt: Callable[[Dataset], Dataset] | None = None
    """Gives recorded demonstrations the observations that this task gives a policy."""
    inputs: str | None = None
    horizon: int | None = None
    execute_steps: int | None = None
    temperature: float | None = None
    """Defaults for training, the same for every head."""
