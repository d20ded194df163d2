"""Zarr stores as Diffusion Policy writes them: `data/<column>` and `meta/episode_ends`, in a folder or a zip."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zarr
from zarr.storage import LocalStore, WrapperStore, ZipStore

from kinelex.base.errors import KinelexError, reading
from kinelex.data.readers import Source
from kinelex.data.table import ArrayTable, Recording, one_rate, require_depth, require_size, stored_rate


class _Checked(WrapperStore[Any]):
    """Blosc trusts the length in a chunk's header, and reads past the end of a cut-off one without a word."""

    blosc: tuple[str, ...] = ()

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        chunk = await super().get(key, prototype, byte_range)
        packed = chunk is not None and key.startswith(self.blosc) and key[-1].isdigit()
        if packed and chunk is not None and len(chunk) != int.from_bytes(chunk[12:16].to_bytes(), "little"):
            raise KinelexError(f"The chunk {key} of {self._store} is cut off or corrupt. Copy the store again.")
        return chunk


def read(source: Source) -> Recording:
    tables, rates, notes = [], [], []
    for path in source.files:
        with reading(path):
            store = _Checked(ZipStore(path, mode="r") if path.is_file() else LocalStore(path, read_only=True))
            root = zarr.open_group(store, mode="r")
            arrays = {name.removeprefix("data/"): array for name, array in _arrays(root, "", path)}
            store.blosc = tuple(
                f"{a.path}/" for a in arrays.values() if "Blosc" in repr(a.compressors[-1:]) and not a.shards
            )
            tables.append(ArrayTable(str(path), arrays))
            rates.append(stored_rate(root.attrs))
            for name in {"action", "actions"} & set(arrays):
                require_size(arrays[name].shape, path, name)
                notes += _missing_chunks(arrays[name], path)
    return Recording(tables, one_rate(rates), notes=notes)


def _arrays(group: zarr.Group, prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    require_depth(prefix.count("/"), path)
    with warnings.catch_warnings(action="ignore"):  # zarr remarks on each file that is not its own
        members = dict(group.members())
    for name, item in sorted(members.items()):
        if isinstance(item, zarr.Group):
            yield from _arrays(item, f"{prefix}{name}/", path)
        elif "pickle" in repr((item.filters, item.compressors)).lower():
            raise KinelexError(f"{path}: {name!r} is pickled, and loading it can run code. Save plain numeric arrays.")
        else:
            yield prefix + name, item


def _missing_chunks(array: Any, path: Path) -> list[str]:
    """Zarr reads a lost chunk as zeros, which would be actions that nobody recorded.

    It also omits a chunk that is all zeros, so the two look alike; but whole chunks of zero actions are rare.
    """
    if not (missing := array.nchunks - array.nchunks_initialized):
        return []
    problem = (
        f"{path}: {missing} of the action's {array.nchunks} chunks have no file, and would read as {array.fill_value}"
    )
    if array.chunks[0] < 16 or array.chunks[1:] != array.shape[1:]:
        return [f"{problem}. Check that the store is whole."]
    raise KinelexError(
        f"{problem}. Copy the store again; if they truly are constant, write it with write_empty_chunks=True."
    )
