"""Zarr stores as Diffusion Policy and UMI write them: `data/<column>` and `meta/episode_ends`, in a folder or a zip."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, WrapperStore, ZipStore

from kinelex.base.errors import KinelexError, reading, warn
from kinelex.data import names
from kinelex.data.arrays import array_tables
from kinelex.data.readers import Source
from kinelex.data.table import Recording, one_rate, require_depth, stored_rate

METADATA = (".zarray", ".zgroup", ".zattrs", "zarr.json")
MAX_METADATA_BYTES = 1 << 24
PICKLED = "it is pickled, and loading it can run code; save plain numeric arrays"


class _Checked(WrapperStore[Any]):
    """Notes the chunks that have no file, which zarr reads as zeros.

    It also checks Blosc's chunks: Blosc trusts the length in a header, and reads past the end of a cut-off one.
    """

    blosc = False
    missing: list[str]

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        chunk = await super().get(key, prototype, byte_range)
        if not key[-1].isdigit():
            return chunk
        if chunk is None:
            self.missing.append(key)
        elif self.blosc and len(chunk) != int.from_bytes(chunk[12:16].to_bytes(), "little"):
            raise KinelexError(f"The chunk {key} of {self._store} is cut off or corrupt. Copy the store again.")
        return chunk


class _Array:
    """Described by its metadata, and opened only to be read: an unknown codec then stops no other array."""

    def __init__(self, store: Any, file: Path, path: str, metadata: dict[str, Any]) -> None:
        self._store, self._file, self._path, self._metadata = _Checked(store), file, path, metadata
        self.shape = tuple(metadata["shape"])
        try:
            self.dtype = np.dtype(metadata.get("dtype") or metadata["data_type"])
        except (TypeError, ValueError):  # strings, dates and records have names of zarr's own
            self.dtype = np.dtype("M8[ns]" if "datetime" in repr(metadata.get("data_type")) else object)

    @cached_property
    def _array(self) -> Any:
        if "imagecodecs" in repr(self._metadata):
            _register_image_codecs()
        try:
            array = zarr.open_array(self._store, path=self._path, mode="r", zarr_format=self._metadata["zarr_format"])
        except (KeyError, ValueError) as error:
            raise KinelexError(
                f"{self._file}: {self._path!r} needs a codec that is not installed ({error}). For UMI's JPEG XL, run "
                "pip install imagecodecs."
            ) from error
        self._store.blosc = "Blosc" in repr(array.compressors[-1:]) and not array.shards
        return array

    def __getitem__(self, index: Any) -> Any:
        self._store.missing = []
        values = self._array[index]
        if self._store.missing:
            self._check_missing()
        return values

    def _check_missing(self) -> None:
        """Zarr omits a chunk that is all zeros, which then looks lost; but many whole rows of zeros are rare."""
        array, word = self._array, names.leaf(self._path)
        is_picture = len(self.shape) > 2
        is_flag = len(self.shape) == 1 and not (word in names.ACTION or word in names.STATE)
        if is_flag or (is_picture and not array.nchunks_initialized):
            return
        problem = f"{self._file}: the chunk {self._store.missing[0]} has no file, and would read as {array.fill_value}"
        is_wide = word in names.ACTION or np.prod(self.shape[1:]) > 1
        if is_picture or (is_wide and array.chunks[0] >= 16 and array.chunks[1:] == self.shape[1:]):
            raise KinelexError(
                f"{problem}. Copy the store again; if it truly is constant, write it with write_empty_chunks=True."
            )
        warn(f"{problem}. Check that the store is whole.")


def read(source: Source) -> Recording:
    tables, rates, notes = [], [], list[str]()
    for path in source.files:
        with reading(path):
            documents = dict(_zipped_metadata(path) if path.is_file() else _metadata(path))
            if not documents:
                raise KinelexError(f"{path} holds no zarr store. Unpack it, and open what is inside.")
            root = min(documents, key=lambda key: key.count("/")).rpartition("/")[0]
            store = ZipStore(path, mode="r") if path.is_file() else LocalStore(path, read_only=True)
            arrays, attributes = dict[str, Any](), dict[str, Any]()
            for key, document in sorted(documents.items()):
                place = key.rpartition("/")[0]
                name = place.removeprefix(root).lstrip("/").removeprefix("data/")
                if key.endswith(".zarray") or document.get("node_type") == "array":
                    codecs = repr([document.get(part) for part in ("filters", "compressor", "codecs")])
                    arrays[name] = PICKLED if "pickle" in codecs.lower() else _Array(store, path, place, document)
                elif name in ("", "meta"):
                    attributes |= document if key.endswith(".zattrs") else document.get("attributes", {})
            tables += array_tables(str(path), arrays, notes)
            rates.append(stored_rate(attributes, path))
    return Recording(tables, one_rate(rates), notes=notes)


def _metadata(store: Path, below: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each metadata document by its key. The folders of arrays, which hold only chunks, are not listed."""
    require_depth(below.count("/"), store)
    folder = store / below
    own = {below + name: json.loads((folder / name).read_bytes()) for name in METADATA if (folder / name).is_file()}
    yield from own.items()
    if own and not any("shape" in document for key, document in own.items() if not key.endswith(".zattrs")):
        for entry in os.scandir(folder):
            if entry.is_dir():
                yield from _metadata(store, f"{below}{entry.name}/")


def _zipped_metadata(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.filename.rpartition("/")[2] in METADATA and not entry.filename.startswith("__MACOSX"):
                require_depth(entry.filename.count("/"), path)
                yield entry.filename, json.loads(archive.open(entry).read(MAX_METADATA_BYTES))


def _register_image_codecs() -> None:
    with suppress(ImportError):
        from imagecodecs import numcodecs as codecs
        from numcodecs import register_codec

        for codec in codecs.Jpegxl, codecs.Jpeg2k, codecs.Jpeg, codecs.Png:
            register_codec(codec)
