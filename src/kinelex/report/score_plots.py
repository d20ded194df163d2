"""The plots of a held-out score."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from kinelex.analysis.prediction import Score, Trace
from kinelex.base.errors import printable
from kinelex.report.plots import BLUE, INK, RED, svg

PANELS_A_ROW = 4
MOST_PANELS = 48


def score_plots(score: Score) -> tuple[str, dict[int, list[str]]]:
    """The ratios by step; and for each traced episode, rows of panels, one for each dimension that moves."""
    moving = [i for i, dimension in enumerate(score.by_dimension) if dimension.error_ratio is not None][:MOST_PANELS]
    count = min(PANELS_A_ROW, len(moving))
    rows = [moving[first : first + count] for first in range(0, len(moving), count)]
    traces = {
        trace.episode: [svg(count, partial(_motion, score=score, trace=trace, dims=row), height=2.1) for row in rows]
        for trace in score.traces
    }
    return svg(1, lambda axes: _by_step(axes[0], score), height=2.6), traces


def _by_step(panel: Axes, score: Score) -> None:
    seconds = [step.step / score.fps for step in score.by_step]
    panel.axhline(1, color=INK, lw=1, ls="--", label="holding still")
    for name, colour in ("error_ratio", RED), ("energy_ratio", BLUE):
        ratios = np.array([getattr(step, name) for step in score.by_step], float)
        panel.plot(seconds, ratios, ".-", color=colour, lw=1.3, label=name.replace("_", " "))
    panel.set(title="ratio to holding still, by how far ahead", xlabel="seconds ahead", ylim=(0, None))
    panel.legend()


def _motion(axes: Sequence[Axes], score: Score, trace: Trace, dims: Sequence[int]) -> None:
    times = (trace.starts[:, None] + np.arange(trace.predicted.shape[1])) / score.fps
    marker = "." if trace.predicted.shape[1] < 3 else ""
    for panel, dim in zip(axes, dims, strict=False):
        panel.plot(np.arange(len(trace.recorded)) / score.fps, trace.recorded[:, dim], color=INK, lw=1)
        panel.plot(times.T, trace.predicted[..., dim].T, color=RED, lw=1.3, marker=marker)
        panel.set(title=printable(score.by_dimension[dim].name), xlabel="seconds")
    for unused in axes[len(dims) :]:
        unused.set_visible(False)
