"""From a plan to commands that keep every limit at once, and are valid actions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinelex.actions import ActionSpace, Unwrap
from kinelex.actions.relative import state_columns
from kinelex.actions.rotations import RotationGroup
from kinelex.base.arrays import Array
from kinelex.base.errors import KinelexError, LimitError, listing
from kinelex.guard.envelope import Envelope, positions

ROUNDING = 1e-12
TURN_SHARES = np.append(0.8 ** np.arange(40), 0)[:, None]
"""The shares of a turn that are tried, largest first, where the whole would break a limit."""


class Limited(NamedTuple):
    commands: Array
    """(T, D), in robot units."""
    changed: Array
    """(T, 2), true where a position limit, and where a speed limit, changed a step."""


class Limits:
    """A space's declared limits and, wherever it declares none, those of the demonstrations.

    Declared limits always hold. A demonstrated range yields only to lead back an arm that is outside it. A binary
    gripper has no speed: it switches at once.

    Args:
        envelopes: The demonstrated limits, if there are any.
        unwrap: How the demonstrations spell their angles, if that is known.
        state_names: For finding the columns that measure each dimension.
    """

    def __init__(
        self,
        space: ActionSpace,
        fps: float,
        envelopes: Sequence[Envelope] | None = None,
        unwrap: Unwrap | None = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        self.space = space
        envelopes = envelopes or [Envelope()] * len(space)
        low, high, step, lead = np.array([(e.low, e.high, e.step, e.lead) for e in envelopes], np.float64).T
        self.measured = _measured_columns(space, envelopes, state_names)
        self._spelt_by_data = unwrap is not None
        self._unwrap = _without_data(space) if unwrap is None else Unwrap(space, **unwrap.state())
        self._circles = self._unwrap.circles
        self._set_positions(low, high, fps)
        self._set_speeds(step, lead, fps)
        self._switches = [(i, self._levels(i)) for i, d in enumerate(space.dimensions) if d.gripper == "binary"]
        rotations = space.rotations().values()
        self._rigid = [g for g in rotations if len(g.columns) > 3 and space.dimensions[g.columns[0]].mode != "velocity"]
        self._unknown = np.full(len(space), np.nan)

    @property
    def needs_previous(self) -> bool:
        """Whether a declared speed limit has no state column, so that a caller must say where the arm starts."""
        return any(self.measured[i] is None for i in self._paced)

    def enforce(self, plan: Array, previous: Array | None = None, state: Array | None = None) -> Limited:
        """The nearest allowed commands to `plan` (T, D).

        Args:
            previous: The last command sent, (D,), with NaN where that says nothing of where the arm is.
            state: The measured state, (S,). The first command starts from it where there is no previous one.

        Raises:
            LimitError: If no command keeps all the limits.
        """
        origin, reach = self._start(previous, state)
        wanted = self._smooth(plan, origin) if self._circles else plan
        targets = np.minimum(np.maximum(wanted, self._low), self._high)
        changed = np.zeros((len(plan), 2), bool)
        changed[:, 0] = (targets != wanted).any(1)
        for i, levels in self._switches:
            targets[:, i] = levels[abs(wanted[:, i, None] - levels).argmin(1)]
        for group in self._rigid:
            targets[:, group.columns] = group.project(wanted[:, group.columns])
        commands = targets
        if not self._is_allowed(targets, origin, reach):
            commands = self._approach(targets, origin, reach)
            changed[:, 1] = (abs(commands - targets) > ROUNDING).any(1)
        return Limited(self._spell(commands, plan, origin) if self._circles else commands, changed)

    def _set_positions(self, low: Array, high: Array, fps: float) -> None:
        """`_least` and `_most` are declared; `_low` and `_high` are those, or else the demonstrated ones."""
        space, circles = self.space, self._circles
        least, most = space.values("low"), space.values("high")
        self._written = np.nan_to_num(least, nan=-np.inf), np.nan_to_num(most, nan=np.inf)
        declared = np.isfinite(least) & np.isfinite(most)
        # On a circle, one limit or a whole period says only how angles are written. Less than a period has stops.
        no_stop = np.isfinite(circles.periods) & ~(most - least < circles.periods * (1 - 1e-4))
        for group in circles.rotations:
            if group.convention == "rotvec":
                no_stop[group.columns] = (np.minimum(-least, most)[group.columns] >= 0.499 * group.turn).all()
        least[no_stop] = most[no_stop] = np.nan
        low[declared] = high[declared] = np.nan
        fastest, rest = space.values("max_speed"), space.identity()
        for i in space.rates():  # the speed of a delta or a velocity is its size
            if np.isfinite(fastest[i]):
                size = fastest[i] / fps if space.dimensions[i].mode == "delta" else fastest[i]
                least[i], most[i] = np.fmax(least[i], rest[i] - size), np.fmin(most[i], rest[i] + size)
        if (empty := least > most).any():
            raise KinelexError(
                f"No value of {listing(np.array(space.names)[empty])} keeps both its range and its max_speed. "
                "Correct the limits."
            )
        self._least, self._most = np.nan_to_num(least, nan=-np.inf), np.nan_to_num(most, nan=np.inf)
        self._low = np.where(np.isnan(least), np.nan_to_num(low, nan=-np.inf), least).clip(None, self._most)
        self._high = np.where(np.isnan(most), np.nan_to_num(high, nan=np.inf), most).clip(self._least, None)
        with np.errstate(invalid="ignore"):
            self._arcs = np.nan_to_num((self._low + self._high) / 2, nan=np.nan, posinf=np.nan, neginf=np.nan)

    def _set_speeds(self, step: Array, lead: Array, fps: float) -> None:
        declared = self.space.values("max_speed") / fps
        exempt = self.space.rates() + [i for i, d in enumerate(self.space.dimensions) if d.gripper == "binary"]
        declared[exempt] = step[exempt] = lead[exempt] = np.nan
        self._paced = np.flatnonzero(np.isfinite(declared))
        self._step = np.nan_to_num(np.where(np.isnan(declared), step, declared), nan=np.inf)
        self._lead = np.nan_to_num(np.where(np.isnan(declared), lead, declared), nan=np.inf)

    def _levels(self, i: int) -> Array:
        d = self.space.dimensions[i]
        levels = np.array([d.open, d.closed])
        if not (allowed := (self._least[i] <= levels) & (levels <= self._most[i])).any():
            raise KinelexError(f"{d.name!r} is {d.open:g} or {d.closed:g}, but its limits allow neither. Correct them.")
        return np.asarray(levels[allowed])

    def _start(self, previous: Array | None, state: Array | None) -> tuple[Array, Array]:
        """Where the first command starts from, with NaN if that is unknown, and how far it may go."""
        origin, reach = previous, self._step
        if origin is None or np.isnan(origin).any():
            origin = self._unknown if origin is None else origin
            unsent = np.isnan(origin)
            origin = np.where(unsent, self._unknown if state is None else self._position(state), origin)
            reach = np.where(unsent, self._lead, self._step)
            if (lost := np.isnan(origin[self._paced])).any():
                raise LimitError(
                    f"{listing(np.array(self.space.names)[self._paced[lost]])} declare a max_speed, but nothing says "
                    "where the arm is, so the first command could jump. Declare their `state` columns and send the "
                    "state; or give the position, as executor.reset(position=...) or as `previous` in the observation."
                )
        return (self._within_range(origin) if self._circles else origin), reach

    def _position(self, state: Array) -> Array:
        if max(column or 0 for column in self.measured) >= max(len(state), 1):
            raise KinelexError(f"The action space names the state columns {self.measured}, but got {len(state)}.")
        return positions(state, self.measured)

    def _within_range(self, pose: Array) -> Array:
        """The spelling of `pose` (D,) that is least outside the limits. One that is inside keeps its own."""
        pose = self._circles.wrap(pose, self._arcs)
        for group in self._circles.rotations:
            if not group.is_euler:
                spellings = np.stack([pose[group.columns], group.twin(pose[group.columns])])
                outside = abs(spellings - spellings.clip(self._low[group.columns], self._high[group.columns])).sum(1)
                pose[group.columns] = spellings[int(outside[1] < outside[0] - ROUNDING)]
        return pose

    def _smooth(self, plan: Array, origin: Array) -> Array:
        """`plan` without jumps from `origin` on. On an arc, the only way is the one that passes no stop."""
        start = np.where(np.isnan(origin), self._within_range(plan[0]), origin)
        return self._circles.wrap(self._circles.unwrap(plan, start), self._arcs)

    def _is_allowed(self, targets: Array, origin: Array, reach: Array) -> bool:
        if (abs(targets[0] - origin) > reach).any():
            return False
        if len(targets) > 1 and (abs(targets[1:] - targets[:-1]) > self._step).any():
            return False
        return all(
            _inside(targets[:, g.columns], self._low[g.columns], self._high[g.columns]).all() for g in self._rigid
        )

    def _approach(self, targets: Array, origin: Array, reach: Array) -> Array:
        """Move toward each target as far as the speed allows. Between two allowed places, all places are allowed."""
        commands, here = np.empty_like(targets), origin
        for command, target in zip(commands, targets, strict=True):
            lowest, highest = here - reach, here + reach
            np.fmin(np.fmax(target, lowest), highest, out=command)
            for group in self._rigid:
                command[group.columns] = self._turn(group, here, target, lowest, highest)
            here, reach = command, self._step
        if (beyond := (commands[0] < self._least - ROUNDING) | (commands[0] > self._most + ROUNDING)).any():
            i = int(beyond.argmax())
            raise LimitError(
                f"{self.space.names[i]!r} is at {origin[i]:.4g}, and no command that its speed allows reaches its "
                f"declared limits, {self._least[i]:g} to {self._most[i]:g}. Check the state's unit, or move the arm "
                "back within them."
            )
        return commands.clip(self._least, self._most)

    def _turn(self, group: RotationGroup, here: Array, target: Array, lowest: Array, highest: Array) -> Array:
        """A valid rotation toward `target`. Making one valid moves all its components, so each try is checked."""
        columns = group.columns
        low = np.fmax(np.fmax(np.fmin(self._low, here), self._least), lowest)[columns]
        high = np.fmin(np.fmin(np.fmax(self._high, here), self._most), highest)[columns]
        start, goal = here[columns], target[columns]
        knows_start = not np.isnan(start).any()
        nearby = goal
        for _ in range(4 if knows_start else 200):
            if _inside(nearby, low, high):
                return nearby
            inset = np.minimum((high - low) / 1000, 1e-4)
            nearby = group.project(nearby.clip(low + inset, high - inset))
        if knows_start:
            for aim in nearby, goal:
                tries = group.project(start + TURN_SHARES * (aim - start))
                if (allowed := _inside(tries, low, high)).any():
                    return np.asarray(tries[allowed.argmax()])
        raise LimitError(
            f"No valid rotation keeps the limits of {listing(np.array(self.space.names)[columns])}, coming from "
            f"{np.round(start, 4).tolist()}. Check the limits, or move the arm back within them."
        )

    def _spell(self, commands: Array, plan: Array, origin: Array) -> Array:
        """Back from smooth numbers to those that the robot takes."""
        spelt = self._unwrap.invert(commands)
        if not self._spelt_by_data:  # only the plan shows how angles are written
            undeclared = np.isinf(self._written[0]) & np.isinf(self._written[1])
            spelt = np.where(undeclared, _as_planned(self._unwrap, commands, plan, origin), spelt)
        for group in self._circles.rotations:
            if np.isfinite([self._least[group.columns], self._most[group.columns]]).any():
                spelt[:, group.columns] = commands[:, group.columns]  # its twin would be outside the limits
                spelt = self._circles.wrap(spelt, np.where(np.isfinite(self._arcs), np.nan, self._unwrap.window))
        return spelt.clip(*self._written)


def _inside(values: Array, low: Array, high: Array) -> Array:
    return np.asarray(((values >= low - ROUNDING) & (values <= high + ROUNDING)).all(-1))


def _without_data(space: ActionSpace) -> Unwrap:
    """Limits that are well over a period apart belong to a joint that winds, whose turns count."""
    periods = space.circles.periods
    winds = space.values("high") - space.values("low") > 1.02 * periods
    return Unwrap(space, periods=np.where(winds, np.nan, periods))


def _as_planned(unwrap: Unwrap, commands: Array, plan: Array, origin: Array) -> Array:
    """`commands` in the usual period that holds the plan and its origin; failing that, each beside its plan."""
    periods = unwrap.circles.periods
    seen = np.vstack([plan, origin])
    low, high = np.nanmin(seen, 0), np.nanmax(seen, 0)
    usual = np.select(
        [(-low <= periods / 2) & (high <= periods / 2), (low >= 0) & (high <= periods)], [0, periods / 2], np.nan
    )
    return unwrap.circles.wrap(commands, np.where(np.isnan(usual), plan, usual))


def _measured_columns(
    space: ActionSpace, envelopes: Sequence[Envelope], state_names: Sequence[str] | None
) -> list[int | None]:
    """A declared column comes first, then the one that the demonstrations showed, then one of the same name."""
    if state_names is not None and not state_names:  # the policy reads no state
        return [None] * len(space)
    if state_names:
        named = state_columns(space, state_names)
    else:
        named = [d.state if isinstance(d.state, int) else None for d in space.dimensions]
    columns = []
    for dimension, envelope, column in zip(space.dimensions, envelopes, named, strict=True):
        trusted = dimension.state is not None or (envelope.state is None and dimension.max_speed is not None)
        columns.append(column if trusted else envelope.state)
    return columns
