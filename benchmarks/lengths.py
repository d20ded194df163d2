"""Tokens at matched error, largest error, damage from one wrong token, and speed, over the protocol's datasets."""

import time

import numpy as np

import kinelex
from benchmarks.baseline import PublishedFast
from benchmarks.protocol import DATASETS, SHARED, best_times, print_row, protocol_chunks
from kinelex.analysis.representations import Yardstick, damage


def rms(errors):
    return float(np.sqrt(np.mean(errors**2)))


def measure(name):
    """Prints one dataset's rows, and returns how many times shorter cascade is than the two refitted FASTs."""
    train, held = protocol_chunks(name)
    _, horizon, dims = held.shape
    began, peer = time.perf_counter(), PublishedFast.fit(train)
    fitting, rows = time.perf_counter() - began, peer.encode(held)
    stick = Yardstick(held, kinelex.ActionSpace.named(dims), np.ones(dims), 1)

    def fit(kind, **options):
        return lambda: kinelex.fit_tokenizer(kind, train, normalize="none", **options)

    target = rms(fit("fast")().errors(held))  # the published fit's own, but for the chunks that it corrupts
    speeds = best_times(lambda: peer.encode(held), lambda: peer.decode(rows, horizon, dims), rounds=1)
    lengths = {"published": np.mean([len(row) for row in rows])}
    corrupt = np.mean(np.sqrt(np.mean((peer.decode(rows, horizon, dims) - held) ** 2, axis=(1, 2))) > 0.05)
    times = (f"{seconds / len(held) * 1e6:.1f}" for seconds in speeds)
    print_row(
        f"**`{name}`** FAST as published",
        f"{lengths['published']:.1f}",
        f"{corrupt:.0%} corrupt",
        "",
        "",
        "",
        "",
        f"{fitting:.1f}",
        *times,
    )
    candidates = {
        "cascade": fit("cascade", rmse=target),
        "cascade, no precision": fit("cascade"),
        **{f"fast, scale {scale}": fit("fast", scale=scale) for scale in (5, 10, 20)},
        "FAST+": lambda: kinelex.load_tokenizer(SHARED / "compat/fast_plus", horizon=horizon, dims=dims),
        "bspline": fit("bspline", rmse=target, vocab_size=1024),
        "bins": fit("bins", rmse=target, vocab_size=1024),
    }
    for label, make in candidates.items():
        began, tokenizer = time.perf_counter(), make()
        fitting, tokens = time.perf_counter() - began, tokenizer.encode(held)
        errors, lengths[label] = tokenizer.decode(tokens) - held, tokens.lengths.mean()
        assert label != "cascade" or rms(errors) <= target
        harms = [damage(tokenizer, tokens, stick, int(share * np.median(tokens.lengths))) for share in (0, 0.5, 0.9)]
        anywhere = damage(tokenizer, tokens, stick)
        speeds = best_times(lambda t=tokenizer: t.encode(held), lambda t=tokenizer, ids=tokens: t.decode(ids), rounds=2)
        by_place = " / ".join("-" if harm.relative_rmse is None else f"{harm.relative_rmse:.2f}" for harm in harms)
        cells = (
            f"{lengths[label]:.1f}",
            f"{rms(errors):.4f}",
            f"{abs(errors).max():.2f}",
            f"{anywhere.relative_rmse:.2f}",
            by_place,
        )
        print_row(
            label,
            *cells,
            f"{anywhere.undecodable_share:.0%}",
            f"{fitting:.1f}",
            *(f"{s / len(held) * 1e6:.1f}" for s in speeds),
        )
    return lengths["published"] / lengths["cascade"], lengths["fast, scale 10"] / lengths["cascade"]


if __name__ == "__main__":
    columns = (
        "Tokens",
        "RMSE",
        "Largest",
        "Wrong token",
        "First / middle / late",
        "Breaks",
        "Fit, s",
        "Encode, µs",
        "Decode, µs",
    )
    print_row("", *columns, header=True)
    ratios = np.exp(np.log([measure(name) for name in DATASETS]).mean(0))
    print(f"\ncascade is {ratios[0]:.2f}x shorter than FAST as published, and {ratios[1]:.2f}x shorter than `fast`.")
