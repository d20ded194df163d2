"""Fit the remainder's transform, weights and probabilities."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kinelex.base.arrays import Array, spread_indices
from kinelex.tokenizers.cascade.linear import on_grid
from kinelex.tokenizers.cascade.precise import model
from kinelex.tokenizers.cascade.precise.model import BANDS, CONTEXTS, SPREAD, SYMBOLS, UNIT, WEIGHT_BITS
from kinelex.tokenizers.cascade.precise.remainder import EXTRA_BITS, Quantized, Remainder

MOST_SAMPLES = 6000
"""Each regression sees at most this many coefficients."""
RIDGE = 0.1
WINDOW_ROWS = 2
PRIOR = 20
"""Spread weights are drawn toward their start as if by this many samples."""
_SYMBOL_STARTS = np.append(0, np.cumsum(1 << EXTRA_BITS))


def untrained(residuals: Array, moving: Array, step: float) -> Remainder:
    """A remainder with its transform fitted to residuals (B, H, D), of which the columns `moving` are coded."""
    sample = residuals[spread_indices(len(residuals), 3000)][..., moving] / step
    horizon, dims = sample.shape[1:]
    curves = sample.transpose(0, 2, 1).reshape(-1, horizon)
    shapes = _axes(np.concatenate([curves, curves[:, ::-1]]), np.minimum.outer(*[np.arange(horizon) + horizon] * 2))
    table = shapes.T @ sample
    turns = [
        np.eye(dims),
        _axes(
            table[:, : max(2, horizon // 4)].reshape(len(table) * min(horizon, max(2, horizon // 4)), dims),
            np.eye(dims),
        ),
    ]
    turn = min(turns, key=lambda turn: np.log1p(4 * (table @ turn) ** 2).sum())
    mixes = np.zeros((dims, residuals.shape[2]))
    mixes[:, moving] = turn.T
    window = min(-(-WINDOW_ROWS * max(dims, 1) // 16) * 16, 256)
    weights = np.zeros((BANDS, dims, window), np.int32)
    floors = np.full((BANDS, dims), 1 << WEIGHT_BITS, np.int64)
    return Remainder(
        step,
        on_grid(shapes, 20),
        on_grid(mixes, 24),
        probabilities(np.zeros((CONTEXTS, SYMBOLS))),
        weights,
        weights,
        floors,
    )


def _axes(points: Array, prior: Array) -> Array:
    """Principal axes as columns, largest first. Large points are tamed, since they cost only their logarithm."""
    points = points / np.sqrt(4 + (points**2).sum(1, keepdims=True))
    return np.asarray(np.linalg.eigh(points.T @ points + 1e-6 * prior)[1][:, ::-1])


def refit_weights(remainder: Remainder, coefficients: Array, quantized: Quantized, *, means: bool) -> Remainder:
    """Regress each coefficient's mean, or else its spread, on the window before it."""
    (_, horizon, dims), window = coefficients.shape, remainder.means.shape[2]
    windows = (
        sliding_window_view(quantized.values if means else quantized.sizes, window, axis=1) if dims else coefficients
    )
    weights, floors = (remainder.means if means else remainder.spreads).copy(), remainder.floors.copy()
    coded = np.arange(horizon) < quantized.rows[:, None]
    for band in range(BANDS):
        chunks, rows = np.nonzero(coded & (remainder.model.bands == band))
        picked = spread_indices(len(rows), MOST_SAMPLES)
        chunks, rows = chunks[picked], rows[picked]
        for dim in range(dims if len(rows) else 0):
            places = rows * dims + dim
            features, sizes = windows[chunks, places].astype(np.float32), abs(quantized.differences[chunks, places])
            if means:
                weights[band, dim] = _fit_mean(features / UNIT, coefficients[chunks, rows, dim], sizes)
            else:
                weights[band, dim], floors[band, dim] = _fit_spread(features, sizes)
    return replace(remainder, means=weights) if means else replace(remainder, spreads=weights, floors=floors)


def _fit_mean(features: Array, targets: Array, misses: Array) -> Array:
    """Ridge regression, reweighted toward the least logarithm of the miss. Few samples shrink it more."""
    features = features.astype(np.float64)
    shrink = RIDGE * MOST_SAMPLES / len(targets)
    for _ in range(2):
        weighted = features / (misses**2 + 0.5 + 0.25 * np.median(misses) ** 2)[:, None]
        gram = weighted.T @ features
        weights = np.linalg.solve(gram + np.diag(shrink * np.diag(gram) + 1e-3 * len(targets)), weighted.T @ targets)
        misses = abs(targets - features @ weights)
    return np.asarray(np.rint(weights.clip(-4, 4) * (1 << WEIGHT_BITS)))


def _fit_spread(features: Array, sizes: Array) -> tuple[Array, int]:
    """Non-negative weights under which `sizes` are likeliest as geometric variables, by multiplicative updates."""
    features, sizes = np.column_stack([features, np.ones(len(sizes), np.float32)]), sizes.astype(np.float32)
    usual = features.mean(0)
    weights = ((sizes.mean() + 1e-3) / (usual + 0.1) * (usual > 0) / np.count_nonzero(usual)).astype(np.float32)
    weights[-1] += 0.1 * sizes.mean()
    for _ in range(12):
        spread = features @ weights + 0.01
        up, down = (
            np.stack([sizes / (spread * (spread + 1)), 1 / (spread + 1)]) @ features
            + PRIOR * usual / (sizes.mean() + 1)
            + 1e-9
        )
        weights *= (up / down) ** 1.5
    fixed = np.rint(weights.astype(np.float64) * (1 << WEIGHT_BITS))
    return fixed[:-1].clip(0, 1 << 20), int(fixed[-1])


def probabilities(counts: Array) -> Array:
    """Cumulative probabilities (CONTEXTS, SYMBOLS + 1), smoothed toward a prior. No possible symbol gets zero."""
    prior = np.zeros((CONTEXTS, SYMBOLS))
    prior[:SPREAD, :2] = 0.5
    classes = np.arange(model.SPREADS)
    extra = np.maximum(classes // 4 - 1, 0)
    spreads = (classes - 4 * extra + 0.5) * 2.0**extra / 64
    for context, spread in [(model.PATCH_GAP, 100), (model.PATCH_SIZE, 1), *enumerate(spreads, SPREAD)]:
        prior[context] = -np.diff((1 + _SYMBOL_STARTS / (4 * spread + 0.1)) ** -5.0)
    possible = prior > 0
    strength = np.where(np.arange(CONTEXTS) < SPREAD, 2, 100)[:, None]
    shares = counts + strength * prior / prior.sum(1, keepdims=True)
    shares[model.COIN], shares[model.RANGE] = prior[model.COIN], 0
    shares[model.RANGE, [model.WILD - 1, model.WILD + 1]] = 1e-4, 1
    shares[model.PATCH_SIZE, 0], possible[model.RANGE, model.WILD + 1] = 0, True
    total = 1 << model.PROBABILITY_BITS
    frequencies = (shares / shares.sum(1, keepdims=True) * (total - SYMBOLS)).astype(np.int64) + possible
    frequencies[np.arange(CONTEXTS), frequencies.argmax(1)] += total - frequencies.sum(1)
    return np.pad(frequencies.cumsum(1), ((0, 0), (1, 0))).astype(np.int32)


def bits(counts: Array) -> float:
    """What the counted symbols would cost under probabilities fitted to them."""
    frequencies = np.maximum(np.diff(probabilities(counts)), 1)
    return float((counts * (model.PROBABILITY_BITS - np.log2(frequencies))).sum())
