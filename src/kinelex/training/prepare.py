"""Fit a pipeline to a dataset: its timing, its transforms and its guard."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from kinelex.actions import Chunks, Normalizer, Statistics
from kinelex.actions.noise import parked_actions, parked_states
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError, require_count, warn
from kinelex.data import Dataset
from kinelex.guard import Guard
from kinelex.policy.object_frame import ObjectFrame
from kinelex.policy.pipeline import Pipeline
from kinelex.policy.transforms import (
    Motion,
    NormalizeActions,
    NormalizeStates,
    Park,
    Relative,
    Respell,
    Transform,
    Window,
)
from kinelex.training.anchors import choose_anchors
from kinelex.training.examples import Examples, Moments
from kinelex.training.guard import fit_guard
from kinelex.training.inputs import ChosenInputs
from kinelex.training.settings import Settings

FIT_VALUES = 8_000_000
PICTURE_RATE = 15
"""With cameras, examples start at about this many frames a second."""
LEAST_NOISE, MOST_NOISE = 0.005, 0.1
"""The default noise on a state column, in its deviations."""
GAP_SHARE = 0.4
"""A joint's noise is this share of the usual gap to the nearest pose of another episode."""
GAP_SAMPLE = (300, 20_000)
"""The poses whose gap is measured, and those among which the nearest is sought."""
SIMILAR = 3.0
"""Fine-tuning keeps a column's normaliser if the new data's scale is within this factor of it."""


