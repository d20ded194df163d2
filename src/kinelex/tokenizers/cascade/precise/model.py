"""The remainder's probability model. Everything in it is a whole number, so every machine decodes alike.

The remainder is a table of coefficients, read row by row from slow to fast motion. Each coefficient's mean and spread
are weighted sums over a window of those before it; the spread picks the context in which its difference is coded.
"""

from typing import NamedTuple

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.compiled import helper

PROBABILITY_BITS = 24
WEIGHT_BITS = 12
UNIT = 16
"""Coefficients are held in sixteenths of a step."""
LARGEST = 1 << 21
"""No coefficient is larger than this many steps."""

SYMBOLS = 88
"""Numbers below 8 are their own symbol. Larger ones share four symbols an octave, and add plain bits."""
BAND_STARTS = np.array([0, 1, 2, 3, 4, 6, 9, 13, 20])
"""Rows share their weights in bands."""
BANDS, ACTIVITIES, SPREADS = len(BAND_STARTS), 12, 124

# Contexts: each is one row of the table of probabilities.
COIN, RANGE, PATCH_MORE, PATCH_GAP, PATCH_SIZE, SWITCH = range(6)
ROW = SWITCH + 48
SPREAD = ROW + BANDS * ACTIVITIES
CONTEXTS = SPREAD + SPREADS
WILD = 1
"""The symbol in context RANGE for a chunk that leaves the familiar range. It lies between two that do not."""


class Model(NamedTuple):
    bounds: Array
    """(CONTEXTS, SYMBOLS + 1): cumulative probabilities."""
    means: Array
    spreads: Array
    """Each (BANDS, dims, window): weights on the window's values, and on its magnitudes."""
    floors: Array
    """(BANDS, dims): the spread when the window is quiet."""
    bands: Array
    """(H,): each row's band."""


@helper
def bit_length(number: int) -> int:
    length = 0
    for shift in (16, 8, 4, 2, 1):
        large = (number >> length + shift) > 0
        length += shift * large
    return length + 1


@helper
def symbol_of(number: int) -> tuple[int, int]:
    """A number's symbol, and how many plain bits follow it."""
    if number < 8:
        return number, 0
    extra = bit_length(number) - 3
    return 4 * extra + (number >> extra), extra


@helper
def predict(model: Model, values: Array, sizes: Array, row: int, dim: int) -> tuple[int, int]:
    """A coefficient's mean and its context. `values` and `sizes` begin with one window of zeros."""
    band, first = model.bands[row], np.uint64(row * model.floors.shape[1] + dim)
    mean_weights, spread_weights = model.means[band, dim], model.spreads[band, dim]
    mean = spread = 0
    for i in range(len(mean_weights)):
        mean += np.int64(mean_weights[i]) * values[first + np.uint64(i)]
        spread += np.int64(spread_weights[i]) * sizes[first + np.uint64(i)]
    mean = max(-LARGEST * UNIT, min(LARGEST * UNIT, (mean + (1 << WEIGHT_BITS - 1)) >> WEIGHT_BITS))
    spread = min((spread + model.floors[band, dim]) >> (WEIGHT_BITS - 6), 1 << 30)
    extra = max(bit_length(spread) - 3, 0)
    return mean, SPREAD + 4 * extra + (spread >> extra)


@helper
def record(values: Array, sizes: Array, place: int, mean: int, difference: int) -> None:
    values[place] = max(-2 * LARGEST * UNIT, min(2 * LARGEST * UNIT, mean + difference * UNIT))
    sizes[place] = min(abs(difference), LARGEST)


@helper
def row_context(model: Model, row: int, last: int, before_last: int) -> int:
    """The context of "another row follows", given the summed magnitudes of the two rows before."""
    activity = 2 * last + before_last
    level = activity if activity < 4 else min(bit_length(activity) + 1, ACTIVITIES - 1)
    return ROW + ACTIVITIES * int(model.bands[row]) + level


@helper
def switch_context(hints: Array, step: int, previous: int) -> int:
    """The context of one step of a two-level dimension, given the stages' hints (0 to 7) for it."""
    if step == 0:
        return SWITCH + 40 + int(hints[0])
    change = hints[min(step + 1, len(hints) - 1)] - hints[step - 1]
    toward, wanted = (-change, 7 - hints[step]) if previous else (change, hints[step])
    return int(SWITCH + 16 * previous + 2 * wanted + (toward > 0))
