"""The errors that a user can cause, and can fix."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral, Real


class KinelexError(ValueError):
    """A mistake in the input. The message names the value, the expectation and the remedy."""


class DecodeError(KinelexError):
    """Ids that spell no chunk."""


class PrecisionError(KinelexError):
    """A precision that a tokenizer cannot reach."""


class Refusal(KinelexError):
    """There is no action for this moment, though the set-up may be right. Stop the arm."""


class ObservationError(Refusal):
    """An observation that the training data rules out."""


class OutputError(Refusal):
    """A policy's output that is too wild to be an action."""


class LimitError(Refusal):
    """No command keeps all the limits."""


class KinelexWarning(UserWarning):
    """Something in the data that deserves a look, though the result is right."""


def warn(message: str) -> None:
    """Tell the user of something that was done for them."""
    warnings.warn(message, KinelexWarning, stacklevel=3)


def same_rate(first: float, second: float) -> bool:
    """Whether two control rates agree, as 29.97 and 30 Hz do."""
    return abs(first / second - 1) <= 0.01


def listing(items: Iterable[object], most: int = 12) -> str:
    """Join items for a message, shortening a long list."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "none"


def lookup[T](kind: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`, or raise with the names that exist."""
    if name in choices:
        return choices[name]
    hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(str(name), choices, n=1))
    raise KinelexError(f"Unknown {kind} {name!r}; choose from: {listing(choices, 30)}.{hint}")


def require_count(value: object, what: str, least: int = 1, most: float = math.inf) -> int:
    """Return `value`, unless it is not a whole number in `least..most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise KinelexError(f"{what} must be a whole number {span}, not {value!r}.")
    return int(value)


def require_positive(value: object, what: str) -> float:
    """Return `value`, unless it is not a finite number above zero."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise KinelexError(f"{what} must be a finite number above zero, not {value!r}.")
    return float(value)


@contextmanager
def reading(file: object) -> Iterator[None]:
    """Report whatever a parser raises as one error that names the file."""
    try:
        yield
    except KinelexError:
        raise
    except FileNotFoundError as error:
        raise KinelexError(f"{error.filename or file} does not exist. Check the path.") from error
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error).strip()[:300]}"
        raise KinelexError(f"Cannot read {file} ({detail}). {_remedy(error)}") from error


def _remedy(error: Exception) -> str:
    """Parsers raise `OSError` or `ValueError` for bytes that make no sense. Other errors are no sign of damage."""
    if isinstance(error, MemoryError):
        return "It does not fit in memory: split it, or free some."
    if isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError):
        return "Check the path and its permissions."
    if isinstance(error, LookupError | TypeError | AttributeError | NotImplementedError | RecursionError):
        return "It is not laid out as Kinelex expects of its format: compare it with the manual."
    return "It may be cut off, damaged or of another format: copy or write it again."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Name the optional extra that provides an import that fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        scenes = ", and then pip install --no-deps gym-aloha gym-pusht" if extra == "sim" else ""
        raise KinelexError(
            f"This needs the package {error.name!r}, from the {extra!r} extra: "
            f'run pip install ".[{extra}]" in the Kinelex checkout{scenes}.'
        ) from error


def printable(text: str) -> str:
    """`text` with control characters written out, so that a terminal shows them and does not obey them."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
