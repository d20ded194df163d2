"""Token datasets: ids in Parquet, keyed by episode and frame, beside the tokenizer that made them."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, listing, reading
from kinelex.base.remote import Folder
from kinelex.base.storage import Format, PathLike, fingerprint
from kinelex.tokenizers.base import FORMAT, Tokenizer
from kinelex.tokenizers.registry import load_tokenizer
from kinelex.tokenizers.tokens import Tokens

TOKENS = Format("tokens")
"""Its migrations apply to the manifest."""
MANIFEST, TOKENIZER = "_tokens.json", "_tokenizer.safetensors"  # Parquet readers pass over names that start with "_"


class TokenWriter:
    """Writes parts in any order and from any process. A part that is there already is checked, and kept."""

    def __init__(self, where: PathLike, tokenizer: Tokenizer) -> None:
        self.folder, self.tokenizer, self.identity = Folder(where), tokenizer, fingerprint(tokenizer.state())

    def begin(self) -> None:
        if self.folder.has(MANIFEST):
            if _manifest(self.folder)["tokenizer"] != self.identity:
                raise KinelexError(
                    f"{self.folder.shown} holds ids from another tokenizer. Choose another --out, or delete it."
                )
        elif others := [name for name in self.folder.names() if name.endswith(".parquet") and name[0] != "."]:
            raise KinelexError(
                f"{self.folder.shown} holds other Parquet files ({listing(others, 3)}). Choose an empty folder."
            )
        else:
            self.folder.write(TOKENIZER, FORMAT.dumps(self.tokenizer.state()))
            self._declare(None)

    def write(self, name: str, episodes: Array, frames: Array, chunks: Any, states: Array | None) -> int:
        """Encode `chunks`, from `states` if need be, into the part `name`, and return its number of rows."""
        source = hashlib.sha256(
            np.ascontiguousarray(chunks.actions[chunks.starts[0] : chunks.starts[-1] + chunks.horizon]).data
        )
        source.update(episodes.tobytes() + frames.tobytes() + (b"" if states is None else states.tobytes()))
        stamp = {b"kinelex.tokenizer": self.identity.encode(), b"kinelex.source": source.hexdigest().encode()}
        if self.folder.has(name):
            with reading(name), self.folder.open(name) as file:
                if pq.read_schema(file).metadata != stamp:
                    raise KinelexError(
                        f"{name} in {self.folder.shown} was made from other data. Choose another --out, or delete it."
                    )
            return len(chunks)
        tokens, content = self.tokenizer.encode(chunks, state=states), pa.BufferOutputStream()
        ids = pa.ListArray.from_arrays(
            np.append(0, tokens.lengths.cumsum()).astype(np.int32), tokens.ids[tokens.mask].astype(np.int32)
        )
        table = pa.table({"episode_index": episodes, "frame_index": frames, "ids": ids}, metadata=stamp)
        pq.write_table(table, content, compression="zstd", write_page_checksum=True)
        self.folder.write(name, content.getvalue().to_pybytes())
        return len(chunks)

    def finish(self, parts: dict[str, int]) -> None:
        names = self.folder.names()
        if stray := [name for name in names if name.startswith("part-") and name not in parts]:
            raise KinelexError(
                f"{self.folder.shown} holds parts of other data ({listing(stray, 3)}). Choose another --out, "
                "or delete them."
            )
        for name in names:
            if name.startswith(".") and ".draft" in name:  # left by a kill
                self.folder.system.delete_file(f"{self.folder.root}/{name}")
        self._declare(dict(sorted(parts.items())))

    def _declare(self, parts: dict[str, int] | None) -> None:
        manifest = {"format": "kinelex.tokens", "version": TOKENS.version, "tokenizer": self.identity, "parts": parts}
        self.folder.write(MANIFEST, json.dumps(manifest, indent=1).encode())


class TokenDataset:
    """What `encode` wrote. `dataset[i]` is `{"episode_index", "frame_index", "ids"}`, so a data loader takes it."""

    def __init__(self, where: PathLike) -> None:
        self.folder = Folder(where)
        manifest = _manifest(self.folder)
        if manifest["parts"] is None:
            raise KinelexError(f"{self.folder.shown} is unfinished. Repeat its `kinelex encode` command to resume it.")
        self.parts: dict[str, int] = manifest["parts"]
        with reading(self.folder.shown), tempfile.TemporaryDirectory() as local, self.folder.open(TOKENIZER) as file:
            FORMAT.path(local).write_bytes(file.read())
            self.tokenizer = load_tokenizer(local)
        self._identity = manifest["tokenizer"]

    def tables(self) -> Iterator[pa.Table]:
        """One part at a time, in order."""
        for name, rows in self.parts.items():
            with reading(f"{name} in {self.folder.shown}"), self.folder.open(name) as file:
                table = pq.ParquetFile(file, page_checksum_verification=True).read()
                if len(table) != rows or table.schema.metadata[b"kinelex.tokenizer"].decode() != self._identity:
                    raise KinelexError(f"{name} does not belong to {self.folder.shown}. Delete it, and encode again.")
            yield table

    @cached_property
    def table(self) -> pa.Table:
        """All rows, in memory."""
        return pa.concat_tables(self.tables())

    def tokens(self, rows: Array) -> Tokens:
        column = self.table["ids"]
        return Tokens.of([column[row].values.to_numpy() for row in rows.tolist()])

    def __len__(self) -> int:
        return sum(self.parts.values())

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: self.table[name][row].as_py() for name in self.table.column_names}


def _manifest(folder: Folder) -> dict[str, Any]:
    with reading(f"{folder.shown}/{MANIFEST}"), folder.open(MANIFEST) as file:
        manifest: dict[str, Any] = json.loads(file.read())
        for migrate in TOKENS.migrations_from(manifest["version"], folder.shown):
            manifest = migrate(manifest)
        return manifest
