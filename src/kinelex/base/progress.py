"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Report = Callable[[float, str], None]
"""Takes the share that is done, 0 to 1, and a few words on the present step."""

LOG_SECONDS = 5


@contextmanager
def progress(title: str, show: bool = True) -> Iterator[Report]:
    """A bar on a terminal; elsewhere, a line now and then."""
    if show and sys.stderr.isatty():
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=1)
            yield lambda share, detail: bar.update(task, completed=share, description=f"{title}: {detail}")
        return
    last = -float("inf")

    def log(share: float, detail: str) -> None:
        nonlocal last
        if show and time.monotonic() - last > LOG_SECONDS:
            last = time.monotonic()
            print(f"{title}: {detail} ({share:.0%})", file=sys.stderr, flush=True)

    yield log
