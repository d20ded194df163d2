"""`inspect`: the shape, rate, meaning and health of a dataset."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kinelex.actions import Dimension, Statistics
from kinelex.actions.noise import parked_actions
from kinelex.actions.relative import state_columns
from kinelex.analysis import faults
from kinelex.analysis.guess import Guess, guess_meanings
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import listing, same_rate
from kinelex.data import Dataset
from kinelex.data.dataset import Census

Severity = Literal["fault", "warning", "note"]
FAULT_KINDS = ("limits", "units", "gripper", "mode", "copied", "wrap", "flips", "still", "rate")
"""The faults that data can have by itself."""
SPIKE_RATIO = 10
IDLE_SAMPLE = 100_000


@dataclass(frozen=True)
class Finding:
    """A `fault` would give wrong actions; a `warning` a worse policy; a `note` is worth knowing."""

    severity: Severity
    kind: str
    message: str
    remedy: str


@dataclass(frozen=True)
class Summary:
    name: str
    episodes: int
    frames: int
    dims: int
    fps: float | None
    shortest_episode: int
    longest_episode: int
    state_dims: int
    cameras: list[str]
    tasks: list[str]


@dataclass(frozen=True)
class Inspection:
    dataset: Summary
    findings: list[Finding]
    """Worst first."""
    dimensions: list[Dimension]
    guesses: list[Guess]
    statistics: Statistics
    columns: dict[str, str]
    """Every array in the files, with what it is used as."""


def inspect(data: Dataset, *, horizon: int | None = None, statistics: Statistics | None = None) -> Inspection:
    """Check `data`. Idle chunks last `horizon` steps, one second by default; `statistics` are checked against it."""
    census = data.census or Census(len(data.episode_ends), len(data.actions), Statistics.of(data.actions))
    columns = data.columns  # first, since trying the cameras adds to the notes
    measured, guesses = census.statistics, guess_meanings(data)
    horizon = horizon or (10 if data.fps is None else data.default_horizon())
    parked = measured.constant | parked_actions(data.actions, data.episode_ends, data.states)
    findings = [
        *(() if statistics is None else _given_statistics(data, measured, statistics)),
        *_meaning(data, measured, parked),
        *_jumps(data, measured, parked),
        *_ranges(data, measured, parked),
        *_stillness(data, horizon),
        *_recording(data),
    ]
    findings.sort(key=lambda finding: ["fault", "warning", "note"].index(finding.severity))
    lengths = data.episode_lengths
    summary = Summary(
        name=data.name,
        episodes=census.episodes,
        frames=census.frames,
        dims=len(data.space),
        fps=data.fps,
        shortest_episode=int(lengths.min()),
        longest_episode=int(lengths.max()),
        state_dims=len(data.state_names),
        cameras=list(data.cameras),
        tasks=data.distinct_tasks,
    )
    return Inspection(summary, findings, list(data.space.dimensions), guesses, measured, columns)


def _named(data: Dataset, flags: Array) -> str:
    return listing(np.array(data.space.names)[flags], 8)


def _within_episodes(data: Dataset) -> Array:
    """(N - 1,), true where the next frame belongs to the same episode."""
    within = np.ones(len(data.actions) - 1, bool)
    within[data.episode_ends[:-1] - 1] = False
    return within


def _given_statistics(data: Dataset, measured: Statistics, given: Statistics) -> Iterator[Finding]:
    remedy = "Fit statistics on this data, after any relative transform, or check that they belong to it."
    dims = len(data.space)
    low = np.select(
        [np.isfinite(given.q01), np.isfinite(given.min)], [given.q01, given.min], given.mean - 2.5 * given.std
    )
    high = np.select(
        [np.isfinite(given.q99), np.isfinite(given.max)], [given.q99, given.max], given.mean + 2.5 * given.std
    )
    if len(low) < dims or low[dims:].any() or high[dims:].any():  # openpi pads with zeros
        yield Finding(
            "fault", "statistics", f"The given statistics have {len(low)} dimensions, but the actions {dims}.", remedy
        )
        return
    low, high = low[:dims], high[:dims]
    slack = 1e-3 * (high - low) + 1e-6 * abs(high)
    outside = ((data.actions < low - slack) | (data.actions > high + slack)).mean(0)
    if (wrong := outside > 0.2).any():
        message = (
            f"The given statistics do not fit {_named(data, wrong)}: "
            f"up to {outside.max():.0%} of the values are out of range."
        )
        yield Finding("fault", "statistics", message, remedy)
    if (loose := high - low > 10 * (measured.max - measured.min))[~measured.constant].any():
        message = (
            f"The given statistics span over 10 times the range of {_named(data, loose & ~measured.constant)}: "
            "another unit, perhaps."
        )
        yield Finding("fault", "statistics", message, remedy)


def _meaning(data: Dataset, s: Statistics, parked: Array) -> Iterator[Finding]:
    space = data.space
    if (
        beyond := (s.min < space.values("low") - 1e-6 * abs(s.min)) | (s.max > space.values("high") + 1e-6 * abs(s.max))
    ).any():
        yield Finding(
            "fault",
            "limits",
            f"Values pass the declared limits of {_named(data, beyond)}.",
            "Check the limits and their unit.",
        )
    radians = np.array([d.unit == "rad" for d in space.dimensions])
    if (large := radians & (np.maximum(abs(s.q01), abs(s.q99)) > 4 * math.pi)).any():
        message = f"Declared in radians, but past two full turns, as degrees would be: {_named(data, large)}."
        yield Finding("fault", "units", message, "Declare the unit as deg, or convert the data.")
    for column, d in zip(data.actions.T, space.dimensions, strict=True):
        if (
            d.gripper == "binary"
            and (others := ~np.isclose(column, d.open or 0) & ~np.isclose(column, d.closed or 0)).any()
        ):
            message = f"{d.name} is declared binary, but holds {column[others][0]:g}."
            yield Finding("fault", "gripper", message, "Correct `open` and `closed`, or declare it continuous.")
    if undeclared := space.columns(None):
        message = f"Nothing declares whether {len(undeclared)} of {len(space)} dimensions are absolute or delta."
        yield Finding(
            "note", "undeclared", message, "Declare an action space (--space). Guesses never change an action."
        )
    if data.states is None:
        return
    rows = spread_indices(len(data.actions), 20_000)
    actions, states = data.actions[rows], data.states[rows]
    copied = np.isin(np.arange(len(space)), list(faults.copied_from_state(data))) & ~parked
    if copied.any():
        message = (
            f"The action is a copy of the same frame's state for {_named(data, copied)}: "
            "a policy would learn to stay still."
        )
        yield Finding("fault", "copied", message, "Record the commands, or use the next frame's state as the action.")
    columns = state_columns(space, data.state_names)
    for i, (d, column) in enumerate(zip(space.dimensions, columns, strict=True)):
        if column is None or d.gripper or d.rotation or d.period or parked[i]:
            continue
        gap = (actions[:, i] - states[:, column]).std() / actions[:, i].std()
        if (d.mode == "absolute" and gap > 1.5) or (d.mode == "delta" and gap < 0.3):
            looks = "does not follow" if d.mode == "absolute" else "follows"
            message = f"{d.name} is declared {d.mode}, but it {looks} its state column."
            yield Finding("fault", "mode", message, "Check its mode, its unit and its state column.")


def _jumps(data: Dataset, s: Statistics, parked: Array) -> Iterator[Finding]:
    periods, quaternions = faults.undeclared_periods(data), faults.undeclared_quaternions(data)
    for i, period in periods.items():
        message = f"{data.space.names[i]} seems to wrap around: it jumps by a whole period of {faults.PERIODS[period]}."
        yield Finding("fault", "wrap", message, "Declare its period, so that differences and errors go the short way.")
    for columns in quaternions:
        message = f"{listing(data.space.names[i] for i in columns)} seem to be a quaternion whose sign flips."
        yield Finding(
            "fault", "flips", message, "Declare their rotation and convention, so that q and -q are one pose."
        )
    explained = set(periods).union(*quaternions)
    within, spiky = _within_episodes(data), {}
    for i, d in enumerate(data.space.dimensions):
        column = data.actions[:, i].astype(np.float64)
        steps = np.diff(column) * within
        if (
            parked[i]
            or i in explained
            or d.period
            or d.gripper
            or d.rotation
            or np.isin(column, (s.min[i], s.max[i])).all()
        ):
            continue
        # A spike leaves the usual range far behind, or is one frame far from both neighbours.
        usual = s.q99[i] - s.q01[i]
        far = abs(column - (s.q01[i] + s.q99[i]) / 2) > SPIKE_RATIO * usual if usual else np.zeros(len(column), bool)
        lone = (steps[:-1] * steps[1:] < 0) & (
            np.minimum(abs(steps[:-1]), abs(steps[1:])) > max(usual, 8 * np.quantile(abs(steps), 0.95))
            if steps.size
            else False
        )
        far[1:-1] |= lone
        if far.any():
            spiky[d.name] = (int(far.sum()), column[far][abs(column[far] - s.mean[i]).argmax()], i)
    if spiky:
        spikes = (
            f"{name} ({n} frames, out to {peak:.3g}; usually {s.q01[i]:.3g} to {s.q99[i]:.3g})"
            for name, (n, peak, i) in spiky.items()
        )
        yield Finding(
            "warning",
            "spikes",
            f"Spikes in {listing(spikes, 4)}.",
            "Remove them if they are glitches. If they are real, avoid tokenizers that clip.",
        )


def _ranges(data: Dataset, s: Statistics, parked: Array) -> Iterator[Finding]:
    if s.rare.any():
        message = f"Rarely moving: q01..q99 misses nearly all the range of {_named(data, s.rare)}."
        yield Finding(
            "warning",
            "rare",
            message,
            "Kinelex scales these by min..max. Plain quantile scaling elsewhere would blow them up.",
        )
    if parked.all():
        message = "No dimension ever moves by more than its noise: the command is the same throughout."
        yield Finding("fault", "still", message, "Check that the action column holds the commands, and record again.")
    if parked.any():
        noise = ", but for sensor noise" if (parked & ~s.constant).any() else ""
        message = f"{parked.sum()} of {len(parked)} dimensions are constant{noise}: {_named(data, parked)}."
        yield Finding(
            "warning",
            "constant",
            message,
            "Leave them out if the robot does not need them: most tokenizers spend tokens on them.",
        )


def _stillness(data: Dataset, horizon: int) -> Iterator[Finding]:
    repeated = ((data.actions[1:] == data.actions[:-1]).all(1) & _within_episodes(data)).sum() / max(
        len(data.actions) - len(data.episode_ends), 1
    )
    if repeated > 0.05:
        message = f"{repeated:.0%} of the frames repeat the action before them exactly."
        yield Finding(
            "warning",
            "repeated",
            message,
            "Unless these are pauses, commands come more slowly than frames: record or resample at their rate.",
        )
    if short := int((data.episode_lengths < horizon).sum()):
        message = (
            f"{short} of {len(data.episode_ends)} episodes are shorter than the horizon of {horizon} steps, "
            "and give no chunk."
        )
        yield Finding("warning", "short", message, "Choose a shorter horizon, or pad: chunks(horizon, pad=True).")
    if short < len(data.episode_ends):
        chunks = data.chunks(horizon)
        idle = chunks.sample(min(IDLE_SAMPLE, 20_000_000 // (horizon * len(data.space)) + 1)).idle()
        if idle.mean() > 0.01:
            sampled = "" if len(idle) == len(chunks) else " sampled"
            message = (
                f"{idle.sum():,} of {len(idle):,}{sampled} chunks of {horizon} steps ({idle.mean():.0%}) are idle: "
                "they teach the robot to stay still."
            )
            yield Finding("warning", "idle", message, "Trim the pauses, or drop these chunks with chunks.moving().")


def _recorded_rate(data: Dataset, fps: float) -> float | None:
    """The rate that the files or their timestamps state, if it is not `fps`."""
    if data.stored_fps is not None:
        return None if same_rate(fps, data.stored_fps) else data.stored_fps
    if data.timestamps is None or not len(rows := data.inner_rows(1000)):
        return None
    ticks = np.median(data.timestamps[rows + 1].astype(np.float64) - data.timestamps[rows]) * fps
    in_seconds = 0.02 < ticks < 50  # otherwise the clock counts something else, which is why a rate was given
    return float(fps / ticks) if in_seconds and abs(ticks - 1) > 0.2 and ticks != fps else None


def _recording(data: Dataset) -> Iterator[Finding]:
    if data.fps is None:
        yield Finding("warning", "rate", "The control rate is not stored.", "Give it in Hz with --fps.")
    elif (recorded := _recorded_rate(data, data.fps)) is not None:
        message = f"The rate is given as {data.fps:g} Hz, but the data was recorded at {recorded:.4g} Hz."
        yield Finding("fault", "rate", message, "Leave --fps out. To change the rate, use data.resample(fps).")
    elif data.timestamps is not None:
        steps = np.diff(data.timestamps)[_within_episodes(data)] * data.fps
        if steps.size and (uneven := np.mean(abs(steps - 1) > 0.25)) > 0.001:
            message = (
                f"The timestamps are uneven: {uneven:.1%} of the steps are over 25% off 1/{data.fps:g} s, "
                f"the longest {steps.max() / data.fps:.3g} s."
            )
            yield Finding(
                "warning",
                "timestamps",
                message,
                "Chunks assume an even rate. Check the rate, or interpolate onto an even clock.",
            )
    if (episodes := len(data.episode_ends)) < 10:
        message = (
            "There is one episode only, so nothing can be held out."
            if episodes == 1
            else f"There are only {episodes} episodes, so held-out figures are rough."
        )
        yield Finding("warning", "few", message, "Record more: 50 is a usual start.")
    for note in data.notes:
        yield Finding("note", "files", note, "Check that you expect this.")
