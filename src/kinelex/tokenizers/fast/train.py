"""Fit a BPE vocabulary that loses no symbol.

Zero sits in the middle of Unicode's three-byte range, among the CJK letters. Every coefficient within `REACH` of it
can then be spelt from 78 base bytes, and the GPT-2 split keeps no ordinary neighbours apart.
"""

import numpy as np

from kinelex.base.arrays import Array, run_starts
from kinelex.tokenizers.compiled import helper, kernel

ZERO = 0x7020
REACH = ZERO - 0x800
_BYTES = np.r_[0x80:0xC0, 0xE0:0xEE]
BASE_SIZE = len(_BYTES)
_TABLE_SIZE = 4096
"""Merges stop at this many ids: pair counts are kept in a square table."""
_WALL = -1
_LETTERS = (0x4E00, 0xA000)


def train(coefficients: Array, vocab_size: int) -> tuple[Array, Array]:
    """Byte ids (256,) and merges (M, 3) for rows of rounded coefficients."""
    byte_ids = np.full(256, -1)
    byte_ids[_BYTES] = np.arange(BASE_SIZE)
    size, points = min(vocab_size, _TABLE_SIZE), coefficients + ZERO
    # First spell the commonest symbols as one token each; then merge only whole symbols.
    counts = np.bincount(points.ravel(), minlength=_LETTERS[1])
    letters = np.arange(*_LETTERS)[np.argsort(-counts[slice(*_LETTERS)], kind="stable")]
    common = letters[counts[letters] >= max(2, int(counts.sum() - counts.max())) / (8 * size)]
    tokens, merged = np.full(len(counts), _WALL, np.int16), dict[tuple[int, int], int]()
    for point in common.tolist():
        if BASE_SIZE + len(merged) + 2 > (size + BASE_SIZE) / 2 + 1:
            break
        first, second, third = byte_ids[list(chr(point).encode())].tolist()
        prefix = merged.setdefault((first, second), BASE_SIZE + len(merged))
        tokens[point] = merged.setdefault((prefix, third), BASE_SIZE + len(merged))
    flat = np.pad(tokens[points], ((0, 0), (0, 1)), constant_values=_WALL).ravel()
    starts = run_starts(flat)
    repeats = np.diff(starts, append=len(flat)).astype(np.int32)
    learned = _learn(flat[starts], repeats, BASE_SIZE + len(merged), size)
    spelling = np.array([(*pair, token) for pair, token in merged.items()], np.int32).reshape(-1, 3)
    return byte_ids, np.concatenate([spelling, learned])


def _learn(run_tokens: Array, run_repeats: Array, first_id: int, size: int) -> Array:
    """Merge the commonest pair again and again, in runs that walls cut into pieces."""
    walls = run_tokens == _WALL
    run_repeats[walls] = 1
    piece = np.cumsum(walls) - walls
    first_runs = np.append(0, np.flatnonzero(walls)[:-1] + 1)
    starts = (np.cumsum(run_repeats) - run_repeats)[first_runs]  # each piece has room to come apart into single tokens
    places = starts[piece] + np.arange(len(piece)) - first_runs[piece]
    tokens, repeats = np.empty(run_repeats.sum(), np.int16), np.empty(run_repeats.sum(), np.int32)
    tokens[places], repeats[places], stops = run_tokens, run_repeats, places[walls]
    holds = np.zeros((size, len(starts) // 8 + 1), np.uint8)  # a bit for each piece that may hold each token
    np.bitwise_or.at(holds, (run_tokens[~walls], piece[~walls] >> 3), (1 << (piece[~walls] & 7)).astype(np.uint8))
    pairs, merges = np.zeros((size, size), np.int32), list[tuple[int, int, int]]()
    scratch = np.empty((2, np.diff(starts, append=len(tokens)).max() + 2), np.int32)
    _merge_in(np.arange(len(starts)), starts, stops, tokens, repeats, pairs, holds[0], scratch, _WALL, _WALL, _WALL)
    bounds = pairs.max(1)  # no pair that starts with a token is commoner than its bound
    while (merged := first_id + len(merges)) < size and bounds.max() >= 2:
        left = int(bounds.argmax())
        right = int(pairs[left].argmax())
        if pairs[left, right] < bounds[left]:
            bounds[left] = pairs[left, right]
            continue
        merges.append((left, right, merged))
        pieces = np.flatnonzero(np.unpackbits(holds[left] & holds[right], bitorder="little"))
        _merge_in(pieces, starts, stops, tokens, repeats, pairs, holds[merged], scratch, left, right, merged)
        bounds = np.maximum(bounds, pairs[:, merged])
        bounds[merged] = pairs[merged].max()
    return np.array(merges, np.int32).reshape(-1, 3)


@kernel
def _merge_in(
    pieces: Array, starts: Array, stops: Array, tokens: Array, repeats: Array, pairs: Array, holds: Array,
    scratch: Array, left: int, right: int, merged: int,
) -> None:  # fmt: skip
    """Merge one pair in `pieces`, and keep the counts of `pairs` true. Without a pair, only count."""
    for piece in pieces:
        start, stop = starts[piece], stops[piece]
        if left != _WALL:
            count = _rewrite(tokens[start : stop + 1], repeats[start:stop], left, right, merged, scratch[0], scratch[1])
            if not count:
                continue
            _tally(pairs, tokens, repeats, start, stop, -1)
            for i in range(count):
                tokens[start + i], repeats[start + i] = scratch[0, i], scratch[1, i]
            stop = stops[piece] = start + count
            tokens[stop] = _WALL
            holds[piece >> 3] |= 1 << (piece & 7)
        _tally(pairs, tokens, repeats, start, stop, 1)


@helper
def _tally(pairs: Array, tokens: Array, repeats: Array, start: int, stop: int, sign: int) -> None:
    for i in range(start, stop):
        pairs[tokens[i], tokens[i]] += sign * (repeats[i] >> 1)
        if i + 1 < stop:
            pairs[tokens[i], tokens[i + 1]] += sign


@helper
def _rewrite(
    tokens: Array, repeats: Array, left: int, right: int, merged: int, new_tokens: Array, new_repeats: Array
) -> int:
    """One piece with the pair merged. Returns its number of runs, or 0 if the pair is not in it."""
    found = False
    for i in range(len(repeats)):
        found |= (tokens[i] == left) & (repeats[i] > 1 if left == right else tokens[i + 1] == right)
    if not found:
        return 0
    count = taken = 0
    for i in range(len(repeats)):
        kept, taken = repeats[i] - taken, 0
        if tokens[i] == left == right:
            runs = (merged, kept // 2), (left, kept % 2)
        else:
            taken = 1 if tokens[i] == left and tokens[i + 1] == right else 0
            runs = (np.int64(tokens[i]), kept - taken), (merged, taken)  # type: ignore[assignment]
        for token, repeat in runs:
            if repeat and count and new_tokens[count - 1] == token:
                new_repeats[count - 1] += repeat
            elif repeat:
                new_tokens[count], new_repeats[count] = token, repeat
                count += 1
    return count
