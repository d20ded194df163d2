"""Fit a pipeline to a dataset, and draw training batches through it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kinelex.actions import Chunks, Normalizer, Statistics
from kinelex.actions.noise import parked_actions, parked_states
from kinelex.actions.relative import state_columns
from kinelex.base.arrays import Array, spread_indices
from kinelex.base.errors import KinelexError, require_count
from kinelex.data import Dataset
from kinelex.policy.pipeline import Pipeline
from kinelex.training.guard import fit_guard
from kinelex.training.inputs import choose_inputs
from kinelex.training.settings import Settings

FIT_VALUES = 20_000_000
COMMITTED_SHARE = 0.4
"""The share of examples that are told their first steps, which teaches every head to continue a chunk under way."""
COMMITTED_NOISE = 0.05
"""Those steps are told with a drift, in half ranges: at run time they are an older plan, to join and not copy."""
PICTURE_RATE = 10
"""With cameras, examples start at no more than about this many frames a second."""


class Batch(NamedTuple):
    vector: Array
    rows: Array
    """Which chunks these are."""
    prompts: list[str]
    chunk: Array
    mask: Array


@dataclass(frozen=True, eq=False)
class Examples:
    data: Dataset
    pipeline: Pipeline
    state_noise: float

    @cached_property
    def chunks(self) -> Chunks:
        p = self.pipeline
        return self.data.chunks(p.horizon, stride=max(1, round(p.fps / PICTURE_RATE)) if p.cameras else 1, pad=True)

    @cached_property
    def states(self) -> Array:
        return np.asarray(self.data.states) if self.pipeline.state_names else np.zeros((len(self.data.actions), 0))

    @cached_property
    def _noise(self) -> Array:
        return np.asarray(self.state_noise * self.pipeline.steady(self.states).std(0, dtype=np.float64))

    def draw(self, rows: Array, rng: np.random.Generator, *, noisy: bool = True) -> tuple[Array, Array, Array]:
        """Normalised features (B, F) and targets (B, H, D) of the chunks at `rows`, and their masks (B, H).

        Where all demonstrations aim at one goal, each is taken to have aimed at the pose in which it ended.
        """
        chunks, p, scene = self.chunks.take(rows), self.pipeline, self.pipeline.space.scene
        states, mask = self.states[chunks.starts].astype(np.float64), chunks.mask
        if noisy:
            states += rng.standard_normal(states.shape) * self._noise
        goals: Array | None = None
        sides: Array | float = 1.0
        if p.frame is not None and scene is not None:
            if scene.one_goal:
                goals, mask = (
                    self.states[chunks.stops - 1][:, list(scene.pose)],
                    np.ones_like(mask),
                )  # resting there is right
            if scene.symmetric:
                sides = rng.choice([-1.0, 1.0], len(rows))
        return p.describe(states, goals, sides), p.to_network(np.asarray(chunks), states, sides), mask

    def sample(self, most: int, *, noisy: bool = True) -> tuple[Array, Array, Array]:
        """An even sample, as `draw` gives it."""
        return self.draw(spread_indices(len(self.chunks), most), np.random.default_rng(0), noisy=noisy)

    def batch(self, size: int, rng: np.random.Generator) -> Batch:
        rows, p = rng.integers(len(self.chunks), size=size), self.pipeline
        features, targets, mask = self.draw(rows, rng)
        prompts = [] if p.prompts is None else self.data.frame_tasks[self.chunks.starts[rows]].tolist()
        full_mask = mask[..., None] & (np.arange(p.width) < len(p.space))
        return Batch(
            training_vector(p, features, prompts, targets, rng), rows, prompts, targets.astype(np.float32), full_mask
        )


def training_vector(
    p: Pipeline, features: Array, prompts: list[str], targets: Array, rng: np.random.Generator
) -> Array:
    """The network's input, in which some rows are told the first of their `targets` as committed steps."""
    size, horizon, dims = targets.shape
    counts: Any = rng.integers(1, max(p.max_committed, 1) + 1, size) * (rng.random(size) < COMMITTED_SHARE)
    shift, drift = COMMITTED_NOISE * rng.standard_normal((2, size, 1, dims))
    return p.vector(features, prompts, targets + shift + drift * np.linspace(0, 2, horizon)[:, None], counts)


