"""The statistics files of openpi, OpenVLA and LeRobot, and each system's own normalising rule."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kinelex.actions.normalize import Normalizer, Statistics
from kinelex.base.errors import KinelexError, listing, lookup, reading
from kinelex.base.files import write_bytes
from kinelex.base.storage import PathLike, read_json, to_json

Layout = Literal["openpi", "openvla", "lerobot"]
_EPSILON = {"openpi": 1e-6, "openvla": 1e-8, "lerobot": 0.0}


def load_statistics(path: PathLike, key: str | None = None) -> Statistics:
    """The action statistics in a file, with NaN for those that it lacks.

    `key` names the entry, or the dataset in an OpenVLA file. It may be left out where only one fits.
    """
    return _read(Path(path), key)[1]


def load_normalizer(path: PathLike, key: str | None = None, method: str = "quantile") -> Normalizer:
    """The normaliser that the file's own system builds from it, with its epsilon, mask and clipping."""
    layout, statistics, mask = _read(Path(path), key)
    plain = Normalizer.from_statistics(statistics, method)
    if layout == "lerobot" or method == "none":
        return plain
    if method == "zscore":
        offset, scale = statistics.mean, statistics.std + _EPSILON[layout]
    else:
        low, high = (statistics.q01, statistics.q99) if method == "quantile" else (statistics.min, statistics.max)
        scale = (high - low + _EPSILON[layout]) / 2
        offset = low + scale
    offset, scale = np.where(statistics.constant, plain.offset, offset), np.where(statistics.constant, 1.0, scale)
    clip = mask if layout == "openvla" and method != "zscore" else None
    return Normalizer(np.where(mask, offset, 0.0), np.where(mask, scale, 1.0), clip)


def save_statistics(path: PathLike, statistics: Statistics, layout: Layout, *, dataset: str = "dataset") -> None:
    """Write action statistics as one system reads them. `dataset` is OpenVLA's `unnorm_key`."""
    entry = {name: values for name, values in asdict(statistics).items() if np.isfinite(values).all()}
    documents = {
        "openpi": {"norm_stats": {"actions": {name: entry.get(name) for name in ("mean", "std", "q01", "q99")}}},
        "openvla": {dataset: {"action": entry}},
        "lerobot": {"action": entry},
    }
    write_bytes(Path(path), to_json(lookup("statistics layout", layout, documents)))


def _read(path: Path, key: str | None) -> tuple[Layout, Statistics, Any]:
    document = read_json(path)
    with reading(path):
        entries = document.get("norm_stats", document)
        layout: Layout = "openpi" if "norm_stats" in document else "lerobot"
        if datasets := {name: entry["action"] for name, entry in entries.items() if "action" in entry}:
            layout, entries = "openvla", datasets
        fitting = list(entries) if layout == "openvla" else [name for name in entries if name in ("action", "actions")]
        key = fitting[0] if key is None and len(fitting) == 1 else key
        if key not in entries:
            raise KinelexError(
                f"{path} has no single entry for {key or 'action'!r}. Its keys are: {listing(entries, 50)}. "
                "Name the right one with key= (--stats-key)."
            )
        entry = entries[key]
        known = {f.name: np.array(entry[f.name], dtype=np.float64) for f in fields(Statistics) if entry.get(f.name)}
        shapes = {values.shape for values in known.values()}
        if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
            raise KinelexError(f"{path}: {key!r} must hold lists of one length, such as mean, std, q01 and q99.")
        statistics = Statistics(**{f.name: known.get(f.name, np.full(shape, np.nan)) for f in fields(Statistics)})
        return layout, statistics, np.array(entry.get("mask", np.ones(shape)), dtype=bool).reshape(shape)
