"""Byte-pair encoding on integer arrays, with the ids of the published string pipeline.

A chunk is mostly one long run of zeros, so a sequence is a linked list of (token, repeat count) nodes. Equal neighbours
always share a node; then the pairs of one rank never overlap, and can be merged in any order from a bucket per rank.
"""

import numpy as np

from kinelex.base.arrays import Array
from kinelex.tokenizers.compiled import helper, kernel

LETTER, DIGIT, OTHER, SPACE = range(4)
_WALL = 1 << 24
"""A token that merges with nothing. It stands at both ends, and between the pieces of the GPT-2 split."""
_TOKEN, _COUNT, _BEFORE, _AFTER = range(4)
_SHARED_SYMBOLS = 16_384
"""Rows share one list up to this size: fuller buckets mean fewer mispredicted branches."""
_APOSTROPHE, _BLANK = b"' "
_SHORT_ENDINGS = tuple(b"stmd")
_LONG_ENDINGS = tuple(first << 32 | second for first, second in (b"re", b"ve", b"ll"))


def rank_table(merges: Array) -> Array:
    """An open-addressed hash table from a pair of ids to its rank."""
    table = np.full(1 << (16 * len(merges) + 1).bit_length(), -1, np.int64)
    _fill(table, merges)
    return table


@helper
def _slot(key: int, size: int) -> int:
    return (key * 0x2545F4914F6CDD1D >> 36) & (size - 1)


@kernel
def _fill(table: Array, merges: Array) -> None:
    for rank in range(len(merges)):
        key = int(merges[rank, 0] << 20 | merges[rank, 1])
        slot = _slot(key, len(table))
        while table[slot] >= 0:
            slot = (slot + 1) & (len(table) - 1)
        table[slot] = key << 20 | rank


@helper
def _rank(table: Array, left: int, right: int) -> int:
    if left == _WALL or right == _WALL:
        return -1
    key = left << 20 | right
    slot = _slot(key, len(table))
    while table[slot] >= 0 and table[slot] >> 20 != key:
        slot = (slot + 1) & (len(table) - 1)
    return -1 if table[slot] < 0 else int(table[slot]) & 0xFFFFF


@helper
def _piece_end(points: Array, i: int, symbols: Array) -> int:
    """Where the piece of the GPT-2 split that starts at `i` ends."""
    size = len(points)
    if points[i] == _APOSTROPHE and i + 1 < size:
        second, third = points[i + 1], points[i + 2] if i + 2 < size else 0
        if second in _SHORT_ENDINGS:
            return i + 2
        if np.int64(second) << 32 | third in _LONG_ENDINGS:
            return i + 3
    end = i + 1 if points[i] == _BLANK and i + 1 < size and symbols[points[i + 1], 0] != SPACE else i
    kind = symbols[points[end], 0]
    while end < size and symbols[np.uint32(points[np.uint32(end)]), 0] == kind:
        end += 1
    return end - 1 if kind == SPACE and end < size and end - i > 1 else end


@helper
def _append(nodes: Array, used: int, token: int, count: int) -> int:
    if used and nodes[used - 1, _TOKEN] == token:
        nodes[used - 1, _COUNT] += count
        return used
    nodes[used, _TOKEN], nodes[used, _COUNT], nodes[used, _BEFORE], nodes[used, _AFTER] = (
        token,
        count,
        used - 1,
        used + 1,
    )
    return used + 1


@helper
def _spell(points: Array, symbols: Array, byte_ids: Array, nodes: Array, used: int) -> int:
    """Append one row of code points. Returns the nodes now used, or minus one minus the place of a lost symbol."""
    i = 0
    while i < len(points):
        end = _piece_end(points, i, symbols)
        while i < end:
            point, start = points[i], i
            i += 1
            if symbols[point, 1] >= 0:
                while i < end and points[np.uint32(i)] == point:
                    i += 1
                used = _append(nodes, used, symbols[point, 1], i - start)
                continue
            tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
            for k in range(tail, -1, -1):
                lead = point if tail == 0 else (0xFF80 >> tail) & 0xFF | point >> 6 * k
                token = byte_ids[lead if k == tail else 0x80 | (point >> 6 * k) & 0x3F]
                if token < 0 or 0xD800 <= point < 0xE000:
                    return -1 - start
                used = _append(nodes, used, token, 1)
        used = _append(nodes, used, _WALL, 1)
    return int(used)


@helper
def _unlink(nodes: Array, node: int) -> None:
    before, after = nodes[node, _BEFORE], nodes[node, _AFTER]
    nodes[before, _AFTER], nodes[after, _BEFORE], nodes[node, _COUNT] = after, before, 0


@helper
def _offer(rank: int, node: int, heads: Array, waiting: Array, entries: Array, used: int) -> int:
    """File the pair that starts at `node` under its rank, if it has one."""
    if rank < 0:
        return used
    entries[used, 0], entries[used, 1], heads[rank] = node, heads[rank], used
    waiting[rank >> 5] |= 1 << (rank & 31)
    return used + 1


