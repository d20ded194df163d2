"""Choose an id from a model's scores by where the points lie: at the centre of a mode, and never between two.

A draw carries all the spread of the model's belief into the action, and the likeliest id hangs on one noisy score.
"""

import numpy as np
from scipy.spatial.distance import cdist

from kinelex.base.arrays import Array
from kinelex.tokenizers.cascade.codebook import Codebook

PLAUSIBLE = 0.5
"""An id is plausible if it has this share of the probability that a drawn id has on average."""
PROBES = 8
"""Several modes are told apart from this many ids, spread evenly through the probability."""
NEIGHBOURHOODS = np.array([0.5, 0.25, 0.125])
"""The shares of the probability around a probe whose mean is tried, in this order."""
NEGLIGIBLE = 0.02
"""Of an even share of the probability."""
RULED_OUT = -1e4


def settle(book: Codebook, logits: Array) -> Array:
    """Logits (B, V) that put each mode's probability on the id nearest to its mean."""
    logits = logits - logits.max(1, keepdims=True)
    chances = np.exp(logits)
    chances /= chances.sum(1, keepdims=True)
    rows = np.arange(len(chances))
    means = book.nearest(chances @ book.points)
    single = chances[rows, means] >= PLAUSIBLE * np.sum(chances**2, 1)
    settled: Array = logits + RULED_OUT
    settled[rows[single], means[single]] = 0
    for row in rows[~single]:
        ids, votes = np.unique(_modes(book, chances[row]), return_counts=True)
        settled[row, ids] = np.log(votes / PROBES)
    return settled


def _modes(book: Codebook, chances: Array) -> Array:
    """(PROBES,): around each probe, the mean of the widest neighbourhood in which that mean is plausible."""
    ids = np.flatnonzero(chances > NEGLIGIBLE / len(chances))
    points, shares = book.points[ids], chances[ids]
    probes = _probes(points, shares)
    outward = np.argsort(cdist(points[probes], points), 1, kind="stable")  # (PROBES, N)
    near = shares[outward]
    before = near.cumsum(1) - near
    weights = near[:, None] * (before[:, None] < NEIGHBOURHOODS[:, None])  # (PROBES, neighbourhoods, N)
    totals = weights.sum(2)
    means = book.nearest(weights @ points[outward] / totals[..., None])
    plausible = chances[means] >= PLAUSIBLE * np.sum(weights**2, 2) / totals
    return np.where(plausible.any(1), means[np.arange(PROBES), plausible.argmax(1)], ids[probes])


def _probes(points: Array, shares: Array) -> Array:
    """The rows at even quantiles of `shares`, along the coordinate in which `points` spread most."""
    shares = shares / shares.sum()
    widest = (shares @ (points - shares @ points) ** 2).argmax()
    along = np.argsort(points[:, widest], kind="stable")
    return np.asarray(along[np.searchsorted(shares[along].cumsum(), (np.arange(PROBES) + 0.5) / PROBES)])
