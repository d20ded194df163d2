"""Stored things: one safetensors file with a versioned JSON header, replaced in one step."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, reading
from kinelex.base.files import write_bytes

type PathLike = str | os.PathLike[str]
type Tree = dict[str, Any]
"""Nested dictionaries whose leaves are arrays or JSON values."""

MAX_TEXT_BYTES = 1 << 30


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """A whole file, unless it is past `limit` bytes."""
    with reading(path):
        if (size := path.stat().st_size) > limit:
            raise KinelexError(f"{path} has {size:,} bytes, past the limit of {limit:,}. Check the file, or split it.")
        return path.read_bytes()


def read_text(path: Path, encoding: str | None = None, limit: int = MAX_TEXT_BYTES) -> str:
    """A whole file as text: in `encoding`, or by default in Unicode as its byte-order mark says."""
    content = read_bytes(path, limit)
    try:
        return content.decode(encoding or json.detect_encoding(content))
    except (UnicodeError, LookupError) as error:
        raise KinelexError(
            f"{path} is not text in {encoding or 'UTF-8 or UTF-16'} ({error}). Name its encoding with --encoding "
            "(encoding= in Python), such as cp1252 for a file from Excel on Windows."
        ) from error


def read_json(path: Path) -> Any:
    """The value in a JSON file."""
    with reading(path):  # unlike msgspec, json takes the NaN and byte-order marks that real metadata holds
        return json.loads(read_bytes(path, 1 << 28))


def to_json(record: object) -> bytes:
    """Records, with any arrays in them, as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(record, enc_hook=lambda array: array.tolist())) + b"\n"


@dataclass(frozen=True)
class Format:
    """One kind of stored thing, kept as `<folder>/<kind>.safetensors`.

    To change what is stored, append a migration: the first takes version 1 to version 2, and so on.
    """

    kind: str
    migrations: Sequence[Callable[[Tree], Tree]] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def path(self, folder: PathLike) -> Path:
        return Path(folder) / f"{self.kind}.safetensors"

    def save(self, folder: PathLike, tree: Tree, *, keep_previous: bool = True) -> None:
        """Write `tree`. With `keep_previous`, a different one in `folder` stays under another name."""
        keep = keep_previous and self.holds_other(folder, tree)
        write_bytes(self.path(folder), self.dumps(tree), keep_previous=keep)

    def holds_other(self, folder: PathLike, tree: Tree) -> bool:
        """Whether saving `tree` in `folder` would replace something else."""
        with suppress(KinelexError):
            return fingerprint(self.load(folder)) != fingerprint(tree)
        return self.path(folder).exists()

    def migrations_from(self, version: int, where: object) -> Sequence[Callable[[Tree], Tree]]:
        """The steps from a stored `version` to the present one."""
        if not 1 <= version <= self.version:
            raise KinelexError(
                f"{where} is kinelex.{self.kind} version {version}, but this Kinelex reads versions up to "
                f"{self.version}. Upgrade Kinelex."
            )
        return self.migrations[version - 1 :]

    def dumps(self, tree: Tree) -> bytes:
        arrays: dict[str, Array] = {}
        content = msgspec.json.encode(_extract_arrays(tree, "", arrays)).decode()
        header = {"format": f"kinelex.{self.kind}", "version": str(self.version), "content": content}
        return safetensors.numpy.save(arrays, header | {"sha256": _digest(content, arrays)})

    def load(self, folder: PathLike) -> Tree:
        path = self.path(folder)
        if not path.is_file():
            raise KinelexError(f"{folder} holds no saved {self.kind}: expected the file {path.name} in that folder.")
        with reading(path), safetensors.safe_open(path, "numpy") as file:
            header = file.metadata()
            if header["format"] != f"kinelex.{self.kind}":
                raise KinelexError(f"{path} holds a {header['format']}, not a {self.kind}. Restore its own name.")
            migrations = self.migrations_from(int(header["version"]), path)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
            if header["sha256"] != _digest(header["content"], arrays):
                raise KinelexError(f"{path} is damaged: its checksum does not match. Restore it from a copy.")
            tree: Tree = msgspec.json.decode(header["content"])
            for name, array in arrays.items():
                *parents, leaf = name.split("/")
                branch = tree
                for parent in parents:
                    branch = branch[parent]
                branch[leaf] = array
            for migrate in migrations:
                tree = migrate(tree)
            return tree


def fields_of(record: Any) -> Tree:
    """A dataclass's fields by name, without what it has cached."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


def fingerprint(tree: Tree) -> str:
    """A digest that changes with any value in `tree`."""
    arrays: dict[str, Array] = {}
    return _digest(msgspec.json.encode(_extract_arrays(tree, "", arrays), order="sorted").decode(), arrays)


def _extract_arrays(tree: Mapping[str, Any], prefix: str, arrays: dict[str, Array]) -> Tree:
    """Move the arrays of `tree` into `arrays`, keyed by path, and return the rest."""
    rest: Tree = {}
    for key, value in tree.items():
        if isinstance(value, np.ndarray):
            arrays[prefix + key] = np.asarray(value, order="C")
        else:
            rest[key] = _extract_arrays(value, f"{prefix}{key}/", arrays) if isinstance(value, dict) else value
    return rest


def _digest(content: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(content.encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode() + arrays[name].tobytes())
    return digest.hexdigest()
