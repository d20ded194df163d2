"""Writing files so that nothing is lost: whole or not at all, one writer at a time, and with the old result kept."""

import errno
import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from kinelex.base.errors import KinelexError, warn

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reporting_failed_writes(target: object) -> Iterator[None]:
    """Report what the operating system raises as one error that names `target`."""
    try:
        yield
    except OSError as error:
        remedy = "Free some space, or use another disk" if error.errno in _OUT_OF_SPACE else "Choose a writable folder"
        raise KinelexError(
            f"Cannot write {target} ({error.strerror or error}). {remedy}. What was saved before is untouched."
        ) from error


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Be the only writer of `path`. The operating system frees the lock of a process that is killed."""
    from filelock import FileLock, Timeout

    lock_file = path.with_name(f".{path.name}.lock")
    lock = FileLock(lock_file, blocking=False)
    with reporting_failed_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise KinelexError(
                f"Another run is writing into {path.parent}. Wait for it to end, or choose another --out."
            ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


@contextmanager
def writing(path: Path, *, keep_previous: bool = True) -> Iterator[Path]:
    """Yield a draft path that becomes `path` if the block succeeds, and vanishes if it does not.

    With `keep_previous`, a different file at `path` stays as `<name>.previous.<suffix>`.
    """
    draft = path.with_name(f".{path.stem}.draft{path.suffix}")  # always the same, so one left by a kill is reused
    with exclusive(path), reporting_failed_writes(path):
        try:
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            if keep_previous and path.exists() and not filecmp.cmp(path, draft, shallow=False):
                _keep(path)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, keep_previous: bool = True) -> None:
    """Write a file whole or not at all."""
    with writing(path, keep_previous=keep_previous) as draft:
        draft.write_bytes(content)


def require_writable(folder: str | os.PathLike[str]) -> None:
    """Fail before long work if its results could not go into `folder`."""
    nearest = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise KinelexError(f"Cannot write into {folder}: {nearest} is not a writable folder. Choose another.")


def _keep(path: Path) -> None:
    """Give `path` the second name `previous`. Earlier holders of that name are numbered, oldest first."""
    previous = path.with_stem(f"{path.stem}.previous")
    if previous.exists():
        numbered = (path.with_stem(f"{path.stem}.previous-{number}") for number in count(1))
        previous.rename(next(name for name in numbered if not name.exists()))
    try:
        os.link(path, previous)
    except OSError:  # a file system without links
        shutil.copy2(path, previous)
    warn(f"{path} held another result, which is kept as {previous.name}.")
