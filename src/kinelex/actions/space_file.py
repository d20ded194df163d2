"""Action spaces declared in a CSV, JSON or TOML file."""

import csv
import io
import json
import re
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from kinelex.actions.space import SIZED_FIELDS, ActionSpace, Dimension
from kinelex.base.errors import KinelexError, lookup, reading
from kinelex.base.files import write_bytes
from kinelex.base.storage import PathLike, read_text, to_json

MAX_BYTES = 1 << 20
_COMMENTS = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
_WHOLE = re.compile(r"(\d+)([.,]0*)?")  # a spreadsheet saves the index 0 as 0.0
_FORMULA = re.compile(r"'*[=+@\t\r-]")
_KEYWORDS = {"mode", "gripper", "convention"}
_FIELDS = {field: field for field in Dimension.__struct_fields__} | {"units": "unit", "min": "low", "max": "high"}
_FIELDS |= dict.fromkeys(_COMMENTS, "notes")


def load_space(path: PathLike, encoding: str | None = None) -> ActionSpace:
    """Read a table with one row a dimension, or JSON or TOML with a `dimensions` list and perhaps a `scene`."""
    path = Path(path)
    text = read_text(path, encoding, MAX_BYTES)
    with reading(path):
        if path.suffix.lower() == ".json":
            document = json.loads(text)
        elif path.suffix.lower() == ".toml":
            document = tomllib.loads(text)
        else:
            document = _rows(path, encoding)
        document = {"dimensions": document} if isinstance(document, list) else document
        document = {key.lower(): value for key, value in document.items()}
        try:
            rows = [_tidy(row) for row in document.get("dimensions", [])]
            return msgspec.convert(document | {"dimensions": rows}, ActionSpace)
        except (msgspec.ValidationError, KinelexError) as error:
            raise KinelexError(f"{path} is not a valid action space: {error}") from error


def save_space(space: ActionSpace, path: PathLike) -> None:
    """Write what `load_space` reads, by the suffix. A table shows every field, so that it is easy to fill in."""
    path = Path(path)
    write = lookup("suffix of an action-space file", path.suffix.lower(), _WRITERS)
    write_bytes(path, write(space))


def _table(space: ActionSpace, separator: str) -> bytes:
    if space.scene is not None:
        raise KinelexError("A table cannot hold this action space's scene. Write it as .json or .toml.")
    text = io.StringIO()
    rows = [Dimension.__struct_fields__, *map(msgspec.structs.astuple, space.dimensions)]
    csv.writer(text, delimiter=separator).writerows([_as_text(cell) for cell in row] for row in rows)
    return text.getvalue().encode()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that looks like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


_WRITERS: dict[str, Callable[[ActionSpace], bytes]] = {
    ".csv": partial(_table, separator=","),
    ".tsv": partial(_table, separator="\t"),
    ".json": to_json,
    ".toml": lambda space: msgspec.toml.encode({k: v for k, v in msgspec.to_builtins(space).items() if v is not None}),
}


def _field(heading: str) -> str:
    return lookup("action-space field", heading.strip().lower().replace(" ", "_"), _FIELDS)


def _rows(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    from kinelex.base.sheets import Sheet

    sheet = Sheet(path, encoding)
    columns = {}
    for name, column in sheet.columns.items():
        cells = [cell.removeprefix("'") if _FORMULA.match(cell) else cell for cell in column.to_pylist()]
        if _field(name) in SIZED_FIELDS:
            cells = [number if cell else "" for cell, number in zip(cells, sheet.numbers(name).tolist(), strict=True)]
        elif _field(name) == "state":
            cells = [int(match[1]) if (match := _WHOLE.fullmatch(cell)) else cell for cell in cells]
        columns[name] = cells
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _tidy(row: dict[str, Any]) -> dict[str, Any]:
    fields = {_field(key): value for key, value in row.items() if value not in ("", None)}
    fields.pop("notes", None)
    if isinstance(fields.get("state"), float) and fields["state"].is_integer():
        fields["state"] = int(fields["state"])
    fields = {key: str(value).strip().lower() if key in _KEYWORDS else value for key, value in fields.items()}
    for key, choices in ("mode", ("absolute", "delta", "velocity")), ("gripper", ("binary", "continuous")):
        if key in fields:
            lookup(key, fields[key], dict.fromkeys(choices))
    return fields
