"""One module a format. Each has `read(source: Source) -> Recording`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kinelex.data.hub import Repository


class Source(NamedTuple):
    """What the user pointed at."""

    root: Path
    files: Sequence[Path]
    split: str | None = None
    encoding: str | None = None
    repository: Repository | None = None
    """For a dataset on the Hub, whose videos are among `files` but are downloaded only when read."""