@helper
def _merge(nodes: Array, used: int, merges: Array, table: Array, heads: Array, waiting: Array, entries: Array) -> None:
    filed = 1  # entry 0 ends each list
    for node in range(1, used - 1):
        token = nodes[node, _TOKEN]
        filed = _offer(_rank(table, token, nodes[node + 1, _TOKEN]), node, heads, waiting, entries, filed)
        if nodes[node, _COUNT] > 1:
            filed = _offer(_rank(table, token, token), node, heads, waiting, entries, filed)
    for word in range(len(waiting)):  # a merge only ever makes pairs of a later rank
        while waiting[word]:
            lowest = waiting[word] & -waiting[word]
            waiting[word] ^= lowest
            rank = 32 * word + _BIT_PLACES[(lowest * 0x077CB531 & 0xFFFFFFFF) >> 27]
            left, right, merged = merges[rank, 0], merges[rank, 1], merges[rank, 2]
            entry, heads[rank] = heads[rank], 0
            while entry:
                first, entry = entries[entry, 0], entries[entry, 1]
                second = first if left == right else nodes[first, _AFTER]
                count = nodes[first, _COUNT] // 2 if left == right else min(nodes[first, _COUNT], 1)
                if not count or nodes[second, _TOKEN] != right:
                    continue
                nodes[first, _COUNT] -= count
                nodes[second, _COUNT] -= count
                new, before, used = used, nodes[second, _BEFORE], used + 1
                nodes[new, _TOKEN], nodes[new, _COUNT], nodes[new, _BEFORE], nodes[new, _AFTER] = (
                    merged,
                    count,
                    before,
                    second,
                )
                nodes[before, _AFTER] = nodes[second, _BEFORE] = new
                if not nodes[second, _COUNT]:
                    _unlink(nodes, second)
                if first != second and not nodes[first, _COUNT]:
                    _unlink(nodes, first)
                for side in (_BEFORE, _AFTER):
                    neighbour = nodes[new, side]
                    if nodes[neighbour, _TOKEN] == merged:
                        nodes[new, _COUNT] += nodes[neighbour, _COUNT]
                        _unlink(nodes, neighbour)
                before, after = nodes[new, _BEFORE], nodes[new, _AFTER]
                filed = _offer(_rank(table, nodes[before, _TOKEN], merged), before, heads, waiting, entries, filed)
                filed = _offer(_rank(table, merged, nodes[after, _TOKEN]), new, heads, waiting, entries, filed)
                if nodes[new, _COUNT] > 1:
                    filed = _offer(_rank(table, merged, merged), new, heads, waiting, entries, filed)


_BIT_PLACES = np.argsort([(0x077CB531 << place & 0xFFFFFFFF) >> 27 for place in range(32)])  # a de Bruijn sequence


def encode(points: Array, symbols: Array, byte_ids: Array, merges: Array, table: Array) -> tuple[Array, Array, int]:
    """Rows of code points to their ids end to end, their lengths, and the flat place of a lost symbol or -1."""
    together = max(1, min(len(points), _SHARED_SYMBOLS // points.shape[1], 64))
    most = 5 * together * points.shape[1] + 2
    nodes, entries = np.empty((2 * most, 4), np.int32), np.empty((5 * most, 2), np.int32)
    heads, waiting = np.zeros(len(merges), np.int32), np.zeros(len(merges) // 32 + 1, np.int64)
    flat, lengths = np.empty(4 * points.size, np.int32), np.empty(len(points), np.int64)
    return (
        flat,
        lengths,
        _encode(points, together, symbols, byte_ids, merges, table, nodes, heads, waiting, entries, flat, lengths),
    )


@kernel
def _encode(
    points: Array, together: int, symbols: Array, byte_ids: Array, merges: Array, table: Array,
    nodes: Array, heads: Array, waiting: Array, entries: Array, flat: Array, lengths: Array,
) -> int:  # fmt: skip
    written = 0
    for first in range(0, len(points), together):
        rows = range(first, min(first + together, len(points)))
        used = _append(nodes, 0, _WALL, 1)
        for row in rows:
            used = _spell(points[row], symbols, byte_ids, nodes, used)
            if used < 0:
                return int(row * points.shape[1] - 1 - used)
            lengths[row] = used - 1  # for now, the wall that ends the row
        _merge(nodes, used, merges, table, heads, waiting, entries)
        node = 0
        for row in rows:
            start = written
            while node != lengths[row]:
                node = nodes[node, _AFTER]
                for _ in range(nodes[node, _COUNT] if nodes[node, _TOKEN] != _WALL else 0):
                    flat[written] = nodes[node, _TOKEN]
                    written += 1
            lengths[row] = written - start
    return -1
