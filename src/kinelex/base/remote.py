"""A folder on this machine or in object storage (s3://, gs://), through Arrow's file systems."""

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from kinelex.base.errors import KinelexError, reading
from kinelex.base.files import exclusive, write_bytes
from kinelex.base.storage import PathLike


def is_uri(path: object) -> bool:
    return isinstance(path, str) and re.match(r"(?!hf:)\w+://", path) is not None


class Folder:
    def __init__(self, where: PathLike) -> None:
        self.where = str(where) if is_uri(where) else str(Path(where).absolute())
        self.shown = (
            self.where.partition("?")[0]
            if "@" not in self.where
            else re.sub(r"//[^/]*@", "//", self.where.partition("?")[0])
        )
        self.root: str
        with reading(self.shown):
            self.system, self.root = (
                fs.FileSystem.from_uri(self.where) if is_uri(where) else (fs.LocalFileSystem(), self.where)
            )

    def names(self) -> list[str]:
        """The files at any depth, relative to the folder."""
        with reading(self.shown):
            found = self.system.get_file_info(fs.FileSelector(self.root, allow_not_found=True, recursive=True))
        return sorted(info.path.removeprefix(self.root).lstrip("/") for info in found if info.is_file)

    def has(self, name: str) -> bool:
        return bool(self.system.get_file_info(f"{self.root}/{name}").is_file)

    def open(self, name: str) -> pa.NativeFile:
        return self.system.open_input_file(f"{self.root}/{name}")

    def exclusive(self) -> AbstractContextManager[None]:
        """Keep other writers out. Object storage has no locks."""
        return exclusive(Path(self.root, "run")) if isinstance(self.system, fs.LocalFileSystem) else nullcontext()

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all: an object appears only once it is complete."""
        if isinstance(self.system, fs.LocalFileSystem):
            return write_bytes(Path(self.root, name), content, keep_previous=False)
        try:
            with self.system.open_output_stream(f"{self.root}/{name}") as stream:
                stream.write(content)
        except OSError as error:
            raise KinelexError(
                f"Cannot write {name} in {self.shown} ({error}). Check the bucket and your access."
            ) from error