def prepare_examples(
    data: Dataset, settings: Settings, horizon: int, reads_text: bool, relative: bool = True
) -> Examples:
    """A dimension is made relative only if it is declared absolute and has a state column."""
    fps = data.rate()
    inputs = choose_inputs(data, settings.inputs, reads_text, settings.image_size)
    space, dims, state_names = data.space, len(data.space), inputs.state_names
    states = np.asarray(data.states) if state_names else np.zeros((len(data.actions), 0))
    still = parked_actions(data.actions, data.episode_ends, data.states)
    silent = parked_states(states, data.episode_ends, data.actions)
    rigid = [d.rotation is not None or space.scene is not None for d in space.dimensions]  # these move as one
    anchors = state_columns(space, state_names) if state_names and relative else [None] * dims
    movable = [i for i in space.columns("absolute") if rigid[i] or not still[i]]
    anchors = [column if i in movable else None for i, column in enumerate(anchors)]
    pipeline = Pipeline(
        space=space,
        fps=fps,
        horizon=horizon,
        execute_steps=require_count(settings.execute_steps or max(1, horizon // 2), "execute_steps", most=horizon),
        state_names=state_names,
        cameras=list(inputs.cameras),
        image_size=settings.image_size,
        prompts=inputs.prompts,
        anchors=anchors,
        goal=_goal(data, anchors) if state_names and relative else None,
        features=Normalizer.identity(len(state_names)),
        targets=Normalizer.identity(dims),
        low=np.zeros(dims),
        high=np.zeros(dims),
        guard=fit_guard(data, inputs, still, silent),
        parked=np.where(silent, states.mean(0, dtype=np.float64), np.nan) if silent.any() else None,
    )
    if pipeline.frame is not None:
        width = pipeline.frame.features(np.zeros((1, len(state_names))), np.zeros((1, 3)), np.ones(1)).shape[1]
        pipeline = replace(pipeline, features=Normalizer.identity(width))
    # Statistics are those of the targets as the network will see them: relative, noisy, and for this horizon.
    features, targets, _ = Examples(data, pipeline, settings.state_noise).sample(
        FIT_VALUES // (horizon * dims + len(state_names)) + 1
    )
    statistics = Statistics.of(targets)
    fixed = statistics.constant | (still & ~np.array(rigid))
    normalizer = Normalizer.from_statistics(statistics)
    normalizer = Normalizer(
        normalizer.offset, np.where(fixed, np.maximum(1, 100 * (statistics.max - statistics.min)), normalizer.scale)
    )
    low, high = (np.where(fixed, 0.0, normalizer.apply(bound)) for bound in (statistics.min, statistics.max))
    described = Normalizer.fit(features, "zscore") if state_names else pipeline.features
    return Examples(
        data, replace(pipeline, features=described, targets=normalizer, low=low, high=high), settings.state_noise
    )


def _goal(data: Dataset, anchors: list[int | None]) -> Array | None:
    """The pose in which demonstrations usually leave the scene's object."""
    if (scene := data.space.scene) is None or data.states is None:
        return None
    columns, width = [*scene.pose, *(column for point in scene.points for column in point)], data.states.shape[1]
    if len(anchors) != 2 or None in anchors or not set(columns) <= set(range(width)):
        raise KinelexError(
            f"A planar scene needs two absolute dimensions with state columns, and columns below {width}; "
            f"got anchors {anchors} and {scene}."
        )
    if scene.symmetric and len(set(columns)) < width:
        raise KinelexError(
            f"A symmetric scene must declare every state column, to mirror it; it declares {columns} of {width}."
        )
    poses = data.states[data.episode_ends - 1][:, list(scene.pose)].astype(np.float64)
    heading = np.angle(np.exp(1j * poses[:, 2]).mean())
    poses[:, 2] = heading + np.angle(np.exp(1j * (poses[:, 2] - heading)))
    return np.asarray(np.median(poses, axis=0))
