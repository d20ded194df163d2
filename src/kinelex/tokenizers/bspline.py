"""`bspline`: a fixed number of binned control points a dimension."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kinelex.base.arrays import Array
from kinelex.base.errors import require_count
from kinelex.tokenizers.base import Request, Tokenizer
from kinelex.tokenizers.bins import DEFAULT_BINS, MOST_BINS, centres, quantize, widened
from kinelex.tokenizers.precision import smallest
from kinelex.tokenizers.tokens import Tokens


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class BSpline(Tokenizer):
    """Least-squares control points, ordered by point and then by dimension."""

    name = "bspline"
    basis: Array
    """(H, points)."""
    solver: Array
    """(points, H), the basis's pseudo-inverse."""
    low: Array
    high: Array

    @classmethod
    def sweep(cls, horizon: int) -> list[dict[str, Any]]:
        counts = {max(1, round(horizon * share)) for share in (0.06, 0.12, 0.25, 0.5)}
        return [{"control_points": count} for count in sorted(counts)]

    @classmethod
    def fit(cls, request: Request, *, control_points: int | None = None, degree: int = 3) -> BSpline:
        """By default there is a control point for every fourth step; for a precision, the fewest that meet it."""
        horizon, precision, normalizer = request.chunks.shape[1], request.precision, request.normalizer
        require_count(degree, "degree", 0, 7)
        normalized = normalizer.apply(request.chunks)
        least, most = normalizer.apply(request.low), normalizer.apply(request.high)

        def build(points: int, size: int) -> BSpline:
            basis = spline_basis(horizon, points, degree)
            solver = np.linalg.pinv(basis)
            controls = solver @ normalized
            low, high = widened(np.minimum(controls.min((0, 1)), least), np.maximum(controls.max((0, 1)), most))
            low, high = np.where(least == most, least, low), np.where(least == most, most, high)
            return cls(**request.common(), vocab_size=size, basis=basis, solver=solver, low=low, high=high)

        points = horizon if control_points is None else require_count(control_points, "control_points", 1, horizon)
        size = request.vocab_size or DEFAULT_BINS
        if precision is None:
            return build(control_points or min(horizon, max(4, round(horizon / 4))), size)

        def meets(points: int, size: int) -> bool:
            return precision.excess(build(points, size).errors(request.chunks)) <= precision.aim

        while request.vocab_size is None and size < MOST_BINS and not meets(points, size // 2):
            size *= 2
        if not meets(points, size):
            errors: Array = build(points, size).errors(request.chunks) / precision.aim
            precision.refuse(f"bspline with {size} ids", errors, "allow a larger vocab_size or more control_points")
        return build(control_points or smallest(lambda count: meets(count, size), 1, points), size)

    @property
    def length(self) -> int:
        return len(self.solver) * self.dims

    def encode_normalized(self, chunks: Array) -> Tokens:
        return quantize(self.solver @ chunks, self.low, self.high, self.vocab_size)

    def decode_normalized(self, tokens: Tokens) -> Array:
        return np.asarray(self.basis @ centres(tokens, len(self.solver), self.low, self.high, self.vocab_size))


def spline_basis(steps: int, points: int, degree: int) -> Array:
    """(steps, points). The knots are averages of evenly spaced sites, which keeps the fit well conditioned."""
    from scipy.interpolate import BSpline as Spline

    if points == steps:
        return np.eye(steps)
    degree = min(degree, points - 1)
    inner = (np.arange(1, points - degree) + (degree - 1) / 2) / max(points - 1, 1)
    knots = np.concatenate([np.zeros(degree + 1), inner, np.ones(degree + 1)])
    return np.asarray(Spline.design_matrix(np.linspace(0, 1, steps), knots, degree).toarray())
