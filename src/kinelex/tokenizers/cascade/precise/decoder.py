"""From ids to the remainder. Any ids decode: reading stops at the first symbol that they leave open."""

from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.precise.encoder import LEAST_RANGE, LITERAL
from kinelex.tokenizers.cascade.precise.model import (
    COIN,
    PATCH_GAP,
    PATCH_MORE,
    PATCH_SIZE,
    PROBABILITY_BITS,
    RANGE,
    WILD,
    Model,
    predict,
    record,
    row_context,
    switch_context,
)  # fmt: skip
from kinelex.tokenizers.compiled import helper, kernel

# The reader's state. Missing digits could be anything, so the code lies from CODE to CODE + SLACK - 1.
_CODE, _SLACK, _WIDTH, _PLACE, _BASE, _OPEN = range(6)
STATE_SIZE = 6


@helper
def _get(state: Array, digits: Array, bounds: Array, context: int) -> int:
    """The next symbol; 0 once the digits have left one open."""
    if state[_OPEN]:
        return 0
    code, slack, width, base = state[_CODE], state[_SLACK], state[_WIDTH], state[_BASE]
    while width < LEAST_RANGE:
        known = state[_PLACE] < len(digits)
        code, slack, width = (
            code * base + (digits[state[_PLACE]] if known else 0),
            1 if known else slack * base,
            width * base,
        )
        state[_PLACE] += 1
    share, symbol, row = width >> PROBABILITY_BITS, 0, bounds[context]
    while row[symbol + 1] < 1 << PROBABILITY_BITS and share * row[symbol + 1] <= code:
        symbol += 1
    low = share * row[symbol]
    width = (width if row[symbol + 1] == 1 << PROBABILITY_BITS else share * row[symbol + 1]) - low
    state[_CODE], state[_SLACK], state[_WIDTH], state[_OPEN] = code - low, slack, width, code - low + slack > width
    return 0 if state[_OPEN] else symbol


@helper
def _get_bits(state: Array, digits: Array, bounds: Array, bits: int, count: int) -> int:
    for _ in range(count):
        bits = bits << 1 | _get(state, digits, bounds, COIN)
    return bits


@helper
def _get_number(state: Array, digits: Array, bounds: Array, context: int, signed: bool) -> int:
    symbol = _get(state, digits, bounds, context)
    if not symbol:
        return 0
    extra = max(symbol // 4 - 1, 0)
    bits = _get_bits(state, digits, bounds, symbol - 4 * extra, extra + signed)
    return bits if not signed else -(bits >> 1) if bits & 1 else bits >> 1


@kernel
def read(
    model: Model, base: int, bounded: bool, ids: Array, lengths: Array, hints: Array, state: Array,
    wild: Array, switches: Array, values: Array, sizes: Array, patches: Array, literals: Array, complete: Array,
) -> bool:  # fmt: skip
    """Fill the arrays from `wild` on, as far as each row's ids determine them. Returns whether any has a patch."""
    horizon, dims, window, bounds = len(model.bands), model.floors.shape[1], model.means.shape[2], model.bounds
    patched = False
    for chunk in range(len(ids)):
        digits, value = ids[chunk, : lengths[chunk]], values[chunk]
        state[_CODE], state[_SLACK], state[_WIDTH], state[_PLACE], state[_BASE], state[_OPEN] = 0, 1, 1, 0, base, 0
        wild[chunk] = _get(state, digits, bounds, RANGE) == WILD
        for switch in range(switches.shape[1]):
            level = 0
            for step in range(horizon):
                level = _get(state, digits, bounds, switch_context(hints[chunk, switch], step, level))
                switches[chunk, switch, step] = hints[chunk, switch, step] >= 4 if state[_OPEN] else level
        last = before_last = 0
        for row in range(horizon):
            if not _get(state, digits, bounds, row_context(model, row, last, before_last)):
                break
            last, before_last = 0, last
            for dim in range(dims):
                mean, context = predict(model, value, sizes, row, dim)
                difference = _get_number(state, digits, bounds, context, True)
                if state[_OPEN]:
                    break
                record(value, sizes, window + row * dims + dim, mean, difference)
                last += abs(difference)
        place = 0
        while (bounded or wild[chunk]) and _get(state, digits, bounds, PATCH_MORE):
            place += _get_number(state, digits, bounds, PATCH_GAP, False)
            if place >= patches.shape[1]:
                break
            patch = _get_number(state, digits, bounds, PATCH_SIZE, True)
            bits = _get_bits(state, digits, bounds, 0, 0 if patch else 64)
            if not state[_OPEN]:
                patches[chunk, place], literals[chunk, place], patched = patch or LITERAL, bits, True
            place += 1
        complete[chunk] = not state[_OPEN]
    return patched
