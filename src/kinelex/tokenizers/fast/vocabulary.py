"""A byte-level BPE vocabulary, laid out as the integer tables that the kernels read."""

import unicodedata
from functools import cached_property

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError
from kinelex.tokenizers.fast import bpe, utf8

_WHITE_SPACE = {*range(9, 14), 0x85}


class Vocabulary:
    """`byte_ids` (256,) gives each byte's id, or -1. `merges` (M, 3) lists left, right and merged ids, by rank."""

    def __init__(self, byte_ids: Array, merges: Array, size: int) -> None:
        self.byte_ids, self.merges, self.size = byte_ids.astype(np.int32), merges.astype(np.int32), size
        self.spellings = [b""] * size
        for byte, token in enumerate(byte_ids.tolist()):
            if token >= 0:
                self.spellings[token] = bytes([byte])
        for left, right, merged in merges.tolist():
            spelling = self.spellings[left] + self.spellings[right]
            if (
                not self.spellings[left]
                or not self.spellings[right]
                or self.spellings[merged]
                or len(spelling) > 1 << 16
            ):
                raise KinelexError(
                    f"The merge of ids {left} and {right} is repeated, too long or ahead of its parts. "
                    "Refit the vocabulary."
                )
            self.spellings[merged] = spelling
        self._symbols = np.zeros((0, 2), np.int32)

    @cached_property
    def ranks(self) -> Array:
        return bpe.rank_table(self.merges)

    @cached_property
    def expansions(self) -> tuple[Array, Array, Array]:
        """Each token as code points, end to end with their offsets; as bytes where it is not whole symbols."""
        whole = [_whole(spelling) for spelling in self.spellings]
        parts = [list(map(ord, text)) if text else list(raw) for text, raw in zip(whole, self.spellings, strict=True)]
        values = np.array([value for part in parts for value in part], dtype=np.int32)
        return values, np.cumsum([0, *map(len, parts)]), np.array([bool(text) for text in whole])

    @cached_property
    def transitions(self) -> tuple[Array, Array]:
        """The UTF-8 state after each token from each state, (states, size); and the symbols that each token starts."""
        after = np.full((utf8.STATES, self.size), utf8.INVALID, np.int8)
        steps = utf8.NEXT.tolist()
        for token, spelling in enumerate(self.spellings):
            for start in range(utf8.STATES) if spelling else ():
                state = start
                for byte in spelling:
                    if (state := steps[state][byte]) == utf8.INVALID:
                        break
                after[start, token] = state
        return after, np.array([sum(not _continues(byte) for byte in spelling) for spelling in self.spellings])

    def symbols(self, highest: int) -> Array:
        """For each code point up to `highest`: its class in the GPT-2 split, and its token if it may skip its bytes."""
        if highest >= len(self._symbols):
            table = np.array([(_kind(point), -1) for point in range(min(highest + 2048, 0x110000))], np.int32)
            for point, token in self._shortcuts.items():
                if point < len(table):
                    table[point, 1] = token
            self._symbols = table
        return self._symbols

    @cached_property
    def _shortcuts(self) -> dict[int, int]:
        """The symbols that are sure to become one token before any of their bytes can join a neighbour."""
        hazards = [len(self.merges)] * 256
        shortcuts = {byte: token for byte, token in enumerate(self.byte_ids[:128].tolist()) if token >= 0}
        for rank, (left, right, merged) in enumerate(self.merges.tolist()):
            first, second, both = (self.spellings[token] for token in (left, right, merged))
            if len(text := _whole(both)) == 1 and rank < min(hazards[byte] for byte in both):
                shortcuts[ord(text)] = merged
            if all(map(_continues, first)):
                hazards[first[-1]] = min(hazards[first[-1]], rank)
            if second[0] >= 0xC0 and not second.decode(errors="ignore"):
                hazards[second[0]] = min(hazards[second[0]], rank)
        return shortcuts


def _continues(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def _whole(spelling: bytes) -> str:
    """The symbols that `spelling` holds, or nothing if it begins or ends inside one."""
    text = spelling.decode(errors="ignore")
    return text if len(text.encode()) == len(spelling) else ""


def _kind(point: int) -> int:
    category = unicodedata.category(chr(point))[0]
    return (
        bpe.SPACE
        if point in _WHITE_SPACE
        else {"L": bpe.LETTER, "N": bpe.DIGIT, "Z": bpe.SPACE}.get(category, bpe.OTHER)
    )
