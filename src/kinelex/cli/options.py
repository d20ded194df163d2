"""Options that several commands share."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from kinelex.base.errors import KinelexError, listing

if TYPE_CHECKING:
    from kinelex.actions import Statistics
    from kinelex.data import Dataset

Json = Annotated[bool, Parameter(help="Print the result as JSON.")]
Train = Annotated[bool | None, Parameter(negative="--no-train")]


@Parameter(name="*", group="Reading the data")
@dataclass(frozen=True, kw_only=True)
class Files:
    fps: float | None = None
    """The control rate in Hz, where the data does not store it."""
    space: Path | None = None
    """A CSV, JSON or TOML file that declares what the actions mean."""
    action: str | None = None
    """The action column; or several, with commas; or a pattern."""
    state: str | None = None
    """The same for the state."""
    episode_column: str | None = None
    """The column that numbers, flags or bounds the episodes; '' if none does."""
    split: str | None = None
    """The RLDS split or robomimic mask."""
    exclude: tuple[str, ...] = ()
    """Leave out files whose path matches this pattern. May be repeated."""
    encoding: str | None = None
    """That of text files, such as cp1252, where it is not Unicode."""
    swap_colours: bool = False
    """Swap red and blue, for pictures that come back with them the wrong way round."""


@Parameter(name="*", group="Reading the data")
@dataclass(frozen=True, kw_only=True)
class Reading(Files):
    episodes: str | None = None
    """Keep only these, by position: 0-9,12."""

    def words(self) -> list[str]:
        """These options as they are typed."""
        words = []
        for name, value in vars(self).items():
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [f"{flag}={each}" for each in (value if isinstance(value, tuple) else [value])]
        return words

    def source(self, path: str | None, task: str | None) -> list[str]:
        """The words that name this data and task again."""
        return [*([path] if path else []), *self.words(), *(["--task", task] if task else [])]

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"episodes": None if self.episodes is None else _ranges(self.episodes)}

    def load(self, path: str, *, whole: bool = False) -> Dataset:
        """Unless the `whole` is needed, a large dataset is streamed and sampled."""
        from kinelex.data.load import open_dataset

        stream = open_dataset(path, **self.arguments())
        return stream.load() if whole else stream.sample()

    def load_for(self, path: str | None, task: str | None, *, whole: bool) -> Dataset:
        """The data at `path`; without one, or given the task's name, the task's own demonstrations."""
        if path is not None and (path != task or Path(path).exists()):
            return self.load(path, whole=whole)
        from kinelex.sim.tasks import find_task
        from kinelex.workflows.train import for_task

        return for_task(None, None if task is None else find_task(task))


@Parameter(name="*", group="Precision, in robot units")
@dataclass(frozen=True, kw_only=True)
class Asked:
    tolerance: str | None = None
    """The largest error allowed: one number, or one a dimension with commas."""
    rmse: str | None = None
    """The RMS error allowed, instead."""

    def numbers(self) -> dict[str, Any]:
        try:
            return {
                name: [float(part) for part in text.split(",")] for name, text in vars(self).items() if text is not None
            }
        except ValueError as error:
            raise KinelexError(f"--tolerance and --rmse take numbers, such as 0.001 or 0.001,0.02: {error}.") from error


@Parameter(name="*", group="Statistics that you mean to reuse")
@dataclass(frozen=True, kw_only=True)
class Reused:
    stats: Path | None = None
    """An openpi, OpenVLA or LeRobot statistics file, to check against the data."""
    stats_key: str | None = None
    """Its entry, where it has several."""

    def load(self) -> Statistics | None:
        from kinelex.actions import load_statistics

        return None if self.stats is None else load_statistics(self.stats, self.stats_key)


def open_policy(name: str, *, keys: dict[str, str] | None = None, **options: Any) -> Any:
    """The policy at a ws:// address, or in a folder: Kinelex's own, an export, or a LeRobot checkpoint."""
    import kinelex
    from kinelex.runtime.lerobot import is_checkpoint, load_checkpoint

    remote = name.startswith(("ws://", "wss://"))
    if keys and not remote:
        raise KinelexError(f"--map renames keys for a server, but {name} is a folder. Leave it out.")
    if not remote and not is_checkpoint(Path(name)):
        return kinelex.load_policy(name, **options)
    if given := [option for option, value in options.items() if value is not None]:
        raise KinelexError(f"{name} is not a Kinelex policy's folder, so {listing(given)} cannot be set here.")
    if remote:
        return kinelex.RemotePolicy(name, api_key=os.environ.get("KINELEX_API_KEY"), keys=keys)
    return load_checkpoint(Path(name))


def renamings(pairs: tuple[str, ...]) -> dict[str, str]:
    """What `--map OLD=NEW` says."""
    if not all("=" in pair for pair in pairs):
        raise KinelexError(f"--map takes OLD_KEY=NEW_KEY, such as observation/state=state, not {list(pairs)}.")
    return dict(pair.split("=", 1) for pair in pairs)


def print_json(record: object) -> None:
    from kinelex.base.storage import to_json

    sys.stdout.buffer.write(to_json(record))


def _ranges(text: str) -> list[int]:
    spans = [re.fullmatch(r"\s*(\d{1,7})(?:-(\d{1,7}))?\s*", part) for part in text.split(",")]
    if not all(spans):
        raise KinelexError(f"--episodes takes positions and ranges, such as 0-9,12, not {text!r}.")
    return [i for span in spans if span for i in range(int(span[1]), int(span[2] or span[1]) + 1)]
