"""Make a binding: from a robot's chunks, or from its normaliser alone."""

import numpy as np

from kinelex.actions import Normalizer
from kinelex.base.arrays import Array, spread_indices
from kinelex.tokenizers.base import Request
from kinelex.tokenizers.cascade.binding import DITHER, Binding
from kinelex.tokenizers.cascade.codebook import RANK, Codebook
from kinelex.tokenizers.cascade.linear import on_grid, principal_directions

FIT_CHUNKS = 5000
MARGIN = 0.25
"""The familiar range is the fitted one, widened by this share on each side."""
LATE_WEIGHT = 0.25
"""An error counts this much late in a chunk, where the next chunk has usually taken over."""
ERROR_SHARE = 0.25
"""Ids are added until the error is this share of that of holding each chunk's first step."""
LEAST_LENGTH, MOST_LENGTH = 4, 32
SPREAD_BITS, DIRECTION_BITS = 14, 18

# What is assumed of a robot without data, in half ranges. Ids that were written under it hang on these numbers.
PRIOR_SPREADS = 0.4, 0.16, 0.064
"""Of each dimension's level, slope and curvature."""
PRIOR_LEFT = 0.3
"""The share of a spread that one id leaves."""
PRIOR_ERROR = 0.03
PRIOR_RANGE = 3.0


def step_weights(horizon: int) -> Array:
    """(H,): 1 over the first half of a chunk, and then falling to `LATE_WEIGHT`."""
    return on_grid(np.interp(np.arange(horizon) / horizon, [0.45, 0.65], [1, LATE_WEIGHT]), 10)


def fitted_binding(request: Request, book: Codebook, length: int | None) -> Binding:
    """Each position takes the principal components that have the most left in them."""
    rng = np.random.default_rng(0)
    chunks = request.chunks[spread_indices(len(request.chunks), FIT_CHUNKS)].astype(np.float64)
    count, horizon, _ = chunks.shape
    span = request.high - request.low
    switched = ((request.chunks == request.low) | (request.chunks == request.high)).all((0, 1))
    centre = np.where(span > 0, chunks.mean(0), request.low)
    weights = step_weights(horizon)

    def weighted(offsets: Array) -> Array:
        return np.asarray(offsets / request.normalizer.scale * weights[:, None]).reshape(count, -1)

    values = weighted(chunks - centre)
    size = _rms(values) or 1.0  # scaled to about 1, numbers suit the grids that keep decoding exact
    values /= size
    motion = _rms(weighted(chunks - chunks[:, :1])) / size
    wanted_error = ERROR_SHARE * max(motion, 0.05)  # a chunk of one step holds no motion
    most = length or MOST_LENGTH
    basis, _ = principal_directions(values, RANK * most, rng.spawn(1)[0])
    basis = _padded(basis)
    left = values @ basis.T
    beyond = max(_rms(values) ** 2 - _rms(left) ** 2, 0)
    components, spreads = list[Array](), list[Array]()
    while len(components) < most:
        variances = np.mean(left**2, 0)
        if length is None and len(components) >= LEAST_LENGTH and beyond + variances.sum() <= wanted_error**2:
            break
        chosen = _largest(variances)
        spread = _on_spread_grid(np.sqrt(variances[chosen]))
        ids = book.nearest(left[:, chosen] / spread + DITHER * rng.standard_normal((count, RANK)))
        left[:, chosen] -= book.points[ids] * spread
        components.append(chosen)
        spreads.append(spread)
    directions = basis[: np.max(components) + 1] / np.repeat(weights, len(span))
    margin = np.where(switched, 0, MARGIN * span)
    return Binding(
        centre=centre,
        unit=size * request.normalizer.scale,
        low=request.low - margin,
        high=request.high + margin,
        switched=switched,
        weights=weights,
        directions=on_grid(directions, DIRECTION_BITS),
        components=np.array(components),
        spreads=np.array(spreads),
    )


def prior_binding(horizon: int, normalizer: Normalizer, moving: Array) -> Binding:
    """For a robot of which only the range is known: each `moving` (D,) dimension follows a parabola of its own."""
    weights = step_weights(horizon)
    powers = np.vander(np.linspace(-1, 1, horizon), min(len(PRIOR_SPREADS), horizon), increasing=True)
    shapes, triangle = np.linalg.qr(powers * weights[:, None])
    shapes = shapes * np.sign(np.diag(triangle)) / weights[:, None]
    directions = _padded(np.kron(shapes.T, np.eye(len(moving))[moving]))
    left = np.zeros(len(directions))
    assumed = np.repeat(PRIOR_SPREADS[:horizon], moving.sum())
    left[: len(assumed)] = assumed
    components, spreads = [], []
    while left.max() > PRIOR_ERROR:
        chosen = _largest(left)
        components.append(chosen)
        spreads.append(_on_spread_grid(left[chosen]))
        left[chosen] *= PRIOR_LEFT
    reach = PRIOR_RANGE * normalizer.scale * moving
    size = np.sqrt(np.sum(weights**2))  # the coefficient of a level of 1
    return Binding(
        centre=np.tile(normalizer.offset, (horizon, 1)),
        unit=size * normalizer.scale,
        low=normalizer.offset - reach,
        high=normalizer.offset + reach,
        switched=np.zeros(len(moving), bool),
        weights=weights,
        directions=on_grid(directions, DIRECTION_BITS),
        components=np.array(components),
        spreads=np.array(spreads),
    )


def _rms(rows: Array) -> float:
    """The root mean square length of `rows` (B, N)."""
    return float(np.linalg.norm(rows) / np.sqrt(len(rows)))


def _largest(values: Array) -> Array:
    return np.argsort(-values, kind="stable")[:RANK]


def _on_spread_grid(spreads: Array) -> Array:
    return np.asarray(np.maximum(on_grid(spreads, SPREAD_BITS), 2.0**-SPREAD_BITS))


def _padded(directions: Array) -> Array:
    """With rows of zeros, where a chunk holds fewer numbers than a point."""
    return np.pad(directions, ((0, max(RANK - len(directions), 0)), (0, 0)))
