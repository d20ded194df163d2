"""Numba's decorators, with the project's settings. Kernels take their work space as arguments and allocate nothing."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numba
from numba.extending import register_jitable

_SETTINGS = {"error_model": "numpy", "_nrt": False}  # without reference counts, calls between kernels cost nothing


def kernel[F: Callable[..., object]](function: F) -> F:
    """Compile a loop that Python calls, on first use, and keep the machine code on disk where a folder is writable."""
    compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **_SETTINGS)(function)
    with suppress(RuntimeError):  # Numba found nowhere to write, so each process compiles for itself
        compiled.enable_caching()
    return cast(F, compiled)


def helper[F: Callable[..., object]](function: F) -> F:
    """Mark a function that only kernels call."""
    return cast(F, register_jitable(forceinline=True, no_cfunc_wrapper=True, **_SETTINGS)(function))
