"""From the remainder to ids: quantise it, list its symbols, and range-code them in base `vocab_size`."""

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.precise.model import (
    COIN,
    LARGEST,
    PATCH_GAP,
    PATCH_MORE,
    PATCH_SIZE,
    PROBABILITY_BITS,
    RANGE,
    SYMBOLS,
    UNIT,
    WILD,
    Model,
    bit_length,
    predict,
    record,
    row_context,
    switch_context,
    symbol_of,
)
from kinelex.tokenizers.compiled import helper, kernel

LEAST_RANGE = 1 << 36
LITERAL = 1 << 30
"""The patch that replaces a value by its own 64 bits."""


@kernel
def quantize(
    model: Model,
    costs: Array,
    coefficients: Array,
    values: Array,
    sizes: Array,
    differences: Array,
    contexts: Array,
    rows: Array,
    tails: Array,
) -> None:
    """Choose each chunk's differences and its number of rows, to minimise squared error plus `costs`."""
    count, horizon, dims = coefficients.shape
    window = model.means.shape[2]
    for chunk in range(count):
        value, size = values[chunk], sizes[chunk]
        for row in range(horizon - 1, -1, -1):  # from each row on: the error of coding nothing, and the least possible
            energy = least = 0.0
            for dim in range(dims):
                square = coefficients[chunk, row, dim] ** 2
                energy += square
                least += min(square, 0.4)
            tails[0, row], tails[1, row] = tails[0, row + 1] + energy, tails[1, row + 1] + least
        spent, best, last, before_last = 0.0, np.inf, 0, 0
        for row in range(horizon + 1):
            context = row_context(model, min(row, horizon - 1), last, before_last)
            total = spent + tails[0, row] + (costs[context, 0] if row < horizon else 0)
            if total < best:
                best, rows[chunk] = total, row
            spent += costs[context, 1]
            if row == horizon or spent + tails[1, row] >= best:
                break
            last, before_last = 0, last
            for dim in range(dims):
                mean, context = predict(model, value, size, row, dim)
                wanted = max(-LARGEST, min(LARGEST, coefficients[chunk, row, dim])) - mean / UNIT
                number = int(abs(wanted) + 0.5)
                cost = (abs(wanted) - number) ** 2 + costs[context, symbol_of(number)[0]]
                if 0 < number < 8:
                    lower = (abs(wanted) - number + 1) ** 2 + costs[context, number - 1]
                    number, cost = number - (lower < cost), min(lower, cost)
                place, difference = row * dims + dim, number if wanted > 0 else -number
                differences[chunk, place], contexts[chunk, place] = difference, context
                record(value, size, window + place, mean, difference)
                spent, last = spent + cost, last + number
        for place in range(window + rows[chunk] * dims, min(window + (row + 1) * dims, len(value))):
            value[place] = 0


@helper
def _put(events: Array, context: int, symbol: int) -> None:
    events[0] += 1
    events[events[0]] = context * SYMBOLS + symbol


@helper
def _put_bits(events: Array, bits: int, count: int) -> None:
    for place in range(count - 1, -1, -1):
        _put(events, COIN, bits >> place & 1)


@helper
def _put_number(events: Array, context: int, number: int, signed: bool) -> None:
    symbol, extra = symbol_of(abs(number))
    _put(events, context, symbol)
    sign = signed and number != 0
    _put_bits(events, abs(number) << sign | (number < 0), extra + sign)


@kernel
def write(
    model: Model,
    base: int,
    bounded: bool,
    wild: Array,
    switches: Array,
    hints: Array,
    differences: Array,
    contexts: Array,
    rows: Array,
    patches: Array,
    literals: Array,
    events: Array,
    counts: Array,
    flat: Array,
    lengths: Array,
) -> int:
    """Write each chunk's ids to `flat`, and tally its symbols in `counts`. Returns how many chunks fitted."""
    horizon, dims = len(model.bands), model.floors.shape[1]
    written = 0
    for chunk in range(len(rows)):
        events[0] = 0  # the number of events that follow
        _put(events, RANGE, WILD if wild[chunk] else WILD + 1)
        for switch in range(switches.shape[1]):
            previous = 0
            for step in range(horizon):
                _put(events, switch_context(hints[chunk, switch], step, previous), switches[chunk, switch, step])
                previous = switches[chunk, switch, step]
        last = before_last = 0
        for row in range(min(rows[chunk] + 1, horizon)):
            _put(events, row_context(model, row, last, before_last), row < rows[chunk])
            last, before_last = 0, last
            for place in range(row * dims, min(row + 1, rows[chunk]) * dims):
                _put_number(events, contexts[chunk, place], differences[chunk, place], True)
                last += abs(differences[chunk, place])
        if bounded or wild[chunk]:
            start = 0
            for place in range(patches.shape[1]):
                patch = patches[chunk, place]
                if patch:
                    _put(events, PATCH_MORE, 1)
                    _put_number(events, PATCH_GAP, place - start, False)
                    _put_number(events, PATCH_SIZE, 0 if patch == LITERAL else patch, True)
                    _put_bits(events, literals[chunk, place], 64 * (patch == LITERAL))
                    start = place + 1
            _put(events, PATCH_MORE, 0)
        for event in events[1 : events[0] + 1]:
            counts[event] += 1
        lengths[chunk] = _range_code(events[1 : events[0] + 1], model.bounds, base, flat[written:])
        if lengths[chunk] < 0:
            return chunk
        written += lengths[chunk]
    return len(rows)


@helper
def _range_code(events: Array, bounds: Array, base: int, digits: Array) -> int:
    """Write the fewest digits that spell `events` whatever follows them. Returns how many, or -1 without room.

    The start of the interval is summed into the last digit; carries wait until the end.
    """
    width, count = 1, 0
    if len(digits) < PROBABILITY_BITS * len(events) // (bit_length(base) - 1) + 64:
        return -1
    for event in events:
        while width < LEAST_RANGE:
            width, digits[count], count = width * base, 0, count + 1
        context, symbol = event // SYMBOLS, event % SYMBOLS
        share, low, high = width >> PROBABILITY_BITS, bounds[context, symbol], bounds[context, symbol + 1]
        digits[count - 1] += share * low
        width = width - share * low if high == 1 << PROBABILITY_BITS else share * (high - low)
    _carry(digits, count, base)
    # Round the interval's start up to the largest power of the base whose whole cell still lies inside it.
    cell, rest, dropped, rise = 1, 0, 0, 0
    while dropped < count - 1 and cell <= width // base:
        rest, cell = rest + cell * digits[count - 1 - dropped], cell * base
        if (cell - rest) % cell + cell > width:
            break
        dropped, rise = dropped + 1, rest > 0
    digits[count - 1 - dropped] += rise
    _carry(digits, count - dropped, base)
    return count - dropped


@helper
def _carry(digits: Array, count: int, base: int) -> None:
    for place in range(count - 1, 0, -1):
        digits[place - 1] += digits[place] // base
        digits[place] %= base
