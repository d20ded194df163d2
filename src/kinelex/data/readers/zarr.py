"""Zarr stores as Diffusion Policy writes them: `data/<column>` and `meta/episode_ends`, in a folder or a zip."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zarr

from kinelex.base.errors import KinelexError, reading
from kinelex.data.readers import Source
from kinelex.data.table import ArrayTable, Recording, one_rate, require_depth, require_size, stored_rate


def read(source: Source) -> Recording:
    tables, rates, notes = [], [], []
    for path in source.files:
        with reading(path):
            root = zarr.open_group(zarr.storage.ZipStore(path, mode="r") if path.is_file() else path, mode="r")
            arrays = {name.removeprefix("data/"): array for name, array in _arrays(root, "", path)}
            tables.append(ArrayTable(str(path), arrays))
            rates.append(stored_rate(root.attrs))
            for name in {"action", "actions"} & set(arrays):
                require_size(arrays[name].shape, path, name)
                notes += _missing_chunks(arrays[name], path)
    return Recording(tables, one_rate(rates), notes=notes)


def _arrays(group: zarr.Group, prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    require_depth(prefix.count("/"), path)
    for name, item in sorted(group.members(), key=lambda member: member[0]):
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
