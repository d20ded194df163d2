"""One module a format. Each has `read(source: Source) -> Recording`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class Source(NamedTuple):
    """What the user pointed at."""

    root: Path
    files: Sequence[Path]
    split: str | None
    fetch: Callable[[Sequence[str]], Path] | None
    """For a remote dataset: downloads more of its files."""
