"""Precision and length of one way to represent actions, on held-out chunks."""

from dataclasses import dataclass

import numpy as np

from kinelex.actions import ActionSpace
from kinelex.base.arrays import Array, spread_indices
from kinelex.tokenizers import Tokenizer, Tokens

FLOW_STEPS = 4
CLIPPING_VALUES = 6_000_000


@dataclass(frozen=True, eq=False)
class Yardstick:
    """Held-out chunks (B, H, D), with what their errors are measured against."""

    chunks: Array
    space: ActionSpace
    scale: Array
    """(D,): half of each dimension's q01..q99 range, and infinite where it is constant."""
    fps: float

    def relative(self, errors: Array) -> float:
        """The RMS of errors (..., D), each as a share of its dimension's half range: a figure without a unit."""
        moving = max(np.isfinite(self.scale).sum(), 1)
        return float(np.sqrt(np.mean((errors / self.scale) ** 2) * len(self.scale) / moving))

    def motion(self) -> Array:
        """Each step's distance from its chunk's mean, (B, H, D)."""
        offsets = self.space.difference(self.chunks, self.chunks[:, :1])
        return np.asarray(offsets - offsets.mean(1, keepdims=True))

    def hold_still(self) -> Array:
        """The errors (B, H, D) of holding each chunk's first target, or for deltas and velocities, of stopping."""
        return self.space.difference(self.space.at_rest(self.chunks[:, :1]), self.chunks)


@dataclass(frozen=True)
class Baseline:
    """What errors compare with, per dimension in robot units."""

    motion_rms: list[float]
    hold_still_rmse: list[float]
    hold_still_max_error: list[float]
    hold_still_relative_rmse: float


@dataclass(frozen=True)
class Damage:
    """What replacing one token by another from the data does."""

    undecodable_share: float
    relative_rmse: float | None
    """Between the damaged and the whole chunk, among those that still decode."""


@dataclass(frozen=True)
class Representation:
    name: str
    vocab_size: int
    tokens_mean: float
    tokens_p50: float
    tokens_p99: float
    tokens_max: int
    sequential_steps: float
    """Model calls a chunk, at the 99th percentile."""
    ms_per_step: float
    """The time that each call may take if a chunk must be ready by the time half of the last one has run."""
    rmse: list[float]
    max_error: list[float]
    relative_rmse: float
    clipped_by_dimension: list[float]
    clipped_share: float = 0.0
    flat_share: float = 0.0
    """Of the chunks that move, those that decode to one repeated step."""
    over_budget_share: float = 0.0
    wrong_token: Damage | None = None
    keeps_up: bool | None = None
    """With the user's time for a model step; `None` without one."""


def rms(errors: Array) -> list[float]:
    return list(np.sqrt(np.mean(errors**2, axis=(0, 1))).tolist())


def baseline(stick: Yardstick) -> Baseline:
    still = stick.hold_still()
    return Baseline(rms(stick.motion()), rms(still), abs(still).max((0, 1)).tolist(), stick.relative(still))


def measure(name: str, tokenizer: Tokenizer, stick: Yardstick, budget: float = np.inf) -> Representation:
    """Round-trip the held-out chunks through `tokenizer`."""
    tokens = tokenizer.encode(stick.chunks)
    restored, lengths = tokenizer.decode(tokens), tokens.summary(budget)
    errors = stick.space.difference(restored, stick.chunks)
    moving, varied = (
        (np.ptp(chunks, axis=1) > least * stick.scale).any(1)
        for chunks, least in [(stick.chunks, 2e-3), (restored, 1e-6)]
    )
    return Representation(
        name=name,
        vocab_size=tokenizer.vocab_size - tokenizer.first_id,
        tokens_mean=lengths.mean,
        tokens_p50=lengths.p50,
        tokens_p99=lengths.p99,
        tokens_max=lengths.max,
        sequential_steps=lengths.p99,
        ms_per_step=step_allowance(stick.chunks.shape[1], stick.fps, lengths.p99),
        rmse=rms(errors),
        max_error=abs(errors).max((0, 1)).tolist(),
        relative_rmse=stick.relative(errors),
        clipped_by_dimension=_clipping(tokenizer, stick) if tokens.clipped else [0.0] * len(stick.space),
        clipped_share=tokens.clipped / errors.size,
        flat_share=float((moving & ~varied).sum() / max(int(moving.sum()), 1)),
        over_budget_share=lengths.over_budget,
        wrong_token=damage(tokenizer, tokens, stick),
    )


def continuous(stick: Yardstick) -> Representation:
    """Plain float32 output from a flow head: no tokens, and no error but rounding."""
    errors = stick.chunks.astype(np.float32).astype(np.float64) - stick.chunks
    return Representation(
        name="continuous",
        vocab_size=0,
        tokens_mean=0,
        tokens_p50=0,
        tokens_p99=0,
        tokens_max=0,
        sequential_steps=FLOW_STEPS,
        ms_per_step=step_allowance(stick.chunks.shape[1], stick.fps, FLOW_STEPS),
        rmse=rms(errors),
        max_error=abs(errors).max((0, 1)).tolist(),
        relative_rmse=stick.relative(errors),
        clipped_by_dimension=[0.0] * len(stick.space),
    )


def damage(tokenizer: Tokenizer, tokens: Tokens, stick: Yardstick, position: int | None = None) -> Damage:
    """Replace one token of each sequence, at `position` or anywhere, by a different one drawn from the data."""
    rng = np.random.default_rng(0)
    pool = tokens.ids[tokens.mask]
    tokens = tokens.take(tokens.lengths > (position or 0))
    rows = np.arange(len(tokens))
    places = rng.integers(tokens.lengths) if position is None else np.full(len(rows), position)
    ids, draws = tokens.ids.copy(), rng.choice(pool, (len(rows), 8))
    ids[rows, places] = draws[rows, (draws != ids[rows, places, None]).argmax(1)]
    damaged, valid = tokenizer.try_decode(Tokens(ids, tokens.lengths))
    errors = stick.space.difference(damaged[valid], tokenizer.decode(tokens.take(valid)))
    return Damage(float(1 - valid.mean()), stick.relative(errors) if valid.any() else None)


def step_allowance(horizon: int, fps: float, steps: float) -> float:
    """The milliseconds that each of `steps` may take, for a chunk to be ready once half of the last one has run."""
    return 1000 * max(horizon // 2, 1) / fps / steps


def _clipping(tokenizer: Tokenizer, stick: Yardstick) -> list[float]:
    """The share of each dimension's values that are clipped: counted with all other dimensions at rest."""
    _, horizon, dims = stick.chunks.shape
    chunks = stick.chunks[spread_indices(len(stick.chunks), CLIPPING_VALUES // (horizon * dims**2) + 10)]
    resting = np.broadcast_to(np.median(chunks, (0, 1)), chunks.shape)
    counts = [tokenizer.encode(np.where(np.arange(dims) == dim, chunks, resting)).clipped for dim in range(dims)]
    return [min(count / (len(chunks) * horizon), 1.0) for count in counts]
