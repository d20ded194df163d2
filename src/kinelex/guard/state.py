"""States that the training data rules out, and why they may have come."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import NoReturn, Self

import numpy as np
from msgspec import Struct

from kinelex.actions import Unwrap
from kinelex.actions.circles import wrap
from kinelex.base.arrays import Array
from kinelex.base.errors import ObservationError

FAR = 1.0
"""A value this many trained ranges outside the trained range is refused."""
NEAR = 0.25
"""Within this many, it is ordinary. In between, it is refused only if swapped columns explain it."""
DEGREES, MILLIMETRES = 180 / math.pi, 1000.0
MISTAKES = {
    DEGREES: "degrees where training had radians",
    1 / DEGREES: "radians where training had degrees",
    MILLIMETRES: "millimetres where training had metres",
    1 / MILLIMETRES: "metres where training had millimetres",
}
"""What a state that is this many times too large probably holds."""
LEAST_SURPRISE = math.log(10_000)


class Column(Struct, frozen=True, omit_defaults=True):
    """One state column's trained range."""

    name: str
    low: float
    high: float
    span: float
    """What distances outside the range are measured in: its width, or for a parked joint, a usual one."""
    period: float | None = None

    def holds(self, value: float) -> bool:
        return bool(self.low - 0.05 * self.span <= value <= self.high + 0.05 * self.span)


class Shrinkage(Struct, frozen=True):
    """Tells a state in too large a unit, which may lie within every range: nearly all of it is next to zero."""

    factor: float
    surprise: list[float]
    """For each column, minus the log of the chance that a true value would still fit after scaling by `factor`."""
    limit: float
    """The total surprise past which a state is refused. No training frame comes near it."""


class StateCheck(Struct, frozen=True, dict=True):
    columns: list[Column]
    shrinkages: list[Shrinkage] = []

    @classmethod
    def fit(
        cls, states: Array, names: Sequence[str], parked: Array, unwrap: Unwrap, measured: Sequence[int | None]
    ) -> Self:
        """`parked` (S,) marks the columns without signal. `measured` is the column of each of `unwrap`'s dimensions."""
        low, high = states.min(0).astype(np.float64), states.max(0).astype(np.float64)
        for group in unwrap.circles.rotations:
            columns = [column for i in group.columns if (column := measured[i]) is not None]
            if len(columns) == len(group.columns) and not group.is_euler:  # either spelling may come
                twins = group.twin(states[:, columns])
                low[columns] = np.minimum(low[columns], twins.min(0))
                high[columns] = np.maximum(high[columns], twins.max(0))
        span = high - low
        usual = np.median(span[~parked]) if not parked.all() else 1.0
        span[parked] = np.maximum(0.25 * usual, 0.1 * abs(high[parked]))
        periods = {measured[i]: float(unwrap.circles.periods[i]) for i in unwrap.circles.periodic}
        ranges = zip(names, low.tolist(), high.tolist(), span.tolist(), strict=True)
        plain = cls([Column(*numbers, period=periods.get(i)) for i, numbers in enumerate(ranges)])
        return cls(plain.columns, [plain._fit_shrinkage(states, factor) for factor in (MILLIMETRES, DEGREES)])

    def check(self, state: Array) -> None:
        """Raise if `state` (S,), which is finite, cannot be right."""
        if not (abs(state - self._middle) <= self._near).all():
            self._check_unusual(state)
        if self.shrinkages:
            factors, surprises, limits = self._shrinkages
            fits = self._fits(state * factors) & (state != 0)  # zero is the same in every unit
            totals = (surprises * fits).sum(1)
            if (totals > limits).any():
                self._refuse_shrunk(state, fits, totals / limits)

    def moved(self, state: Array, before: Array) -> bool:
        """Whether the robot has clearly moved between two states."""
        return bool((abs(state - before) > 0.02 * self._span).any())

    @cached_property
    def _middle(self) -> Array:
        return np.array([(column.low + column.high) / 2 for column in self.columns])

    @cached_property
    def _span(self) -> Array:
        return np.array([column.span for column in self.columns])

    @cached_property
    def _near(self) -> Array:
        """(S,): how far from the middle an ordinary value lies."""
        return np.asarray(np.array([(column.high - column.low) / 2 for column in self.columns]) + NEAR * self._span)

    @cached_property
    def _shrinkages(self) -> tuple[Array, Array, Array]:
        factors = np.array([[s.factor] for s in self.shrinkages])
        return factors, np.array([s.surprise for s in self.shrinkages]), np.array([s.limit for s in self.shrinkages])

    def _fits(self, states: Array) -> Array:
        return np.asarray(abs(states - self._middle) <= self._near)

    def _fit_shrinkage(self, states: Array, factor: float) -> Shrinkage:
        fits = self._fits(states * factor) & (states != 0)
        surprise = -np.log(np.maximum(fits.mean(0), 0.25 / factor))
        limit = max(float((fits @ surprise).max()) + 3, LEAST_SURPRISE, 0.3 * surprise.sum())
        return Shrinkage(factor, surprise.tolist(), float(limit))

    def _check_unusual(self, state: Array) -> None:
        periods = np.array([column.period for column in self.columns], np.float64)
        one_turn_off = abs(state - self._middle) < 1.5 * periods
        distances = abs(np.where(one_turn_off, wrap(state, periods, self._middle), state) - self._middle)
        excess = (distances - self._near) / self._span + NEAR
        unusual, worst = np.flatnonzero(excess > NEAR), int(excess.argmax())
        if excess[worst] > FAR:
            self._refuse(state, worst, "is far outside", self._cause(state, excess > FAR, worst))
        for i, j in combinations(unusual.tolist(), 2):
            if self._are_swapped(state, i, j):
                self._refuse(state, i, "is outside", f"swapped columns: it fits {self.columns[j].name!r}")

    def _are_swapped(self, state: Array, i: int, j: int) -> bool:
        return self.columns[i].holds(state[j]) and self.columns[j].holds(state[i])

    def _cause(self, state: Array, far: Array, worst: int) -> str:
        """A unit that explains the whole state; or a swap; or a unit that explains the columns that are `far` off."""
        fits = {mistake: self._fits(state / factor) for factor, mistake in MISTAKES.items()}
        whole = [mistake for mistake in fits if fits[mistake].all()]
        partners = [j for j in range(len(state)) if j != worst and self._are_swapped(state, worst, j)]
        partners.sort(key=lambda j: self._fits(state)[j])
        swaps = [f"swapped columns: it fits {self.columns[j].name!r}" for j in partners]
        if swaps and not self._fits(state)[partners[0]]:
            return swaps[0]
        partial = [mistake for mistake in fits if fits[mistake][far].all()]
        return next(iter(whole + swaps + partial), "another unit or zero, other columns, or another robot")

    def _refuse_shrunk(self, state: Array, fits: Array, strengths: Array) -> NoReturn:
        counts = np.where(strengths > 1, fits.sum(1), 0)
        best = int(counts.argmax())
        shrinkage = self.shrinkages[best]
        worst = int((fits[best] * shrinkage.surprise).argmax())
        problem = f"is, like {counts[best] - 1} other columns, far too small for"
        self._refuse(state, worst, problem, MISTAKES[1 / shrinkage.factor])

    def _refuse(self, state: Array, i: int, problem: str, cause: str) -> NoReturn:
        column = self.columns[i]
        raise ObservationError(
            f"The state's {column.name!r} (column {i}), at {state[i]:.6g}, {problem} its trained range of "
            f"{column.low:.4g} to {column.high:.4g}. The likely cause: {cause}. Send the state as it was recorded."
        )
