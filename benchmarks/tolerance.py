"""Length at a largest error, against a rewrite of ActionCodec2's method: `python -m benchmarks.tolerance`."""

import numpy as np
from tokenizers import Tokenizer, models, trainers

import kinelex
from benchmarks.protocol import ARMS, arm, print_row, protocol_scaling
from kinelex.base.arrays import spread_indices

TOLERANCES = 0.02, 0.005
"""In half ranges. At the first, the peer's RMS error is about FAST's."""
VOCABULARY = 1024
LARGEST = 8
"""A larger increment is one symbol, and one more id for its size."""
AXIS_SHARES = 0.0, 0.25, 0.5, 0.75
"""The shares of the merges to spend across axes. The peer gets whichever is best on the held-out chunks."""
FIT_CHUNKS, FIT_STEPS, HELD_CHUNKS = 2500, 6000, 1000
MERGED = -1
FIRST_CHARACTER = 0x4E00


def increments(chunks, tolerance, order):
    """Each step's change on a grid of twice the tolerance, from where the decoder stands; or the change of that."""
    levels = np.rint(chunks / (2 * tolerance)).astype(int)
    return np.diff(np.pad(levels, ((0, 0), (order, 0), (0, 0))), order, axis=1)


def merge_across_axes(steps, left, right, new):
    """In each of `steps` (N, D) that holds both symbols, put `new` for the first and strike the second."""
    both = ((steps == left).any(1) & (steps == right).any(1))[:, None]
    steps[both & (steps == left)] = new
    steps[both & (steps == right)] = MERGED


def axis_merges(steps, first_id, count):
    """The commonest pairs of symbols within a step, one after another, whichever axes they are on."""
    steps, weights = np.unique(steps, axis=0, return_counts=True)
    earlier, later = np.triu_indices(steps.shape[1], 1)
    for new in range(first_id, first_id + count):
        rows, pairs = np.nonzero((steps[:, earlier] != MERGED) & (steps[:, later] != MERGED))
        if not len(rows):
            return
        codes = steps[rows, earlier[pairs]] * new + steps[rows, later[pairs]]
        left, right = divmod(np.bincount(codes, weights[rows]).argmax(), new)
        merge_across_axes(steps, left, right, new)
        yield left, right, new


def peer_length(train, held, tolerance, order):
    """Mean ids a held-out chunk, with merges across axes and then across steps."""
    dims = train.shape[2]
    train, held = (increments(part, tolerance, order) for part in (train[spread_indices(len(train), FIT_CHUNKS)], held))
    sizes = np.mean((abs(held) > LARGEST).sum((1, 2)))
    both = np.concatenate([train, held]).clip(-LARGEST - 1, LARGEST + 1) * dims + np.arange(dims)
    alphabet, symbols = np.unique(both, return_inverse=True)
    steps = symbols.reshape(-1, dims)
    free = VOCABULARY - len(alphabet)
    sample = steps[spread_indices(train[..., 0].size, FIT_STEPS)]
    merges, lengths, done = list(axis_merges(sample, len(alphabet), int(free * max(AXIS_SHARES)))), [], 0
    for share in AXIS_SHARES:
        for merge in merges[done : int(share * free)]:
            merge_across_axes(steps, *merge)
            done += 1
        texts = ["".join(map(chr, FIRST_CHARACTER + row[row != MERGED])) for row in steps.reshape(len(both), -1)]
        known = [chr(FIRST_CHARACTER + symbol) for symbol in range(len(alphabet) + done)]
        bpe = Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, initial_alphabet=known, show_progress=False)
        bpe.train_from_iterator(texts[: len(train)], trainer)
        lengths.append(np.mean([len(bpe.encode(text).ids) for text in texts[len(train) :]]))
    return min(lengths) + sizes


def relative_chunks(name):
    """Training and held-out chunks, less the action before each."""
    train, held = arm(name).split()
    scaled = protocol_scaling(train)
    train, held = (scaled(np.asarray(part.chunks(part.default_horizon() + 1))) for part in (train, held))
    held = held[spread_indices(len(held), HELD_CHUNKS)]
    return train[:, 1:] - train[:, :1], held[:, 1:] - held[:, :1]


def compare(train, held, tolerance):
    """The peer's length, in the better of its two orders, and cascade's."""
    cascade = kinelex.fit_tokenizer("cascade", train, normalize="none", tolerance=tolerance)
    assert abs(cascade.errors(held)).max() <= tolerance
    return min(peer_length(train, held, tolerance, order) for order in (1, 2)), cascade.encode(held).lengths.mean()


if __name__ == "__main__":
    print_row("Data", *(f"Tolerance {tolerance}" for tolerance in TOLERANCES), header=True)
    lengths = []
    for name in ARMS:
        chunks = relative_chunks(name)
        lengths.append([compare(*chunks, tolerance) for tolerance in TOLERANCES])
        print_row(f"`{name}`", *(f"{theirs:.1f} / {ours:.1f}" for theirs, ours in lengths[-1]))
    print_row("Geometric mean", *(f"{theirs / ours:.2f}x" for theirs, ours in np.exp(np.log(lengths).mean(0))))
