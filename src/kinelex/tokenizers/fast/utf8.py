"""Strict UTF-8 as a state machine. FAST spells each coefficient as one code point, and tokens may split its bytes."""

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.compiled import kernel

STATES = 8
BETWEEN, INVALID = 0, -1
_RULES = [  # state, first byte, last byte, next state; states 1 to 3 await that many more bytes
    (0, 0x00, 0x7F, 0), (0, 0xC2, 0xDF, 1), (0, 0xE1, 0xEF, 2), (0, 0xF1, 0xF3, 3),
    (0, 0xE0, 0xE0, 4), (0, 0xED, 0xED, 5), (0, 0xF0, 0xF0, 6), (0, 0xF4, 0xF4, 7),
    (1, 0x80, 0xBF, 0), (2, 0x80, 0xBF, 1), (3, 0x80, 0xBF, 2),
    (4, 0xA0, 0xBF, 1), (5, 0x80, 0x9F, 1), (6, 0x90, 0xBF, 2), (7, 0x80, 0x8F, 2),
]  # fmt: skip
NEXT = np.full((STATES, 256), INVALID, np.int8)
for _state, _first, _last, _next in _RULES:
    NEXT[_state, _first : _last + 1] = _next


@kernel
def expand(
    ids: Array, lengths: Array, values: Array, offsets: Array, whole: Array, shift: int, out: Array, counts: Array
) -> None:
    """Fill each row of `out` with its ids' code points plus `shift`. `counts` gets how many there were, or -1.

    A row with another count than `out` is wide becomes NaN.
    """
    width = out.shape[1]
    for row in range(len(ids)):
        line = out[row]
        count, state, point = 0, 0, 0
        for token in ids[row, : lengths[row]]:
            part = values[offsets[token] : offsets[token + 1]]
            if whole[token] and state == BETWEEN:
                if count + len(part) <= width:
                    target = line[count : count + len(part)]
                    for i in range(len(part)):
                        target[i] = part[i] + shift
                count += len(part)
                continue
            state = INVALID if whole[token] or not len(part) else state
            for byte in part:
                if state == INVALID:
                    break
                lead = byte if byte < 0x80 else byte & (0x1F if byte < 0xE0 else 0x0F if byte < 0xF0 else 0x07)
                point = lead if state == BETWEEN else point << 6 | byte & 0x3F
                state = NEXT[state, byte]
                if state == BETWEEN:
                    if count < width:
                        line[count] = point + shift
                    count += 1
            if state == INVALID:
                break
        counts[row] = count if state == BETWEEN else -1
        for i in range(width if counts[row] != width else 0):
            line[i] = np.nan
