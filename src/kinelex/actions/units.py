"""Units of length and angle, alone or per second."""

import math

from kinelex.base.errors import KinelexError

_SIZES = {
    "m": ("length", 1.0),
    "cm": ("length", 0.01),
    "mm": ("length", 0.001),
    "inch": ("length", 0.0254),
    "rad": ("angle", 1.0),
    "deg": ("angle", math.pi / 180),
    "turn": ("angle", math.tau),
}
_SPELLINGS = {
    "m": "meter metre",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "rad": "radian",
    "deg": "degree °",
    "px": "pixel",
}
_SYMBOLS = {word + plural: unit for unit, words in _SPELLINGS.items() for word in words.split() for plural in ("", "s")}


def symbol(unit: str) -> str:
    """The standard spelling of a known unit ("Degrees/s" gives "deg/s"). Other units stay as they are."""
    base, slash, per = unit.strip().lower().partition("/")
    base = _SYMBOLS.get(base, base)
    return base + slash + per if base in _SIZES or base in _SPELLINGS else unit.strip()


def factor(source: str | None, target: str | None) -> float:
    """What to multiply by to turn `source` units into `target` units."""
    if source is None or target is None:
        raise KinelexError(f"Cannot convert {source or 'no unit'} to {target or 'no unit'}. Declare both units.")
    (old, _, old_per), (new, _, new_per) = symbol(source).partition("/"), symbol(target).partition("/")
    if (old, old_per) == (new, new_per):
        return 1.0
    if old not in _SIZES or new not in _SIZES or _SIZES[old][0] != _SIZES[new][0] or old_per != new_per:
        raise KinelexError(f"Cannot convert {source!r} to {target!r}: both must be lengths, or both angles.")
    return _SIZES[old][1] / _SIZES[new][1]
