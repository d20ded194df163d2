"""The records behind the report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from kinelex.actions import Dimension
from kinelex.analysis.ambiguity import Ambiguity
from kinelex.analysis.guess import Guess
from kinelex.analysis.health import Finding, Summary
from kinelex.analysis.recommendation import Recommendation
from kinelex.analysis.representations import Baseline, Representation, Yardstick
from kinelex.analysis.tradeoffs import Point
from kinelex.analysis.trial import HeadResult
from kinelex.tokenizers import Tokenizer
from kinelex.tokenizers.tokens import Lengths


@dataclass(frozen=True)
class Staircase:
    """One dimension of a typical held-out chunk, and what each tokenizer makes of it, in robot units."""

    dimension: str
    unit: str | None
    recorded: list[float]
    decoded: dict[str, list[float]]
    drawn: list[str]
    """The tokenizers to plot. Those with one token a number would hide each other, so only their first is here."""

    @classmethod
    def of(cls, stick: Yardstick, tokenizers: Mapping[str, Tokenizer]) -> Self:
        motion = np.sqrt(np.mean((stick.motion() / stick.scale) ** 2, axis=1))
        dim = int(np.median(motion, axis=0).argmax())
        chunk = stick.chunks[motion[:, dim].argsort()[len(motion) // 2]]
        decoded = {name: t.decode(t.encode(chunk))[0, :, dim].tolist() for name, t in tokenizers.items()}
        hidden = [name for name, tokenizer in tokenizers.items() if tokenizer.stepwise][1:]
        drawn = [name for name in tokenizers if name not in hidden]
        return cls(stick.space.names[dim], stick.space.dimensions[dim].unit, chunk[:, dim].tolist(), decoded, drawn)


@dataclass(frozen=True)
class Comparison:
    """What `report.json` holds. Lists of errors have one entry a dimension, in robot units."""

    dataset: Summary
    recommendation: Recommendation
    findings: list[Finding]
    dimensions: list[Dimension]
    guesses: list[Guess]
    horizon: int
    method: str
    baseline: Baseline
    representations: list[Representation]
    refused: dict[str, str]
    """The tokenizers and heads that could not do what was asked, each with its reason."""
    tradeoffs: list[Point]
    ambiguity: Ambiguity
    staircase: Staircase
    heads: list[HeadResult]
    """Trained heads, best first."""
    ranked_by: str | None
    """The ratio that ranked them: energy or error."""


@dataclass(frozen=True)
class Fitted:
    """A saved tokenizer, measured on a sample of the chunks that it was fitted on."""

    name: str
    folder: str
    horizon: int
    vocab_size: int
    tokens: Lengths
    dimensions: list[str]
    rmse: list[float]
    max_error: list[float]
    clipped_share: float
    notes: list[str]
