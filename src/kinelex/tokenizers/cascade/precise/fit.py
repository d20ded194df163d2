"""Fit a cascade to a precision."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kinelex.actions import Normalizer
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError
from kinelex.base.storage import fields_of
from kinelex.tokenizers.base import Request
from kinelex.tokenizers.cascade.fit import MARGIN
from kinelex.tokenizers.cascade.precise import learn
from kinelex.tokenizers.cascade.precise.model import LARGEST
from kinelex.tokenizers.cascade.precise.remainder import Remainder
from kinelex.tokenizers.cascade.precise.stages import fit_stages
from kinelex.tokenizers.fast.tokenizer import DEFAULT_VOCABULARY

if TYPE_CHECKING:
    from kinelex.tokenizers.cascade.precise.tokenizer import PreciseCascade

FIT_VALUES = 3_000_000
ROUNDS = 2
OPTIMISM = 1.025
"""The model has seen these chunks, so it errs about this much more on others."""


def fit_cascade[C: PreciseCascade](kind: type[C], request: Request) -> C:
    chunks = request.chunks[spread_indices(len(request.chunks), max(64, FIT_VALUES // request.chunks[0].size))]
    count, horizon, dims = chunks.shape
    if (precision := request.precision) is None:
        raise KinelexError("This form of cascade needs a precision. Give rmse= or tolerance=.")
    bounded, span = precision.kind == "tolerance", request.high - request.low
    switched = ((request.chunks == request.low) | (request.chunks == request.high)).all((0, 1))
    target = precision.target.copy()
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
        additive=fields_of(stages),
        coder=fields_of(remainder),
    )

    def using(remainder: Remainder) -> C:
        return replace(frame, coder=fields_of(remainder))

    def errors(remainder: Remainder, rows: Any = slice(None)) -> Array:
        coded = remainder.synthesize(remainder.quantize(remainder.analyze(residuals[rows])).values)
        return np.asarray((coded - residuals[rows]) * (unit * ~switched))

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
        if precision.excess(errors(remainder)) > 1:
            precision.refuse("cascade", errors(remainder), "give it as tolerance=, which has no such limit")
    return using(remainder)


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
