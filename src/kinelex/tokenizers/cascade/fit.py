"""Fit a cascade to a precision."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kinelex.actions import ActionSpace, Normalizer
from kinelex.base.arrays import Array, spread_indices
from kinelex.tokenizers.base import Request
from kinelex.tokenizers.cascade import learn
from kinelex.tokenizers.cascade.model import LARGEST
from kinelex.tokenizers.cascade.remainder import Remainder
from kinelex.tokenizers.cascade.stages import fit_stages
from kinelex.tokenizers.fast.dct import dct_matrix, rounding_errors
from kinelex.tokenizers.fast.tokenizer import DEFAULT_SCALE, DEFAULT_VOCABULARY
from kinelex.tokenizers.precision import Precision

if TYPE_CHECKING:
    from kinelex.tokenizers.cascade.tokenizer import Cascade

C = TypeVar("C", bound="Cascade")
MARGIN = 0.25
"""The familiar range is the fitted one, widened by this share on each side."""
FIT_VALUES = 3_000_000
ROUNDS = 2
OPTIMISM = 1.025
"""The model has seen these chunks, so it errs about this much more on others."""


def fit_cascade(kind: type[C], request: Request) -> C:
    chunks = request.chunks[spread_indices(len(request.chunks), max(64, FIT_VALUES // request.chunks[0].size))]
    count, horizon, dims = chunks.shape
    precision, weights = _aim(request, chunks)
    bounded, span = precision.kind == "tolerance", request.high - request.low
    switched = ((request.chunks == request.low) | (request.chunks == request.high)).all((0, 1))
    target = precision.target * weights
    for columns in request.space.quaternions() if bounded else ():
        target[columns] = target[columns].min() / 2.1  # scaling back to length 1 can double a component's error
    # Steps cannot be finer than the coefficients' range allows. A switch weighs as much as a usual dimension.
    unit = np.maximum(target, span * np.sqrt(horizon * dims) * 4 / LARGEST)
    usual = np.median((span / unit)[~switched]) if not switched.all() else 16
    unit = np.where(switched & (span > 0), span / usual, unit)
    margin = np.where(switched, 0, MARGIN * span)
    centre = np.where(span > 0, chunks.mean((0, 1), dtype=np.float64), request.low)
    values, step = ((chunks - centre) / unit).reshape(count, -1), 1.5 if bounded else 4.0
    size = request.vocab_size or DEFAULT_VOCABULARY
    stages = fit_stages(values, size, step, np.random.default_rng(0))
    residuals = (values - stages.render(stages.choose(values))).reshape(chunks.shape)
    remainder = learn.untrained(residuals, ~switched, step)
    frame = kind(
        **request.common(Normalizer.identity(dims)),
        vocab_size=size,
        centre=centre,
        unit=unit,
        low=request.low - margin,
        high=request.high + margin,
        reach=target * (1 - 1e-9) if bounded else np.where(switched, target, 4 * target),
        switched=switched,
        additive=_fields(stages),
        coder=_fields(remainder),
    )

    def using(remainder: Remainder) -> C:
        return replace(frame, coder=_fields(remainder))

    def errors(remainder: Remainder, rows: Any = slice(None)) -> Array:
        coded = remainder.synthesize(remainder.quantize(remainder.analyze(residuals[rows])).values)
        return np.asarray((coded - residuals[rows]) * (unit * ~switched / weights))

    few = spread_indices(count, max(64, count // 4))
    for _ in range(ROUNDS):
        if bounded:
            trials = [replace(remainder, step=remainder.step * factor) for factor in (0.7, 0.85, 1, 1.2, 1.4)]
            remainder = min(trials, key=lambda trial: learn.bits(using(trial).encode_counting(chunks[few])[1]))
        else:
            remainder = _calibrated(remainder, lambda trial: precision.excess(errors(trial, few)), 3)
        coefficients = remainder.analyze(residuals)
        for means in (True, False):
            remainder = learn.refit_weights(remainder, coefficients, remainder.quantize(coefficients), means=means)
        remainder = replace(remainder, bounds=learn.probabilities(using(remainder).encode_counting(chunks)[1]))
    if not bounded:
        remainder = _calibrated(remainder, lambda trial: OPTIMISM * precision.excess(errors(trial)), 12)
        if request.precision is not None and precision.excess(errors(remainder)) > 1:
            precision.refuse("cascade", errors(remainder), "give it as tolerance=, which has no such limit")
    return using(remainder)


def _aim(request: Request, chunks: Array) -> tuple[Precision, Array]:
    """The precision to meet, and the size (D,) of its units in robot units."""
    dims = len(request.space)
    if request.precision is not None:
        return request.precision, np.ones(dims)
    errors = rounding_errors(dct_matrix(chunks.shape[1]) @ request.normalizer.apply(chunks), DEFAULT_SCALE)
    target = np.full(dims, max(np.sqrt(np.mean(errors**2)), 1e-3))
    return Precision("rmse", target, ActionSpace.named(dims), pooled=True), request.normalizer.scale


def _calibrated(remainder: Remainder, excess: Callable[[Remainder], float], tries: int) -> Remainder:
    """With the largest step tried whose `excess` is at most 1; failing that, with the last."""
    met = []
    for _ in range(tries):
        ratio = excess(remainder)
        if ratio <= 1:
            met.append(remainder)
        if 0.995 <= ratio <= 1:
            break
        remainder = replace(remainder, step=float(np.clip(remainder.step * (0.998 / max(ratio, 0.5)) ** 1.2, 0.5, 64)))
    return max(met, key=lambda trial: trial.step, default=remainder)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}
