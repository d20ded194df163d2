"""FAST+ encode and decode against the published method, with identical ids and one thread each."""

import os

from threadpoolctl import threadpool_limits

import kinelex
from benchmarks.baseline import PublishedFast
from benchmarks.protocol import DATASETS, SHARED, best_times, print_row, protocol_chunks


def measure(name):
    folder = SHARED / "compat" / "fast_plus"
    chunks = protocol_chunks(name)[1]
    _, horizon, dims = chunks.shape
    peer, ours = PublishedFast.load(folder), kinelex.load_tokenizer(folder, horizon=horizon, dims=dims)
    rows, tokens = peer.encode(chunks), ours.encode(chunks)
    assert tokens.tolist() == rows
    one = slice(len(rows) // 2, len(rows) // 2 + 1)
    pairs = [
        (best_times(lambda: peer.encode(chunks), lambda: ours.encode(chunks)), len(rows)),
        (best_times(lambda: peer.decode(rows, horizon, dims), lambda: ours.decode(tokens)), len(rows)),
        (best_times(lambda: peer.encode(chunks[one]), lambda: ours.encode(chunks[one]), calls=200), 1),
        (best_times(lambda: peer.decode(rows[one], horizon, dims), lambda: ours.decode(rows[one]), calls=200), 1),
    ]
    cells = (f"{a / n * 1e6:.0f} / {b / n * 1e6:.1f} µs, **{a / b:.1f}x**" for (a, b), n in pairs)
    print_row(f"`{name}` {horizon} x {dims}", *cells)


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    threadpool_limits(1)
    print_row("Published / Kinelex", "Encode, batch", "Decode, batch", "Encode, one", "Decode, one", header=True)
    for name in DATASETS:
        measure(name)