def prepare_examples(
    data: Dataset,
    settings: Settings,
    inputs: ChosenInputs,
    horizon: int,
    *,
    chunks: Chunks | None = None,
    anchors: list[int | None] | None = None,
    earlier: Pipeline | None = None,
) -> Examples:
    """The examples of `data`, with a pipeline fitted to them.

    Args:
        chunks: Learn exactly these, in place of padded chunks.
        anchors: Those of a fitted tokenizer. Targets are then relative to these state columns, and to nothing else.
        earlier: The pipeline of a policy that is being fine-tuned, whose choices and scales are kept where they fit.
    """
    states = np.asarray(data.states) if inputs.state_names else np.zeros((len(data.actions), 0))
    still = parked_actions(data.actions, data.episode_ends, data.states)
    silent = parked_states(states, data.episode_ends, data.actions)
    guard = fit_guard(data, inputs, still, silent)
    space, transforms = data.space, list[Transform]()
    if silent.any():
        transforms.append(Park(space, np.where(silent, states.mean(0, dtype=np.float64), np.nan)))
    if space.circles:
        transforms.append(Respell(space, guard.spelling, [envelope.state for envelope in guard.envelopes]))
    starts = _chunks(data, settings, inputs, horizon) if chunks is None else chunks
    moments = Moments(data, starts, states, inputs.history, np.zeros(states.shape[1]))
    moments = replace(moments, state_noise=_state_noise(moments, transforms, guard, settings.state_noise))
    rigid = np.array([d.rotation is not None or space.scene is not None for d in space.dimensions])  # move as one
    still = still & ~rigid
    if anchors is not None or not inputs.state_names:
        anchors, framed = anchors or [], False
    elif earlier is not None:
        anchors, framed = earlier.anchors, any(isinstance(step, ObjectFrame) for step in earlier.transforms)
    else:
        anchors, framed = choose_anchors(data, _apply([], moments), still), True
    if any(column is not None for column in anchors):
        transforms.append(Relative(space, anchors))
    if framed and space.scene is not None:
        transforms.append(ObjectFrame.fit(data, space.scene, anchors))
    scaling, low, high = _scaling(moments, transforms, still, earlier)
    pipeline = Pipeline(
        space=space,
        fps=data.rate(),
        horizon=horizon,
        execute_steps=require_count(settings.execute_steps or max(1, horizon // 2), "execute_steps", most=horizon),
        state_names=inputs.state_names,
        cameras=inputs.sizes,
        prompts=inputs.prompts,
        history=inputs.history,
        transforms=[*transforms, *scaling],
        low=low,
        high=high,
        guard=guard,
    )
    return Examples(moments, pipeline)


def _chunks(data: Dataset, settings: Settings, inputs: ChosenInputs, horizon: int) -> Chunks:
    stride = _picture_stride(data, inputs, settings.cache_gb) if inputs.cameras else 1
    chunks = data.chunks(horizon, stride=stride, pad=True)
    if not settings.drop_idle:
        return chunks
    moving = chunks.take(~data.chunks(max(horizon, 2), stride=stride, pad=True).idle())
    if not len(moving):
        raise KinelexError(f"Every chunk of {data.name} is idle. Train without --drop-idle, or with a longer horizon.")
    return moving


def _picture_stride(data: Dataset, inputs: ChosenInputs, cache_gb: float) -> int:
    """The frames from one example to the next, at which all their pictures fit in the cache."""
    usual = max(1, round(data.rate() / PICTURE_RATE))
    room = 1e9 * cache_gb / (inputs.frame_bytes * inputs.history.frames)
    if room < len(data.episode_ends):
        raise KinelexError(
            f"One picture from each episode of {data.name} would not fit in {cache_gb:g} GB. Raise --cache-gb, or "
            "lower --image-size."
        )
    stride = usual
    while np.ceil(data.episode_lengths / stride).sum() > room:
        stride += 1 + stride // 10
    if stride > usual:
        warn(f"To keep the pictures within {cache_gb:g} GB (--cache-gb), examples start every {stride} frames.")
    return stride


def _state_noise(moments: Moments, transforms: Sequence[Transform], guard: Guard, share: float | None) -> Array:
    """(S,): `share` of each column's deviation.

    By default, the robot's own joints get more the further apart the demonstrations lie, to fill the gaps between them.
    """
    frames = spread_indices(len(moments.states), GAP_SAMPLE[1])
    states = moments.states[frames].astype(np.float64)
    window = Window(states, states[:, None], np.zeros((len(frames), 0, len(moments.data.space))), np.zeros(0))
    for transform in transforms:
        window = transform.apply(window)
    states = window.states[:, 0]
    deviation = states.std(0)
    shares = np.full(len(deviation), LEAST_NOISE if share is None else share)
    joints = [e.state for e in guard.envelopes if e.state is not None and deviation[e.state] > 1e-12]
    if share is None and joints and len(moments.data.episode_ends) > 1:
        gap = _usual_gap(states[:, joints] / deviation[joints], moments.data.episode_of(frames))
        shares[joints] = np.clip(GAP_SHARE * gap, LEAST_NOISE, MOST_NOISE)
    return np.asarray(shares * deviation)


def _usual_gap(poses: Array, episodes: Array) -> float:
    """The median RMS distance from one of `poses` (N, J) to the nearest of another episode."""
    asked = spread_indices(len(poses), GAP_SAMPLE[0])
    squares = cdist(poses[asked], poses, "sqeuclidean")
    squares[episodes[asked, None] == episodes] = np.inf
    return float(np.median(np.sqrt(squares.min(1) / poses.shape[1])))


def _scaling(
    moments: Moments, transforms: Sequence[Transform], still: Array, earlier: Pipeline | None
) -> tuple[list[Transform], Array, Array]:
    """The transforms that normalise what `transforms` give, and the extremes (D,) of the targets after them."""
    space, window = moments.data.space, _apply(transforms, moments)
    width = window.states.shape[2]
    fitted = Normalizer.fit(window.states[:, 0], "zscore") if width else Normalizer.identity(0)
    states = _keeping(NormalizeStates(space, fitted.offset, fitted.scale), earlier)
    scaling: list[Transform] = [states]
    if moments.history.steps:
        changes = (window.states[:, :1] - window.states[:, 1:]) / states.scale
        scale = np.sqrt(np.mean(changes**2, 0)).clip(min=1e-2)
        scaling.append(Motion(space, scale) if earlier is None else Motion(space, earlier.find(Motion).scale))
    statistics = Statistics.of(window.actions)
    fixed = statistics.constant | still
    fitted = Normalizer.from_statistics(statistics)
    scale = np.where(fixed, np.maximum(1, 100 * (statistics.max - statistics.min)), fitted.scale)
    actions = _keeping(NormalizeActions(space, fitted.offset, scale), earlier)
    low, high = (np.where(fixed, fitted.offset, edge) for edge in (statistics.min, statistics.max))
    return [*scaling, actions], (low - actions.offset) / actions.scale, (high - actions.offset) / actions.scale


def _keeping[N: (NormalizeStates, NormalizeActions)](fitted: N, earlier: Pipeline | None) -> N:
    """`fitted`, with the earlier normaliser's values in the columns that they still suit."""
    if earlier is None:
        return fitted
    old = earlier.find(type(fitted))
    suits = abs(np.log(fitted.scale / old.scale)) < np.log(SIMILAR)
    suits &= abs(fitted.offset - old.offset) < SIMILAR * old.scale
    offset = np.where(suits, old.offset, fitted.offset)
    return replace(fitted, offset=offset, scale=np.where(suits, old.scale, fitted.scale))


def _apply(transforms: Sequence[Transform], moments: Moments) -> Window:
    """A sample of the moments, through `transforms`."""
    values = moments.chunks.horizon * len(moments.data.space) + moments.states.shape[1] * (1 + moments.history.steps)
    window = moments.sample(FIT_VALUES // values + 1)
    for transform in transforms:
        window = transform.apply(window)
    return window
